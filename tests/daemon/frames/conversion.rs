//! Framing on real sockets: inherited and converted framers, `filter` and `insert`.

use super::collector::Collector;
use super::traffic::{next_datagram, udp_socket, wait_until_drained};
use super::{list, per_frame_config, start_with_collectors};
use crate::support::{Daemon, Server, Stream, connect, count, wait_until};

/// Each framer, with what it writes before and after the payload `{"a":1}`.
const FRAMERS: [(&str, &str, &str); 9] = [
    ("'line'", "", "\n"),
    ("{ type = 'line', ending = 'crlf' }", "", "\r\n"),
    ("{ type = 'delimiter', start = '<<', delimiters = '>>' }", "<<", ">>"),
    ("{ type = 'fixed_length', length = 7 }", "", ""),
    ("{ type = 'length_field', width = 3, byte_order = 'little' }", "\x07\0\0", ""),
    ("'varint'", "\x07", ""),
    ("'json'", "", "\n"),
    ("'syslog'", "7 ", ""),
    ("'mllp'", "\x0b", "\x1c\r"),
];

/// A listener that forwards to an upstream of the same name, which has `framer` if that is not empty.
fn bridge(name: &str, handlers: &str, per: &str, server: &str, framer: &str) -> String {
    let pipeline = if framer.is_empty() { String::new() } else { format!("pipeline = [{framer}]") };
    format!(
        "[listener.{name}]
        bind = '127.0.0.1:0'
        pipeline = [{handlers}, {{ type = 'forward', to = '{name}', per = '{per}' }}]
        [upstream.{name}]
        servers = '{server}'
        {pipeline}
        "
    )
}

#[test]
fn every_framer_converts_to_every_other_both_ways() {
    let server = Server::tcp();
    let mut config = String::new();
    let mut cases = Vec::new();
    for (from, to) in FRAMERS.into_iter().flat_map(|from| FRAMERS.map(|to| (from, to))) {
        for per in ["connection", "frame"] {
            let name = format!("l{}", cases.len());
            config += &bridge(&name, from.0, per, server.address(), to.0);
            cases.push((name, from, to, per));
        }
    }
    let daemon = Daemon::start(&config);
    let listeners = daemon.status().listeners;
    let frames = |(_, before, after): (&str, &str, &str), key: char| {
        [1, 2, 3].map(|n| format!("{before}{{\"{key}\":{n}}}{after}")).concat()
    };
    // Keep these open, since the daemon would reconnect a persistent connection that closed.
    let mut connections = Vec::new();
    for (name, from, to, per) in cases {
        let listener = listeners.iter().find(|listener| listener.name == name).unwrap();
        let client = connect(&listener.addresses[0]);
        client.put(frames(from, 'q'));
        let upstream = server.accept();
        upstream.expect(frames(to, 'q'));
        if per == "connection" {
            upstream.put(frames(to, 'r'));
            upstream.finish();
            assert_eq!(client.rest(), frames(from, 'r').as_bytes(), "{} from {}", from.0, to.0);
        }
        connections.push(upstream);
    }
}

/// Input that each framer accepts, but would encode differently.
const UNUSUAL: [(&str, &[u8]); 7] = [
    ("'line'", b"crlf\r\nlf\n\r\n\xff\0\r\r\n"),
    ("{ type = 'delimiter', delimiters = ['||', ';;;'] }", b"a;;;b|c||;;;"),
    ("'varint'", b"\x82\x80\x00ab\x00\x81\x00\n"),
    ("'syslog'", b"<1>line\r\n7 <2>a\nbc<3>line\n"),
    ("'mllp'", b"\x0bMSH\x1c|\r\x1c\r\x0b\x1c\r"),
    ("'length_field'", b"\0\0\0\x02ab\0\0\0\0"),
    (
        "{ type = 'length_field', offset = 1, adjustment = -4, strip = 5 }",
        b"Q\0\0\0\x06abX\0\0\0\x04",
    ),
];

/// Sends a byte at a time, each only once the daemon has read the one before.
fn trickle(daemon: &Daemon, client: &Stream, bytes: &[u8]) {
    let before = daemon.listener("in").bytes_in;
    for (sent, byte) in (1..).zip(bytes) {
        client.put([*byte]);
        wait_until("a byte to be read", || daemon.listener("in").bytes_in == before + sent);
    }
}

#[test]
fn an_inherited_framer_passes_frames_byte_for_byte_however_they_are_split() {
    for (framer, bytes) in UNUSUAL {
        for per in ["connection", "frame"] {
            let server = Server::tcp();
            let daemon = Daemon::start(&bridge("in", framer, per, server.address(), ""));
            let client = daemon.connect("in");
            client.put(bytes);
            let upstream = server.accept();
            upstream.expect(bytes);
            trickle(&daemon, &client, bytes);
            upstream.expect(bytes);
            if per == "connection" {
                upstream.put(bytes);
                client.expect(bytes);
            }
        }
    }
}

#[test]
fn a_split_prefix_or_terminator_converts_to_the_same_frames() {
    for (framer, before, after) in FRAMERS {
        let collector = Collector::start();
        let daemon = Daemon::start(&bridge("in", framer, "frame", collector.address(), "'varint'"));
        let frame = format!("{before}{{\"a\":1}}{after}");
        trickle(&daemon, &daemon.connect("in"), frame.repeat(2).as_bytes());
        collector.expect("\x07{\"a\":1}".repeat(2));
    }
}

#[test]
fn an_explicit_framer_always_encodes_again() {
    let (daemon, [collector]) = start_with_collectors("pipeline = 'line'");
    daemon.connect("in").put("crlf\r\nlf\n");
    collector.expect("crlf\nlf\n");
}

#[test]
fn an_unencodable_payload_is_dropped_and_per_frame_the_others_go_on() {
    let collector = Collector::start();
    let daemon = Daemon::start(&bridge("in", "'varint'", "frame", collector.address(), "'line'"));
    let client = daemon.connect("in");
    client.put("\x02ok\x03a\nb\x05after");
    collector.expect("ok\nafter\n");
    assert_eq!(count(&wait_until_drained(&daemon, "in", 3).frames_dropped, "unencodable"), 1);
    daemon.wait_for_log(&["frame dropped", "length=3"]);
    client.put("\x05later");
    collector.expect("ok\nafter\nlater\n");
}

#[test]
fn an_unencodable_payload_in_either_direction_closes_a_connection_after_the_frames_before_it() {
    const UNENCODABLE: &str = "\x02ok\x03a\nb\x05after";
    for (near, far) in [("'varint'", "'line'"), ("'line'", "'varint'")] {
        let server = Server::tcp();
        let daemon = Daemon::start(&bridge("in", near, "connection", server.address(), far));
        let (client, upstream) = (daemon.connect("in"), server.accept());
        let (sender, receiver) =
            if near == "'varint'" { (client, upstream) } else { (upstream, client) };
        sender.put(UNENCODABLE);
        assert_eq!(receiver.rest(), b"ok\n");
        assert_eq!(sender.rest(), b"");
        daemon.wait_for_closed("in", "unencodable", 1);
        assert_eq!(count(&daemon.listener("in").frames_dropped, "unencodable"), 1);
        daemon.wait_for_log(&["cannot be encoded", "length=3"]);
    }
}

#[test]
fn filter_and_insert_change_only_what_they_are_asked_to() {
    let handlers = "'line', { type = 'filter', drop = '^debug' }, { type = 'filter', keep = 'a' },
        { type = 'insert', at = 'start', text = '{listener} ' },
        { type = 'insert', text = ' from {client_ip}:{client_port}' }";
    for per in ["connection", "frame"] {
        let collector = Collector::start();
        let daemon = Daemon::start(&bridge("in", handlers, per, collector.address(), ""));
        let client = daemon.connect("in");
        let from = client.local_addr().unwrap().as_socket().unwrap();
        client.put(b"debug a\nalpha\r\nnone\n\xffa\n");
        let suffix = format!(" from {from}\n").into_bytes();
        collector.expect([b"in alpha", &suffix[..], b"in \xffa", &suffix[..]].concat());
        assert_eq!(count(&daemon.listener("in").frames_dropped, "filtered"), 2);
    }
}

#[test]
fn frames_that_pass_a_filter_keep_their_framing() {
    for per in ["connection", "frame"] {
        let collector = Collector::start();
        let handlers = "'line', { type = 'filter', drop = 'x' }";
        let daemon = Daemon::start(&bridge("in", handlers, per, collector.address(), ""));
        daemon.connect("in").put("a\r\nx\nb\nx\r\nc\r\n");
        collector.expect("a\r\nb\nc\r\n");
    }
}

#[test]
fn the_last_line_of_a_datagram_is_not_joined_to_the_next() {
    let collector = Collector::start();
    let config =
        per_frame_config(&list([&collector]), "").replace("\"127.0.0.1:0\"", "'udp://127.0.0.1:0'");
    let daemon = Daemon::start(&config);
    let client = udp_socket();
    for datagram in ["a\r\nb", "c", "d\n"] {
        client.send_to(datagram.as_bytes(), daemon.socket_address("in")).unwrap();
    }
    collector.expect("a\r\nb\nc\nd\n");
}

#[test]
fn toward_udp_a_frame_is_a_datagram_unless_lines_are_packed() {
    let too_long = "x".repeat(70_000);
    for (settings, datagrams) in [
        ("", &["one", "two", "", "0123456789", "three"][..]),
        ("max_datagram = 10", &["one\ntwo\n\n", "0123456789", "three\n"]),
    ] {
        let server = udp_socket();
        let address = format!("'udp://{}'", server.local_addr().unwrap());
        let daemon = Daemon::start(&per_frame_config(&address, settings));
        daemon.connect("in").put(format!("one\ntwo\n\n0123456789\n{too_long}\nthree\n"));
        for expected in datagrams {
            assert_eq!(next_datagram(&server), expected.as_bytes());
        }
        assert_eq!(count(&wait_until_drained(&daemon, "out", 6).frames_dropped, "unencodable"), 1);
    }
}
