//! Backups, `on_down` and `failback`.

use pipewright::daemon::admin::report::ServerState::{Down, Up};

use super::helpers::{
    expect_closed_without_data, named_server, pool, server_name, server_status, servers_reached,
    wait_for_state,
};
use crate::support::{Daemon, Server, Stream, connect, wait_until};

const CHECKED: &str = "health = { interval = '10ms', timeout = '1m', rise = 1, fall = 1 }\n";

fn config(primary: &Server, backup: &Server, keys: &str) -> String {
    let (primary, backup) = (primary.address(), backup.address());
    pool(&format!("servers = ['{primary}', {{ address = '{backup}', backup = true }}]\n{keys}"))
}

#[track_caller]
fn client_of(daemon: &Daemon, name: char) -> Stream {
    let client = daemon.connect("in");
    assert_eq!(server_name(&client), Some(name));
    client
}

/// Polls with clients, because the log line comes just before traffic moves.
#[track_caller]
fn wait_for_traffic(daemon: &Daemon, name: &str) {
    wait_until(&format!("traffic to move to {name}"), || {
        servers_reached(&daemon.address("in"), 1) == name
    });
}

#[test]
fn backups_serve_only_once_every_other_server_is_ejected() {
    let [mut a, mut b, c] = ['a', 'b', 'c'].map(named_server);
    let [first, second, backup] = [&a, &b, &c].map(Server::address);
    let keys =
        format!("servers = ['{first}', '{second}', {{ address = '{backup}', backup = true }}]");
    let daemon = Daemon::start(&pool(&keys));
    let address = daemon.address("in");
    assert_eq!(servers_reached(&address, 4), "abab");
    a.stop();
    assert_eq!(servers_reached(&address, 8), "bbbbbbbb");
    b.stop();
    assert_eq!(servers_reached(&address, 5), "--ccc");
    a.restart();
    wait_for_traffic(&daemon, "a");
    assert_eq!(servers_reached(&address, 3), "aaa");
}

#[test]
fn by_default_connections_outlast_an_ejection_and_a_failback() {
    let [mut a, b] = ['a', 'b'].map(named_server);
    let daemon = Daemon::start(&config(&a, &b, CHECKED));
    let on_primary = client_of(&daemon, 'a');
    a.stop_listening();
    wait_for_traffic(&daemon, "b");
    let on_backup = client_of(&daemon, 'b');
    a.restart();
    wait_for_traffic(&daemon, "a");
    on_primary.round_trip("kept");
    on_backup.round_trip("kept");
}

#[test]
fn on_down_close_ends_the_connections_of_the_side_that_traffic_leaves() {
    for checks in [CHECKED, ""] {
        let [mut a, b] = ['a', 'b'].map(named_server);
        let daemon = Daemon::start(&config(&a, &b, &format!("{checks}on_down = 'close'")));
        let on_primary = [(); 4].map(|()| client_of(&daemon, 'a'));
        a.stop_listening();
        wait_for_traffic(&daemon, "b");
        on_primary.iter().for_each(expect_closed_without_data);
        let on_backup = [(); 4].map(|()| client_of(&daemon, 'b'));
        a.restart();
        on_backup.iter().for_each(expect_closed_without_data);
        client_of(&daemon, 'a');
    }
}

#[test]
fn manual_failback_stays_on_the_backup_until_a_reload() {
    let [mut a, b] = ['a', 'b'].map(named_server);
    let config = config(&a, &b, &format!("{CHECKED}on_down = 'close'\nfailback = 'manual'"));
    let daemon = Daemon::start(&config);
    a.stop();
    wait_for_traffic(&daemon, "b");
    let on_backup = client_of(&daemon, 'b');
    daemon.reload(&config).unwrap();
    on_backup.round_trip("a reload has nowhere to go back to");

    a.restart();
    wait_for_state(&daemon, 0, Up);
    assert_eq!(servers_reached(&daemon.address("in"), 4), "bbbb");
    on_backup.round_trip("still the one");
    assert!(daemon.upstream("pool").on_backups);
    daemon.reload(&config).unwrap();
    assert!(!daemon.upstream("pool").on_backups);
    client_of(&daemon, 'a');
    expect_closed_without_data(&on_backup);
}

#[test]
fn connects_while_all_are_down_leave_no_writers_on_two_servers() {
    let [mut a, mut b] = ['a', 'b'].map(named_server);
    let keys = "on_down = 'close'\n\
                health = { interval = '10ms', timeout = '20ms', fall = 1, expect = 'never' }";
    let daemon = Daemon::start(&config(&a, &b, keys));
    (0..2).for_each(|index| wait_for_state(&daemon, index, Down));
    // Whether the primary or the backup served last depends on which check ended first.
    b.stop_listening();
    let on_primary = crate::support::wait_for("a try of the primary", || {
        let client = daemon.connect("in");
        (server_name(&client) == Some('a')).then_some(client)
    });
    b.restart();
    a.stop_listening();
    let on_backup = client_of(&daemon, 'b');
    expect_closed_without_data(&on_primary);
    a.restart();
    assert_eq!(servers_reached(&daemon.address("in"), 3), "bbb");
    on_backup.round_trip("the only writer");
}

#[test]
fn connects_that_a_failback_cuts_short_are_retried_and_count_as_no_failure() {
    let (mut a, slow) = (named_server('a'), Server::tcp());
    slow.socket().listen(0).unwrap();
    let _filler = connect(slow.address());
    a.stop();
    let daemon = Daemon::start(&config(&a, &slow, "on_down = 'close'\nconnect_timeout = 'off'"));
    let address = daemon.address("in");
    assert_eq!(servers_reached(&address, 2), "--");
    let first = connect(&address);
    wait_until("a connect to the backup", || server_status(&daemon, 1).connections_open == 1);
    let others = [(); 4].map(|()| connect(&address));
    wait_until("more of them", || server_status(&daemon, 1).connections_open == 5);
    a.restart();
    // The first client has already tried the primary, and must try it again now.
    others.iter().chain([&first]).for_each(|client| assert_eq!(server_name(client), Some('a')));
    assert_eq!(
        (server_status(&daemon, 1).state, server_status(&daemon, 1).connect_failures),
        (Up, 0)
    );
}
