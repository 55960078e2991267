//! SIGTERM and SIGINT.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, SIGINT, SIGTERM};

use super::{ECHO, forward_to};
use crate::support::*;

/// The daemon then exits only when its last connection ends, or at a second signal.
const NO_SHUTDOWN_TIMEOUT: &str = "[runtime]\nshutdown_timeout = 'off'\n";

fn begin_stopping(daemon: &Daemon, signal: Signal) {
    let address = daemon.socket_address("front");
    daemon.signal(signal);
    // Look in /proc instead of connecting, since another test may take the port as soon as it is
    // free.
    let listening = format!(":{:04X} 00000000:0000 0A", address.port());
    wait_until("the listener to close", || {
        !std::fs::read_to_string(daemon.proc("net/tcp")).unwrap().contains(&listening)
    });
    assert!(daemon.status().stopping);
}

#[test]
fn an_idle_daemon_stops_and_removes_its_socket_files() {
    for signal in [SIGTERM, SIGINT] {
        let listener = ECHO.replace("127.0.0.1:0", "unix:${DIR}/front.sock");
        let mut daemon = Daemon::start(&format!("{NO_SHUTDOWN_TIMEOUT}{listener}"));
        daemon.signal(signal);
        assert_eq!(daemon.wait_for_exit().code(), Some(0));
        assert!(!daemon.dir().join("front.sock").exists() && !daemon.control_path().exists());
        assert_eq!(daemon.log_lines(&["stopped"]).len(), 1);
    }
}

#[test]
fn open_connections_finish_and_the_last_one_ends_the_process() {
    for (signal, framer) in [(SIGTERM, ""), (SIGINT, ""), (SIGTERM, "'line', ")] {
        let (server, reply) = (Server::tcp(), random_lines(1, 4 * MIB));
        let listener = forward_to(&server).replace("[{", &format!("[{framer}{{"));
        let mut daemon = Daemon::start(&format!("{NO_SHUTDOWN_TIMEOUT}{listener}"));
        let (client, accepted) = (daemon.connect("front"), server.accept());
        begin_stopping(&daemon, signal);

        client.put("a late request\n");
        client.finish();
        assert_eq!(accepted.rest(), b"a late request\n");
        thread::scope(|scope| {
            let reply = &reply;
            scope.spawn(move || accepted.put(reply));
            assert_eq!(digest_to_end(&client), Digest::of(reply));
        });
        assert_eq!(daemon.wait_for_exit().code(), Some(0));
        assert_eq!(daemon.log_lines(&["WARN"]), [""; 0]);
    }
}

#[test]
fn clients_in_the_backlog_at_the_signal_are_served() {
    let mut daemon = Daemon::start(&format!("{NO_SHUTDOWN_TIMEOUT}{ECHO}"));
    let address = daemon.address("front");
    daemon.signal(Signal::SIGSTOP);
    let clients: Vec<_> = (0..100).map(|_| connect(&address)).collect();
    daemon.signal(SIGTERM);
    daemon.signal(Signal::SIGCONT);
    clients.into_iter().for_each(|client| client.round_trip("hello"));
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
}

#[test]
fn a_second_signal_exits_without_waiting() {
    for (first, second) in [(SIGTERM, SIGTERM), (SIGINT, SIGINT), (SIGTERM, SIGINT)] {
        let mut daemon = Daemon::start(&format!("{NO_SHUTDOWN_TIMEOUT}{ECHO}"));
        let client = daemon.connect("front");
        begin_stopping(&daemon, first);
        client.round_trip("still served");
        daemon.signal(second);
        assert_eq!(daemon.wait_for_exit().code(), Some(0));
        assert_eq!(client.drain().0, b"");
    }
}

#[test]
fn shutdown_timeout_ends_what_is_left_and_logs_it() {
    let server = Server::tcp();
    let listener = forward_to(&server);
    let mut daemon = Daemon::start(&format!(
        "[runtime]\nshutdown_timeout = '400ms'\n{listener}access_log = true"
    ));
    let [_silent, (client, stalled)] = [(); 2].map(|()| (daemon.connect("front"), server.accept()));
    client.set_write_timeout(Some(Duration::from_millis(50))).unwrap();
    wait_until("a stall", || {
        while client.send(&[0; 64 * KIB]).is_ok() {}
        daemon.connections().iter().any(|connection| connection.stalled.is_some())
    });

    let start = Instant::now();
    daemon.stop();
    assert!(start.elapsed() >= Duration::from_millis(400));
    assert_eq!(daemon.log_lines(&["WARN", "connections=2"]).len(), 1);
    assert_eq!(daemon.log_lines(&["access", "reason=shutdown_timeout"]).len(), 2);
    for side in ["the client", "the server"] {
        assert_eq!(daemon.log_lines(&["WARN", side, "lost_bytes="]).len(), 1);
    }
    assert!(stalled.drain().1.is_some(), "a stream that was cut short looks complete");
}

#[test]
fn a_socket_that_systemd_was_not_given_is_not_left_for_it() {
    let mut daemon = Launch::new("[listener.a]\nbind = 'unix:${DIR}/a.sock'\npipeline = 'echo'")
        .env("NOTIFY_SOCKET", "/nonexistent/notify")
        .start();
    assert!(daemon.dir().join("a.sock").exists());
    daemon.stop();
    assert!(!daemon.dir().join("a.sock").exists());
}
