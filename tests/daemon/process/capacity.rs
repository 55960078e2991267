//! Running out of descriptors or reaching `max_connections`, and the cost of idle connections.

use std::collections::VecDeque;
use std::fs;
use std::thread;
use std::time::Duration;

use super::{ECHO, forward_to};
use crate::support::*;

#[track_caller]
fn assert_near_idle(daemon: &Daemon) {
    let before = daemon.cpu_ticks();
    thread::sleep(Duration::from_secs(1));
    let ticks = daemon.cpu_ticks() - before;
    assert!(ticks <= 5, "it used {ticks}% of a CPU");
}

/// Serves 200 clients with 64 descriptors. They leave one by one, and since no new client arrives,
/// the daemon must resume accepting without an epoll event.
fn serve_more_clients_than_descriptors(config: &str) {
    let config = format!("{config}\n[runtime]\nworker_threads = 2");
    let daemon = Launch::new(&config).descriptor_limit(64, 64).start();
    let addresses: Vec<_> =
        daemon.status().listeners.into_iter().flat_map(|listener| listener.addresses).collect();
    let mut clients: VecDeque<_> =
        addresses.iter().cycle().take(200).map(|to| connect(to)).collect();
    clients.iter().for_each(|client| client.put("hello"));
    assert_near_idle(&daemon);

    let is_answered = |client: &Stream| {
        let mut room = [std::mem::MaybeUninit::uninit()];
        client.recv_with_flags(&mut room, libc::MSG_PEEK | libc::MSG_DONTWAIT).is_ok()
    };
    assert!(clients.iter().filter(|client| is_answered(client)).count() < 64);
    while !clients.is_empty() {
        let next =
            wait_for("a waiting client to be served", || clients.iter().position(is_answered));
        clients.remove(next).unwrap().expect("hello");
    }
    let warnings = daemon.log_lines(&["WARN"]);
    assert!(warnings.len() < 10, "{warnings:#?}");
}

#[test]
fn clients_past_the_descriptor_limit_wait_their_turn() {
    let server = Server::start(echo);
    thread::scope(|scope| {
        for listener in [ECHO.to_owned(), forward_to(&server)] {
            for bind in ["127.0.0.1:0", "unix:${DIR}/front.sock"] {
                // With a cap that is too high, accept itself fails.
                for cap in ["", "max_connections = 1000"] {
                    let config = listener.replace("127.0.0.1:0", bind) + cap;
                    scope.spawn(move || serve_more_clients_than_descriptors(&config));
                }
            }
        }
    });
}

#[test]
fn listeners_that_share_too_few_descriptors_fail_no_client() {
    let server = Server::start(echo);
    let listeners = ["a", "b", "c", "d"].map(|name| forward_to(&server).replace("front", name));
    serve_more_clients_than_descriptors(&listeners.concat());
}

#[test]
fn at_max_connections_clients_wait_in_the_backlog() {
    let both = ECHO.replace("'127.0.0.1:0'", "['127.0.0.1:0', 'unix:${DIR}/front.sock']");
    let daemon = Daemon::start(&format!("{both}max_connections = 2"));
    let addresses = daemon.listener("front").addresses;
    for address in &addresses {
        let mut served: Vec<_> = addresses.iter().map(|address| connect(address)).collect();
        served.iter().for_each(|client| client.round_trip("in time"));
        let waiting = connect(address);
        waiting.put("late");
        thread::sleep(Duration::from_millis(100));
        assert_eq!(daemon.listener("front").connections_open, 2);
        served.pop();
        waiting.expect("late");
    }
}

#[test]
fn the_soft_descriptor_limit_is_raised_to_the_hard_one() {
    let daemon = Launch::new(ECHO).descriptor_limit(64, 900).start();
    let limits = fs::read_to_string(daemon.proc("limits")).unwrap();
    let files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(files.split_whitespace().collect::<Vec<_>>(), ["900", "900", "files"]);
    let address = daemon.address("front");
    let clients: Vec<_> = (0..150).map(|_| connect(&address)).collect();
    clients.iter().for_each(|client| client.round_trip("hello"));
}

#[test]
fn idle_connections_cost_no_cpu_and_hold_no_payload() {
    const CLIENTS: usize = 1500;
    let (server, frame) = (Server::tcp(), [&[b'x'; 30 * KIB][..], b"\n"].concat());
    let daemon = Daemon::start(
        &forward_to(&server).replace("[{", "['line', { type = 'idle', all = '10m' }, {"),
    );
    let (address, before) = (daemon.address("front"), daemon.rss());
    let open = |_| {
        let (client, accepted) = (connect(&address), server.accept());
        client.put(&frame);
        accepted.expect(&frame);
        (client, accepted)
    };
    let _idle: Vec<_> = (0..CLIENTS).map(open).collect();
    assert_near_idle(&daemon);
    assert_eq!(daemon.status().bytes_buffered, 0);
    let each = daemon.rss().saturating_sub(before) / CLIENTS;
    println!("{each} bytes for each connection");
    assert!(each < 4 * KIB, "{each} bytes for each connection");
}
