//! Ejecting servers and bringing them back.

use pipewright::daemon::admin::report::ServerState::{Down, Up};

use super::helpers::{named_server, pool, server_status, servers_reached, wait_for_state};
use crate::support::{Daemon, Server};

#[test]
fn three_failed_connects_eject_a_server_and_it_is_retried_with_no_client() {
    let [mut a, b] = ['a', 'b'].map(named_server);
    a.stop();
    let daemon = Daemon::start(&pool(&format!("servers = ['{}', '{}']", a.address(), b.address())));
    let address = daemon.address("in");
    assert_eq!(servers_reached(&address, 4), "bbbb");
    assert_eq!(
        (server_status(&daemon, 0).state, server_status(&daemon, 0).connect_failures),
        (Up, 2)
    );
    assert_eq!(servers_reached(&address, 20), "b".repeat(20));
    assert_eq!(
        (server_status(&daemon, 0).state, server_status(&daemon, 0).connect_failures),
        (Down, 3)
    );
    daemon.wait_for_log(&["server is down", a.address(), "refused"]);

    a.restart();
    daemon.wait_for_log(&["server is up", a.address()]);
    crate::support::wait_until("a to serve", || servers_reached(&address, 1) == "a");
    assert_eq!(servers_reached(&address, 4), "baba");
}

#[test]
fn only_failures_in_a_row_eject() {
    let mut a = named_server('a');
    let daemon = Daemon::start(&pool(&format!("servers = '{}'", a.address())));
    let address = daemon.address("in");
    for _ in 0..3 {
        a.stop();
        assert_eq!(servers_reached(&address, 2), "--");
        assert_eq!(server_status(&daemon, 0).state, Up);
        a.restart();
        assert_eq!(servers_reached(&address, 1), "a");
    }
}

#[test]
fn rise_and_fall_count_checks_in_a_row() {
    let server = Server::tcp();
    let daemon = Daemon::start(&pool(&format!(
        "servers = '{}'\nhealth = {{ interval = '5ms', timeout = '1m', rise = 3, fall = 2, \
         send = \"PING\\r\\n\", expect = '+PONG' }}",
        server.address()
    )));
    let (good, bad) = ("noise +PONG\r\n", "-LOADING\r\n");
    let mut check = server.accept();
    let steps = [
        (bad, Down),
        (good, Up),
        (bad, Up),
        (good, Up),
        (bad, Up),
        (bad, Down),
        (good, Down),
        (good, Down),
    ];
    let more = [(bad, Down), (good, Down), (good, Down), (good, Up)];
    for (step, (reply, state)) in steps.into_iter().chain(more).enumerate() {
        check.expect("PING\r\n");
        reply.bytes().for_each(|byte| _ = check.send(&[byte]));
        drop(check);
        // Checks do not overlap, so the next one shows that this one has been counted.
        check = server.accept();
        assert_eq!(server_status(&daemon, 0).state, state, "step {step}");
    }
    assert_eq!(server_status(&daemon, 0).connections_total, 0);
}

#[test]
fn a_server_that_accepts_and_says_nothing_is_ejected() {
    let (hung, b) = (Server::tcp(), named_server('b'));
    let daemon = Daemon::start(&pool(&format!(
        "servers = ['{}', '{}']\n\
         health = {{ interval = '20ms', timeout = '300ms', fall = 2, expect = 'b' }}",
        hung.address(),
        b.address()
    )));
    daemon.wait_for_log(&["server is down", hung.address(), "timed out"]);
    crate::support::wait_until("b alone to serve", || server_status(&daemon, 1).state == Up);
    assert_eq!(servers_reached(&daemon.address("in"), 4), "bbbb");
}

#[test]
fn active_checks_notice_a_stop_and_a_return_with_no_client() {
    for server in [Server::tcp(), Server::unix()] {
        let mut server = super::helpers::greeting(server, 'a');
        let keys = format!("servers = '{}'\nhealth = {{ interval = '10ms' }}", server.address());
        let daemon = Daemon::start(&pool(&keys));
        let baseline = daemon.descriptors();
        crate::support::wait_until("many checks", || server.accepted() >= 30);
        assert!(daemon.descriptors() < baseline + 15, "checks leave their sockets open");
        server.stop();
        wait_for_state(&daemon, 0, Down);
        // A child of another test may hold the old Unix socket for a moment.
        if !server.address().starts_with("unix:") {
            server.restart();
            wait_for_state(&daemon, 0, Up);
        }
    }
}

#[test]
fn checks_open_with_a_proxy_header_that_names_no_client() {
    let local = &b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0"[..];
    for version in ["v1", "v2"] {
        for (send, sent) in [("send = 'hi'", &b"hi"[..]), ("", b"")] {
            let server = Server::tcp();
            let address = server.address();
            let keys =
                format!("servers = '{address}'\nsend_proxy = '{version}'\nhealth = {{ {send} }}");
            let _daemon = Daemon::start(&pool(&keys));
            let check = server.accept();
            let daemons_end = check.peer_addr().unwrap().as_socket().unwrap().to_string();
            let own = super::helpers::proxy_v1(&daemons_end, address);
            let header = if version == "v1" { &own } else { local };
            assert_eq!(check.rest(), [header, sent].concat());
        }
    }
}

#[test]
fn with_every_server_down_a_client_still_gets_a_try() {
    let [mut a, mut b] = ['a', 'b'].map(named_server);
    a.stop();
    b.stop();
    let daemon = Daemon::start(&pool(&format!(
        "servers = ['{}', '{}']\nhealth = {{ interval = '1h', fall = 1 }}",
        a.address(),
        b.address()
    )));
    let address = daemon.address("in");
    assert_eq!(servers_reached(&address, 1), "-");
    daemon.wait_for_log(&["cannot connect to any server"]);
    b.restart();
    assert_eq!(servers_reached(&address, 2), "bb");
    assert_eq!([0, 1].map(|index| server_status(&daemon, index).state), [Down, Down]);
}
