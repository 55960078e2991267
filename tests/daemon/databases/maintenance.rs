//! `pipewright server`.

use super::*;
use crate::frames::collector::Collector;
use crate::frames::numbered::{expect_each_once, numbered};
use crate::requests::line_from;

fn named(addresses: &[&str]) -> String {
    let entries = ('a'..)
        .zip(addresses)
        .map(|(name, address)| format!("{{ name = '{name}', address = '{address}' }}"));
    format!("servers = [{}]\n", Vec::from_iter(entries).join(", "))
}

fn per(per: &str, keys: &str) -> String {
    listener(
        &format!("'line', {{ type = 'forward', to = 'pool', per = '{per}' }}"),
        &format!("[upstream.pool]\n{keys}"),
    )
}

#[test]
fn drain_keeps_clients_until_they_leave_and_disable_closes_them() {
    let [a, b] = ['a', 'b'].map(named_server);
    let config = pool(&(named(&[a.address(), b.address()]) + "on_down = 'close'"));
    let daemon = Daemon::start(&config);
    let address = daemon.address("in");
    let [at_a, at_b] = ['a', 'b']
        .map(|name| Some(connect(&address)).filter(|it| server_name(it) == Some(name)).unwrap());
    let (code, text) = outcome(&daemon, "server drain pool/a --wait --timeout 100ms");
    assert!(code == 1 && text.contains("still draining, with connections open: 1"), "{text}");
    let waiting = command(&daemon, "server drain pool/a --wait").spawn().unwrap();
    daemon.reload(&(config + "\ndns_refresh = '1h'")).unwrap();
    assert_eq!(servers_reached(&address, 4), "bbbb");
    at_a.round_trip("still served");
    assert!(operate(&daemon, "status").contains("up, draining"));
    drop(at_a);
    assert_eq!(
        waiting.wait_with_output().unwrap().stdout,
        b"pool/a is draining, and has no connection\n"
    );

    let json = operate(&daemon, &format!("server disable pool/{} --json", b.address()));
    assert_eq!(
        json,
        "{\"ok\":true,\"upstream\":\"pool\",\"servers\":[\"b\"],\"mode\":\"disabled\"}\n"
    );
    expect_closed_without_data(&at_b);
    assert_eq!(servers_reached(&address, 2), "--");
    operate(&daemon, "server enable pool/a");
    assert_eq!(servers_reached(&address, 2), "aa");
}

#[test]
fn a_mistyped_name_lists_the_near_ones_and_changes_nothing() {
    let daemon = Daemon::start(&pool(
        "servers = [{ name = 'db1', address = '127.0.0.1:1' }, { name = 'db2', address = '127.0.0.1:2' }]",
    ));
    for (words, expected) in [
        ("server disable pool/db", "the nearest are `pool/db1`, `pool/db2`"),
        ("server drain db2", "the nearest are `pool/db2`"),
        ("server drain pool", "unknown server"),
        ("failback pol", "did you mean `pool`?"),
    ] {
        let (code, text) = outcome(&daemon, words);
        assert!(code == 1 && text.contains(expected), "{text}");
    }
    assert!(daemon.upstream("pool").servers.iter().all(|server| server.mode.name() == "enabled"));
}

/// Takes each server out, restarts it while it is empty, and puts it back.
fn roll(daemon: &Daemon, verb: &str, servers: [&mut Server; 3], more_work: &dyn Fn()) {
    for (name, server) in ('a'..).zip(servers) {
        more_work();
        operate(daemon, &format!("server {verb} pool/{name} --wait"));
        let accepted = server.accepted();
        server.stop();
        more_work();
        server.restart();
        assert_eq!(server.accepted(), accepted);
        operate(daemon, &format!("server enable pool/{name}"));
    }
    more_work();
    assert!(daemon.upstream("pool").servers.iter().all(|server| server.connect_failures == 0));
}

#[test]
fn a_rolling_restart_fails_no_client() {
    for balance in ["round_robin", "first", "hash"] {
        let mut all = [(); 3].map(|()| Server::start(echo));
        let daemon = Daemon::start(&pool(&format!(
            "{}balance = '{balance}'",
            named(&all.each_ref().map(Server::address))
        )));
        let address = daemon.address("in");
        let work = || {
            connect(&address).round_trip("x");
            thread::sleep(std::time::Duration::from_millis(1));
            true
        };
        meanwhile(work, |more| roll(&daemon, "drain", all.each_mut(), more));
    }
}

#[test]
fn a_rolling_restart_loses_no_frame() {
    let (sharded, spooled) = (
        "balance = 'hash'\nkey.until = ':'\nunavailable = 'queue'",
        "\nqueue = '8KiB'\nspool = { dir = 'spool', size = '1GiB' }",
    );
    let cases = [
        ("drain", ""),
        ("disable", ""),
        ("drain", "balance = 'first'"),
        ("drain", sharded),
        ("disable", &(sharded.to_owned() + spooled)),
    ];
    for (verb, keys) in cases {
        let mut all: [Collector; 3] = Collector::several();
        let daemon =
            Daemon::start(&per("frame", &(named(&all.each_ref().map(Collector::address)) + keys)));
        let (client, mut sent) = (daemon.connect("in"), 0);
        let work = || {
            client.put(numbered(sent..sent + 20));
            sent += 20;
            thread::sleep(std::time::Duration::from_millis(1));
            true
        };
        meanwhile(work, |more| roll(&daemon, verb, all.each_mut().map(|it| &mut it.server), more));
        expect_each_once(&all, 0..sent);
    }
}

#[test]
fn what_is_queued_for_a_stalled_server_is_not_lost_by_disabling_it() {
    let all: [Collector; 2] = Collector::several();
    all[0].freeze();
    let keys = named(&all.each_ref().map(Collector::address)) + "socket.send_buffer = '64KiB'";
    let daemon = Daemon::start(&per("frame", &keys));
    daemon.connect("in").put(numbered(0..100_000));
    wait_until("a backlog", || daemon.upstream("pool").frames_received == 100_000);
    assert!(server_status(&daemon, 0).frames_queued > 0);
    operate(&daemon, "server disable pool/a");
    all[0].thaw();
    expect_each_once(&all, 0..100_000);
    all[0].wait_until_closed();
}

#[test]
fn a_rolling_restart_fails_no_request() {
    for (verb, keys) in [("drain", ""), ("disable", ""), ("drain", "balance = 'first'")] {
        let mut all = [(); 3].map(|()| Server::start(echo));
        let keys = format!(
            "{}{keys}\nrequests.timeout = '1m'",
            named(&all.each_ref().map(Server::address))
        );
        let daemon = Daemon::start(&per("request", &keys));
        let client = daemon.connect("in");
        let work = || {
            client.round_trip(numbered(0..30));
            true
        };
        meanwhile(work, |more| roll(&daemon, verb, all.each_mut(), more));
    }
}

#[test]
fn a_request_in_flight_is_answered_and_those_of_a_disabled_shard_wait_for_it() {
    let shard = Server::tcp();
    let keys = named(&[shard.address()])
        + "balance = 'hash'\nkey.until = ' '\nunavailable = 'queue'\nrequests.timeout = '1m'";
    let daemon = Daemon::start(&per("request", &keys));
    let client = daemon.connect("in");
    client.put("one\ntwo\n");
    let link = shard.accept();
    link.expect("one\n");
    operate(&daemon, "server disable pool/a");
    link.put("1\n");
    assert_eq!((line_from(&client), link.rest()), ("1\n".into(), Vec::new()));
    drop(link);
    operate(&daemon, "server drain pool/a --wait");
    operate(&daemon, "server enable pool/a");
    let link = shard.accept();
    link.expect("two\n");
    link.put("2\n");
    client.expect("2\n");
}
