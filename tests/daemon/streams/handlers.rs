//! The handlers that depend on real time, real threads or the real log.

use std::thread;
use std::time::{Duration, Instant};

use super::fixture::*;
use crate::support::*;

fn listener(more: &str) -> Daemon {
    Daemon::start(&format!("[listener.front]\nbind = '127.0.0.1:0'\n{more}"))
}

fn proxy(handler: &str, server: &Server) -> Daemon {
    listener(&format!(
        "pipeline = [{handler}, {{ type = 'forward', to = '{}' }}]",
        server.address()
    ))
}

#[test]
fn idle_closes_both_ends_of_a_silent_connection() {
    for key in ["read", "all"] {
        let server = Server::tcp();
        let daemon = proxy(&format!("{{ type = 'idle', {key} = '300ms' }}"), &server);
        let start = Instant::now();
        let (client, accepted) = (daemon.connect("front"), server.accept());
        assert_eq!((client.rest(), accepted.rest()), (vec![], vec![]));
        assert!(start.elapsed() >= Duration::from_millis(300));
        daemon.wait_for_closed("front", "idle", 1);
    }
}

#[test]
fn idle_keeps_a_connection_that_splices_or_is_paused() {
    let server = Server::tcp();
    let daemon = proxy("{ type = 'idle', read = '2s' }", &server);
    let [busy, paused] = [(); 2].map(|()| (daemon.connect("front"), server.accept()));
    let block = random_bytes(1, 256 * KIB);
    let sent = send_until_stalled(&paused.0, &block, || has_stall(&daemon));
    let (spliced, start) = (daemon.listener("front").bytes_spliced, Instant::now());
    while start.elapsed() < Duration::from_millis(2500) {
        transfer(&busy.0, &busy.1, &block);
        thread::sleep(Duration::from_millis(50));
    }
    assert!(daemon.listener("front").bytes_spliced > spliced);
    finish_transfer(&paused.0, &paused.1, &block, sent, 0);
}

#[test]
fn heartbeats_are_framed() {
    let daemon = listener(
        "pipeline = ['line', { type = 'idle', write = '20ms', heartbeat = 'PING' }, 'echo']",
    );
    daemon.connect("front").expect("PING\nPING\nPING\n");
}

#[test]
fn logging_shows_a_connection_from_start_to_end_as_text() {
    let daemon = listener("pipeline = ['line', { type = 'logging', payload = 'text' }, 'echo']");
    let client = daemon.connect("front");
    let peer = format!("peer={}", client.local_addr().unwrap().as_socket().unwrap());
    client.round_trip("red \x1b[31m\n");
    drop(client);
    daemon.wait_for_log(&["inactive", &peer]);
    let lines = daemon.log_lines(&["traffic", &peer]);
    let events = [" active", " read", " write", " input closed", " inactive"];
    assert_eq!(lines.len(), events.len(), "{lines:#?}");
    assert!(lines.iter().zip(events).all(|(line, event)| line.contains(event)), "{lines:#?}");
    assert!(lines[1].ends_with(r"payload=red \x1b[31m"), "{}", lines[1]);
}

#[test]
fn throttle_holds_each_direction_to_its_rate_and_loses_nothing() {
    let bytes = random_bytes(2, 600 * KIB);
    each(Case::all().take(2), 2, |case| {
        let (server, key) = (Server::tcp(), case.by_role("read", "write").0);
        let daemon = proxy(&format!("{{ type = 'throttle', {key} = '1MiB' }}"), &server);
        let start = Instant::now();
        let (sender, receiver) = case.by_role(daemon.connect("front"), server.accept());
        finish_transfer(&sender, &receiver, &bytes, 0, 0);
        // A tenth of a second's worth may pass at once.
        assert!(start.elapsed() >= Duration::from_millis(480), "{:?}", start.elapsed());
    });
}

#[test]
fn accept_pipeline_logs_and_filters_before_any_worker_sees_the_client() {
    let daemon = listener(
        "accept_pipeline = ['logging', { type = 'ip_filter', deny = '127.0.0.2/32' }]\n\
         pipeline = ['echo']",
    );
    let source = "127.0.0.2:0".parse::<std::net::SocketAddr>().unwrap();
    let denied = connect_with(&daemon.address("front"), |socket| socket.bind(&source.into()));
    assert_eq!(denied.drain().0, b"");
    daemon.connect("front").round_trip("allowed");
    daemon.wait_for_log(&["accepted", "peer=127.0.0.2:"]);
    let front = daemon.listener("front");
    assert_eq!((count(&front.connections_refused, "ip_filter"), front.connections_total), (1, 1));
}

#[test]
fn accept_pipeline_limits_each_address_across_workers() {
    let daemon = listener(
        "accept_pipeline = [{ type = 'limit', per_ip = 2 }]\npipeline = ['echo']\n\
         [runtime]\nworker_threads = 3",
    );
    let [first, second] = [(); 2].map(|()| daemon.connect("front"));
    assert_eq!(daemon.connect("front").drain().0, b"");
    assert_eq!(count(&daemon.listener("front").connections_refused, "per_ip"), 1);
    second.round_trip("second");
    drop(first);
    wait_until("the place to be free", || {
        let client = daemon.connect("front");
        client.send(b"x").is_ok()
            && std::io::Read::read(&mut &client, &mut [0]).is_ok_and(|n| n == 1)
    });
}
