//! Datagrams: echoed, forwarded, and converted to and from streams.

use pipewright::daemon::admin::report::ServerState::{Down, Up};

use super::helpers::{Udp, forward, listener, listener_on, server_status, wait_for_state};
use crate::support::{Daemon, Server, count, random_bytes, wait_until};

const LARGEST: usize = 65_507;

pub fn start(pipeline: &str, more: &str) -> (Daemon, Udp) {
    let daemon = Daemon::start(&listener_on("udp://127.0.0.1:0", pipeline, more));
    let client = Udp::client_of(daemon.socket_address("in"));
    (daemon, client)
}

#[test]
fn echo_keeps_each_datagram_whole_from_empty_to_largest() {
    let (daemon, client) = start("'echo'", "");
    let lengths = [0, 1, 1472, LARGEST, 0];
    lengths.iter().for_each(|&length| client.round_trip(random_bytes(1, length)));
    let status = daemon.listener("in");
    let total = lengths.iter().sum::<usize>() as u64;
    assert_eq!((status.bytes_in, status.bytes_out, status.connections_total), (total, total, 1));
}

#[test]
fn forward_keeps_each_datagram_whole_from_empty_to_largest() {
    let server = Udp::loopback();
    let (_daemon, client) = start(&forward(&server.address()), "");
    for length in [0, 1, 1472, LARGEST, 0] {
        client.round_trip_with(&server, random_bytes(1, length));
    }
}

#[test]
fn bursts_keep_their_order_and_replies_find_their_own_clients() {
    let server = Udp::loopback();
    let (daemon, _) = start(&forward(&server.address()), "");
    let address = daemon.socket_address("in");
    let clients: Vec<_> = (0..5).map(|_| Udp::client_of(address)).collect();
    let message = |client: usize, number: usize| format!("{client} {}", "x".repeat(number));
    for number in 0..30 {
        clients.iter().enumerate().for_each(|(index, client)| client.put(message(index, number)));
    }
    for _ in 0..150 {
        let (payload, sender) = server.get();
        server.send_to(&payload, sender).unwrap();
    }
    for (index, client) in clients.iter().enumerate() {
        (0..30).for_each(|number| _ = client.expect(message(index, number)));
    }
}

#[test]
fn line_splits_a_datagram_whose_end_closes_the_last_frame() {
    let server = Udp::loopback();
    let (_daemon, client) = start(&format!("'line', {}", forward(&server.address())), "");
    client.put("a:1|c\nb:2|c\r\nc:3|c");
    client.put("d:4|c\n");
    ["a:1|c", "b:2|c", "c:3|c", "d:4|c"].iter().for_each(|line| _ = server.expect(line));
}

#[test]
fn datagrams_enter_a_stream_as_frames_and_replies_come_back_as_datagrams() {
    let server = Server::tcp();
    let upstream =
        format!("[upstream.pool]\nservers = '{}'\npipeline = 'length_field'", server.address());
    let (daemon, client) = start(&forward("pool"), &upstream);
    let largest = random_bytes(1, LARGEST);
    [&b"one"[..], b"", &largest].iter().for_each(|payload| client.put(payload));
    let stream = server.accept();
    stream.expect([&b"\0\0\0\x03one\0\0\0\0\0\0\xff\xe3"[..], &largest].concat());
    stream.put(b"\0\0\0\x01a\0\0\0\0\0\0\0\x02bc");
    ["a", "", "bc"].iter().for_each(|reply| _ = client.expect(reply));

    drop(stream);
    daemon.wait_for_closed("in", "server_closed", 1);
    client.put("again");
    server.accept().expect(b"\0\0\0\x05again");
}

#[test]
fn an_inherited_line_framer_ends_a_line_that_only_its_datagram_ended() {
    let server = Server::tcp();
    let (_daemon, client) = start(&format!("'line', {}", forward(server.address())), "");
    client.put("a\r\nb");
    client.put("c");
    server.accept().expect("a\r\nb\nc\n");
}

#[test]
fn a_stream_leaves_as_datagrams_and_gets_replies_after_its_own_end() {
    let server = Udp::loopback();
    let daemon = Daemon::start(&listener(&format!("'line', {}", forward(&server.address())), ""));
    let client = daemon.connect("in");
    client.put("one\n\ntwo\r\n");
    client.finish();
    let senders = ["one", "", "two"].map(|payload| server.expect(payload));
    server.send_to(b"reply", senders[0]).unwrap();
    assert_eq!(client.rest(), b"reply\n");
}

#[test]
fn a_stream_that_ends_before_its_udp_server_is_connected_is_closed_too() {
    let server = Udp::loopback();
    let pipeline = format!("['line', {}]", forward(&server.address()));
    let routes =
        format!("[{{ prefix = \"a\\nb\", pipeline = 'echo' }}, {{ pipeline = {pipeline} }}]");
    let daemon = Daemon::start(&listener(&format!("{{ type = 'route', routes = {routes} }}"), ""));
    let client = daemon.connect("in");
    client.put("a\n");
    client.finish();
    server.send_to(b"reply", server.expect("a")).unwrap();
    assert_eq!(client.rest(), b"reply\n");
}

#[test]
fn a_frame_too_large_for_a_datagram_is_counted_and_closes_its_stream() {
    let server = Udp::loopback();
    let daemon = Daemon::start(&listener(&format!("'line', {}", forward(&server.address())), ""));
    let client = daemon.connect("in");
    client.put(format!("{}\n{}\n", "a".repeat(LARGEST), "b".repeat(LARGEST + 1)));
    server.expect("a".repeat(LARGEST));
    client.drain();
    assert_eq!(count(&daemon.listener("in").frames_dropped, "unencodable"), 1);
}

#[test]
fn max_datagram_packs_whole_lines_up_to_its_size() {
    let server = Udp::loopback();
    let upstream = format!("[upstream.pool]\nservers = '{}'\nmax_datagram = 100", server.address());
    let (_daemon, client) =
        start("'line', { type = 'forward', to = 'pool', per = 'frame' }", &upstream);
    let lines: Vec<_> = (0..200).map(|number| format!("metric.{number}:1|c")).collect();
    client.put(lines.join("\n"));
    let (mut received, mut datagrams) = (Vec::new(), 0);
    while received.len() < lines.len() {
        let packed = String::from_utf8(server.get().0).unwrap();
        assert!(packed.len() <= 100, "{packed}");
        received.extend(packed.lines().map(String::from));
        datagrams += 1;
    }
    assert_eq!(received, lines);
    assert!(datagrams <= 40, "{datagrams} datagrams");
}

#[test]
fn a_closed_port_ejects_its_server_and_the_client_moves_on() {
    let (closed, open) = (Udp::refusing(), Udp::loopback());
    let servers =
        format!("['{}', {{ address = '{}', backup = true }}]", closed.address(), open.address());
    let upstream = format!("[upstream.pool]\nservers = {servers}\nfailback = 'manual'");
    let (daemon, client) = start(&forward("pool"), &upstream);
    for refusals in 1..=3 {
        client.put("lost");
        daemon.wait_for_closed("in", "server_reset", refusals);
    }
    daemon.wait_for_log(&["server is down", "refused"]);
    assert_eq!(server_status(&daemon, 0).connect_failures, 3);
    client.round_trip_with(&open, "served");
}

#[test]
fn a_client_that_has_gone_costs_the_others_nothing() {
    let server = Udp::loopback();
    let (daemon, stays) = start(&forward(&server.address()), "");
    let leaves = Udp::client_of(daemon.socket_address("in"));
    let session = leaves.round_trip_with(&server, "bye");
    leaves.connect(leaves.local_addr().unwrap()).unwrap();
    for _ in 0..10 {
        server.send_to(b"refused", session).unwrap();
        stays.round_trip_with(&server, "still here");
    }
}

#[test]
fn a_udp_health_check_requires_its_reply() {
    let server = Udp::loopback();
    let health = "{ interval = '20ms', timeout = '200ms', fall = 1, rise = 1, send = 'ping', expect = 'pong' }";
    let upstream = format!("[upstream.pool]\nservers = '{}'\nhealth = {health}", server.address());
    let (daemon, _) = start(&forward("pool"), &upstream);
    wait_for_state(&daemon, 0, Down);
    wait_until("an answered check", || {
        server.send_to(b"pong", server.expect("ping")).unwrap();
        !daemon.log_lines(&["server is up"]).is_empty() || server_status(&daemon, 0).state == Up
    });
}
