//! Servers that are dead, hang or hang up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pipewright::daemon::admin::report::ServerState;

use super::*;
use crate::proxying::helpers::{Udp, wait_for_state};

#[test]
fn a_request_that_was_never_written_moves_on_without_a_retry() {
    let (refusing, dark, live) = (Port::reserve(), named("dark"), named("live"));
    dark.set_dark(true);
    let daemon = Daemon::start(&lines(
        &[&refusing.address(), dark.address(), live.address()],
        "connect_timeout = '1m'",
    ));
    let client = daemon.connect("in");
    (0..20)
        .for_each(|number| assert_eq!(ask(&client, &number.to_string()), format!("live {number}")));
    assert_eq!(requests_at(&daemon, 0).retries + requests_at(&daemon, 1).retries, 0);
}

#[test]
fn a_written_request_is_tried_again_only_with_retries() {
    for (retries, expected) in [(0, "failed\n"), (1, "live once\n")] {
        let (dying, live) = (Server::tcp(), named("live"));
        let keys = format!("requests = {{ retries = {retries}, on_failure = 'failed' }}");
        let daemon = Daemon::start(&lines(&[dying.address(), live.address()], &keys));
        let client = daemon.connect("in");
        client.put("once\n");
        dying.accept().expect("once\n");
        client.expect(expected);
        assert_eq!(
            (requests_at(&daemon, 0).retries, failed(&daemon, "connection_lost")),
            (retries, 1 - retries)
        );
    }
}

#[test]
fn without_a_failure_reply_the_client_is_closed_after_its_earlier_replies() {
    let server = Server::tcp();
    let daemon = Daemon::start(&lines(&[server.address()], ""));
    let client = daemon.connect("in");
    client.put("1\n2\n3\n");
    let link = server.accept();
    link.expect("1\n");
    link.put("one\n");
    link.expect("2\n");
    drop(link);
    assert_eq!(client.rest(), b"one\n");
    daemon.wait_for_closed("in", "request_failed", 1);
    wait_until("the third to be dropped", || failed(&daemon, "client_closed") == 1);
}

#[test]
fn with_no_server_a_request_fails_and_the_first_after_its_return_succeeds() {
    let mut server = named("a");
    server.stop();
    let daemon = Daemon::start(&lines(
        &[server.address()],
        "requests = { timeout = '1m', on_failure = 'failed' }",
    ));
    let client = daemon.connect("in");
    (0..3).for_each(|_| assert_eq!(ask(&client, "x"), "failed"));
    assert_eq!(failed(&daemon, "no_server"), 3);
    server.restart();
    assert_eq!(ask(&client, "x"), "a x");
    wait_for_state(&daemon, 0, ServerState::Up);
}

#[test]
fn traffic_goes_to_the_backup_and_comes_back() {
    let (mut primary, backup) = (named("primary"), named("backup"));
    let config = lines(&["servers"], "").replace(
        "[\"servers\"]",
        &format!(
            "['{}', {{ address = '{}', backup = true }}]",
            primary.address(),
            backup.address()
        ),
    );
    let daemon = Daemon::start(&config);
    let client = daemon.connect("in");
    assert_eq!(ask(&client, "x"), "primary x");
    primary.stop();
    wait_until("the connection to end", || server_status(&daemon, 0).connections_open == 0);
    assert_eq!(ask(&client, "x"), "backup x");
    primary.restart();
    wait_until("the failback", || ask(&client, "x") == "primary x");
}

#[test]
fn a_server_that_accepts_and_hangs_is_ejected_until_it_answers_again() {
    let hangs = Arc::new(AtomicBool::new(true));
    let is_hung = hangs.clone();
    let hung =
        line_server(move |_| if is_hung.load(SeqCst) { String::new() } else { "back\n".into() });
    let live = named("live");
    let keys = "requests = { timeout = '200ms', retries = 9 }";
    let daemon = Daemon::start(&lines(&[hung.address(), live.address()], keys));
    let client = daemon.connect("in");
    wait_until("the ejection", || {
        ask(&client, "x") == "live x" && server_status(&daemon, 0).state == ServerState::Down
    });
    assert_eq!(server_status(&daemon, 0).last_error.unwrap(), "a request timed out");
    assert!(requests_at(&daemon, 0).timeouts >= 3);
    hangs.store(false, SeqCst);
    wait_until("its return", || ask(&client, "x") == "back");
}

#[test]
fn the_wait_to_be_written_is_bounded() {
    let server = named("dark");
    server.set_dark(true);
    let keys = "connect_timeout = 'off'\nrequests = { timeout = '100ms', on_failure = 'failed' }";
    let daemon = Daemon::start(&lines(&[server.address()], keys));
    assert_eq!(ask(&daemon.connect("in"), "x"), "failed");
    assert_eq!(failed(&daemon, "no_server"), 1);
}

#[test]
fn a_closed_udp_port_costs_no_request_and_a_silent_one_costs_a_retry() {
    let (closed, silent, live) = (Udp::refusing(), Udp::loopback(), Udp::loopback());
    for (dead, retries) in [(&closed, 0), (&silent, 1)] {
        let keys =
            format!("requests = {{ id.length = 4, timeout = '500ms', retries = {retries} }}");
        let daemon = Daemon::start(&config(
            "udp://127.0.0.1:0",
            "'line'",
            &[&dead.address(), &live.address()],
            &keys,
        ));
        let client = Udp::client_of(daemon.socket_address("in"));
        client.put("mine");
        let (request, sender) = live.get();
        live.send_to(&request, sender).unwrap();
        client.expect("mine");
    }
}

#[test]
fn a_server_that_closes_after_each_few_requests_costs_no_retries() {
    let server = Server::start(|stream| {
        (0..5).for_each(|_| stream.put(line_from(stream)));
        stream.finish();
        stream.drain();
    });
    let daemon =
        Daemon::start(&lines(&[server.address()], "requests = { in_flight = 50, retries = 1 }"));
    daemon.connect("in").round_trip(String::from_iter((0..50).map(|number| format!("{number}\n"))));
}
