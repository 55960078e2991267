//! Clients and datagrams that still wait in the kernel when their listener closes.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP, SIGTERM};

use super::{ECHO, LineCounter, per_frame};
use crate::proxying::helpers::Udp;
use crate::support::*;

const BINDS: [&str; 2] = ["127.0.0.1:0", "unix:${DIR}/front.sock"];

/// Each client sends 100 lines and closes.
fn send_and_close(address: &str, clients: usize) {
    (0..clients).for_each(|_| connect(address).put("line\n".repeat(100)));
}

/// Takes the only place of the listener `front`.
fn occupy(daemon: &Daemon) -> Stream {
    let client = daemon.connect("front");
    wait_until("the first client", || daemon.listener("front").connections_open == 1);
    client
}

#[test]
fn clients_past_max_connections_are_read_at_shutdown() {
    for bind in BINDS {
        for threads in ["worker_threads = 1\nboss_threads = 0", "worker_threads = 3"] {
            let lines = LineCounter::start();
            let listener = per_frame(bind, lines.server.address());
            let mut daemon =
                Daemon::start(&format!("{listener}max_connections = 1\n[runtime]\n{threads}"));
            let _first = occupy(&daemon);
            send_and_close(&daemon.address("front"), 5);
            daemon.stop();
            lines.wait_for(500);
        }
    }
}

#[test]
fn clients_of_a_removed_listener_still_take_turns() {
    for bind in BINDS {
        let other = ECHO.replace("front", "other");
        let front = ECHO.replace("127.0.0.1:0", bind);
        let daemon = Daemon::start(&format!("{other}{front}max_connections = 1"));
        let (mut served, address) = (occupy(&daemon), daemon.address("front"));
        let waiting = [(); 3].map(|()| connect(&address));
        daemon.reload(&other).unwrap();
        for client in waiting {
            served.round_trip("still served");
            assert_eq!(daemon.connections().len(), 1);
            served = client;
        }
        served.round_trip("served last");
        drop(served);
        let channels = || daemon.status().loops.iter().map(|each| each.channels).sum::<u64>();
        wait_until("only the other listener to be left", || channels() == 1);
    }
}

#[test]
fn clients_of_a_removed_local_listener_are_served() {
    let outer = |pipeline| ECHO.replace("'echo'", pipeline);
    let inner = "[listener.inner]\nbind = 'local:inner'\npipeline = 'echo'\nmax_connections = 1";
    let daemon = Daemon::start(&(outer("{ type = 'forward', to = 'local:inner' }") + inner));
    let first = daemon.connect("front");
    first.round_trip("first");
    let second = daemon.connect("front");
    wait_until("the second dial", || {
        daemon.upstream("local:inner").servers[0].connections_total == 2
    });
    daemon.reload(&outer("'echo'")).unwrap();
    drop(first);
    second.round_trip("second");
}

#[test]
fn clients_that_never_get_their_turn_are_logged_and_reset() {
    let config = format!("{ECHO}max_connections = 1\n[runtime]\nshutdown_timeout = '200ms'");
    let mut daemon = Daemon::start(&config);
    let (_first, address) = (occupy(&daemon), daemon.address("front"));
    let silent = connect(&address);
    send_and_close(&address, 5);
    daemon.stop();
    assert_eq!(daemon.log_lines(&["WARN", "backlog", "clients=6", "lost_bytes=2500"]).len(), 1);
    assert_eq!(silent.drain().1, Some(ErrorKind::ConnectionReset));
}

#[test]
fn with_too_few_descriptors_each_client_is_read_or_logged() {
    let lines = LineCounter::start();
    let listener = per_frame(BINDS[0], lines.server.address());
    let config = format!("{listener}max_connections = 1\n[runtime]\nworker_threads = 1");
    let mut daemon = Launch::new(&config).descriptor_limit(128, 128).start();
    let _first = occupy(&daemon);
    send_and_close(&daemon.address("front"), 200);
    daemon.stop();
    let warning = daemon.wait_for_log(&["WARN", "backlog", "clients="]);
    let count = warning.split_once("clients=").unwrap().1.split(' ').next().unwrap();
    let unserved: usize = count.parse().unwrap();
    assert!(unserved < 150, "{warning}");
    lines.wait_for((200 - unserved) * 100);
}

#[test]
fn waiting_datagrams_are_read_at_shutdown() {
    let lines = LineCounter::start();
    let listener = per_frame("udp://127.0.0.1:0", lines.server.address());
    let mut daemon = Daemon::start(&format!("{listener}max_connections = 1"));
    let address = daemon.socket_address("front");
    daemon.signal(SIGSTOP);
    (0..100).for_each(|_| Udp::client_of(address).put("line\n"));
    daemon.signal(SIGTERM);
    daemon.signal(SIGCONT);
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
    lines.wait_for(100);
}

#[test]
fn clients_that_are_left_to_systemd_are_logged() {
    for bind in [Port::reserve().address(), BINDS[1].into()] {
        let launch = Launch::new(&(ECHO.replace("127.0.0.1:0", &bind) + "max_connections = 1"));
        let notify = launch.dir().join("notify");
        let _systemd = UnixDatagram::bind(&notify).unwrap();
        let mut daemon = launch.env("NOTIFY_SOCKET", notify.to_str().unwrap()).start();
        let first = occupy(&daemon);
        send_and_close(&daemon.address("front"), 5);
        daemon.signal(SIGTERM);
        wait_until("the listener to stop", || {
            daemon.status().loops.iter().map(|each| each.channels).sum::<u64>() == 1
        });
        drop(first);
        assert_eq!(daemon.wait_for_exit().code(), Some(0));
        assert_eq!(daemon.log_lines(&["WARN", "systemd keeps"]).len(), 1);
    }
}
