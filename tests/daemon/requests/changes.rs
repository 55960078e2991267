//! Reloads and shutdowns with requests in flight.

use nix::sys::signal::Signal::SIGTERM;

use super::*;
use crate::proxying::helpers::Udp;

const PATIENT: &str = "requests.timeout = '1m'";

#[test]
fn a_removed_server_answers_what_it_has_and_the_waiting_requests_move() {
    let (old, new) = (Server::tcp(), named("new"));
    let daemon = Daemon::start(&lines(&[old.address()], PATIENT));
    let client = daemon.connect("in");
    client.put("1\n2\n");
    let link = old.accept();
    link.expect("1\n");
    daemon.reload(&lines(&[new.address()], PATIENT)).unwrap();
    wait_until("the second to move", || requests_at(&daemon, 0).replies == 1);
    link.put("old 1\n");
    client.expect("old 1\nnew 2\n");
    assert_eq!(link.rest(), b"");
}

#[test]
fn a_device_keeps_its_one_connection_through_reloads_and_never_sees_two() {
    let server = Server::tcp();
    let keys = "requests = { connections = 1, timeout = '1m' }";
    let config = |framer, more| {
        on_four_workers(config(
            "127.0.0.1:0",
            framer,
            &[server.address()],
            &format!("{keys}\n{more}"),
        ))
    };
    let daemon = Daemon::start(&config("'line'", ""));
    let old = daemon.connect("in");
    let round_trip = |client: &Stream, link: &Stream| {
        link.put(line_from(link));
        client.expect("x\n");
    };
    old.put("x\n");
    let link = server.accept();
    daemon.reload(&config("'line'", "connect_timeout = '9s'")).unwrap();
    round_trip(&old, &link);
    let new = daemon.connect("in");
    new.put("x\n");
    round_trip(&new, &link);

    daemon.reload(&config("{ type = 'line', max_frame = 99 }", "")).unwrap();
    let newest = daemon.connect("in");
    newest.put("x\n");
    assert_eq!(link.rest(), b"");
    let link = server.accept();
    round_trip(&newest, &link);
    old.put("x\n");
    round_trip(&old, &link);
}

#[test]
fn connections_that_a_reload_leaves_without_a_use_are_closed() {
    let server = Server::start(echo);
    let config =
        |connections| lines(&[server.address()], &format!("requests.connections = {connections}"));
    let daemon = Daemon::start(&config(4));
    let clients = [(); 4].map(|()| daemon.connect("in"));
    clients.iter().for_each(|client| client.round_trip("x\n"));
    assert_eq!(server.open(), 4);
    daemon.reload(&config(1)).unwrap();
    clients.iter().for_each(|client| client.round_trip("x\n"));
    wait_until("three to close", || server.open() == 1);
    daemon.reload("[listener.in]\nbind = '127.0.0.1:0'\npipeline = 'echo'").unwrap();
    clients[0].round_trip("x\n");
    drop(clients);
    wait_until("the last to close", || server.open() == 0);
}

#[test]
fn a_stop_answers_all_that_was_sent_and_does_not_wait_for_idle_clients() {
    let server = Server::tcp();
    let keys = "requests = { connections = 1, timeout = '1m' }";
    let mut daemon = Daemon::start(&on_four_workers(lines(&[server.address()], keys)));
    let [idle, first, second] = [(); 3].map(|()| daemon.connect("in"));
    first.put("1\n2\n");
    second.put("3\n");
    wait_for_load(&daemon, (1, 2));
    daemon.signal(SIGTERM);
    assert_eq!(idle.rest(), b"");
    let link = server.accept();
    (0..3).for_each(|_| link.put(line_from(&link)));
    assert_eq!(
        (first.rest(), second.rest(), link.rest()),
        (b"1\n2\n".into(), b"3\n".into(), vec![])
    );
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
    assert_eq!(daemon.log_lines(&["WARN"]), [""; 0]);
}

#[test]
fn a_udp_client_gets_its_reply_after_a_stop_a_reload_or_its_sessions_timeout() {
    for event in ["stop", "change", "removal", "timeout"] {
        let server = Server::tcp();
        let config = config("udp://127.0.0.1:0", "'line'", &[server.address()], PATIENT);
        let with = |key: &str| config.replace("pipeline =", &format!("{key}\npipeline ="));
        let mut daemon =
            Daemon::start(&with(if event == "timeout" { "session_timeout = '1ms'" } else { "" }));
        let client = Udp::client_of(daemon.socket_address("in"));
        client.put("x");
        let link = server.accept();
        link.expect("x\n");
        match event {
            "stop" => {
                daemon.signal(SIGTERM);
                wait_until("the stop to begin", || daemon.status().stopping);
            }
            // With no room for two sessions, a replaced one gets no period of grace.
            "change" => drop(daemon.reload(&with("max_connections = 1")).unwrap()),
            "removal" => drop(
                daemon.reload("[listener.other]\nbind = '127.0.0.1:0'\npipeline = 'echo'").unwrap(),
            ),
            _ => {}
        }
        // Each status waits for every loop, so whatever would close the session has run by the last.
        (0..5).for_each(|_| assert_eq!(daemon.connections().len(), 1, "{event}"));
        link.put("late\n");
        client.expect("late");
        match event {
            "stop" => assert_eq!(daemon.wait_for_exit().code(), Some(0)),
            _ => wait_until("the session to end", || daemon.connections().is_empty()),
        }
    }
}

#[test]
fn shutdown_timeout_ends_a_stop_whose_requests_get_no_reply() {
    let server = Server::tcp();
    let mut daemon =
        Daemon::start(&lines(&[server.address()], PATIENT).replace("'10m'", "'100ms'"));
    let client = daemon.connect("in");
    client.put("1\n2\n");
    wait_for_load(&daemon, (1, 1));
    daemon.stop();
    assert_eq!(client.drain().0, b"");
    daemon.wait_for_log(&["requests dropped"]);
}
