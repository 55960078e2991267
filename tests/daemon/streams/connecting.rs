//! An unreachable server affects only the client that is being connected to it.

use std::time::{Duration, Instant};

use super::fixture::*;
use crate::support::*;

fn proxy(server: &str, more: &str) -> Daemon {
    Daemon::start(&format!(
        "[listener.front]\nbind = '127.0.0.1:0'\npipeline = [{{ type = 'forward', to = 'back' }}]\n\
         [upstream.back]\nservers = '{server}'\n{more}"
    ))
}

#[test]
fn a_dead_server_closes_the_client_and_is_used_once_it_is_back() {
    for family in [Family::Tcp, Family::Unix] {
        let mut server = server(family).serving(echo);
        let daemon = proxy(server.address(), "");
        let earlier = daemon.connect("front");
        earlier.round_trip("hello");
        server.stop_listening();

        assert_eq!(daemon.connect("front").drain().0, b"");
        daemon.wait_for_log(&["cannot connect", "listener=front", server.address(), "refused"]);
        daemon.wait_for_closed("front", "connect_failed", 1);
        earlier.round_trip("still there");

        server.restart();
        daemon.connect("front").round_trip("back again");
    }
}

#[test]
fn a_connect_that_hangs_ends_at_the_timeout() {
    for (family, why) in [(Family::Tcp, "timed out"), (Family::Unix, "backlog is full")] {
        let server = server(family);
        let _filler = hold_connects(&server);
        let daemon = proxy(server.address(), "connect_timeout = '300ms'");
        let (baseline, start) = (daemon.descriptors(), Instant::now());
        assert_eq!(daemon.connect("front").drain().0, b"");
        assert!(start.elapsed() >= Duration::from_millis(300));
        daemon.wait_for_closed("front", "connect_failed", 1);
        daemon.wait_for_log(&["cannot connect", server.address(), why]);
        wait_until("descriptors to return", || daemon.descriptors() <= baseline);
    }
}

#[test]
fn closing_a_client_cancels_its_connect() {
    let server = Server::tcp();
    let _filler = hold_connects(&server);
    let daemon = proxy(server.address(), "connect_timeout = 'off'");
    let _client = daemon.connect("front");
    let id = wait_for("the client", || daemon.connections().pop()).id;
    daemon.control().kill(id).unwrap();
    wait_until_empty(&daemon);
}

#[test]
fn a_server_may_speak_first_and_end_at_once() {
    each(Case::all().filter(|case| case.sender == Side::Server), 3, |case| {
        let fixture = Fixture::start(case);
        for _ in 0..20 {
            let (server, client) = fixture.open();
            server.put("421 busy\n");
            drop(server);
            assert_eq!(client.rest(), b"421 busy\n");
        }
        fixture.wait_until_empty();
    });
}
