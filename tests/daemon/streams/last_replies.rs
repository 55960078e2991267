//! A client's bad frame does not cost it the replies to the frames before.

use crate::proxying::helpers::{Udp, forward, listener, proxy_v1};
use crate::support::*;

/// A framer's options, a good frame, a bad one, and the reason for the close.
const FAULTS: [(&str, &[u8], &[u8], &str); 8] = [
    ("'line', max_frame = 4", b"ok\n", b"too long\n", "oversize"),
    ("'line', frame_timeout = '50ms'", b"ok\n", b"half", "frame_timeout"),
    ("'delimiter', start = '<', delimiters = '>'", b"<ok>", b"?", "corrupt"),
    ("'length_field', encoding = 'ascii'", b"0002ok", b"00x", "corrupt"),
    ("'varint'", b"\x02ok", b"\xff\xff\xff\xff\xff", "corrupt"),
    ("'json'", b"[1]\n", b"stray", "corrupt"),
    ("'syslog'", b"2 ok", b"02 ", "corrupt"),
    ("'mllp'", b"\x0bok\x1c\r", b"MSH|", "corrupt"),
];

#[test]
fn replies_that_come_after_the_bad_frame_reach_the_client() {
    // Behind a PROXY header, the frames are read before the server has connected.
    let behind_proxy = "{ type = 'proxy_protocol', trusted = '127.0.0.1' }, ";
    let header = proxy_v1("192.0.2.1:1", "192.0.2.2:2");
    for (framer, good, bad, reason) in FAULTS {
        for (first, opening) in [("", &[][..]), (behind_proxy, &header)] {
            let server = Server::tcp();
            let pipeline = format!("{first}{{ type = {framer} }}, {}", forward(server.address()));
            let daemon = Daemon::start(&listener(&pipeline, ""));
            let client = daemon.connect("in");
            client.put([opening, good, good, bad].concat());
            let far = server.accept();
            assert_eq!(far.rest(), good.repeat(2), "{framer}");
            far.put(good.repeat(2));
            drop(far);
            assert_eq!(client.rest(), good.repeat(2), "{framer}");
            daemon.wait_for_closed("in", reason, 1);
        }
    }
}

#[test]
fn padding_between_mllp_blocks_costs_no_acknowledgement() {
    let server = Server::start(echo);
    let daemon = Daemon::start(&listener(&format!("'mllp', {}", forward(server.address())), ""));
    let client = daemon.connect("in");
    client.put(b"\x0bA\x1c\r\0\x0bB\x1c\r");
    client.expect(b"\x0bA\x1c\r\x0bB\x1c\r");
}

#[test]
fn a_frame_that_the_server_cannot_be_sent_keeps_the_earlier_replies() {
    let server = Server::tcp();
    let upstream = format!("[upstream.lines]\nservers = '{}'\npipeline = 'line'", server.address());
    let daemon = Daemon::start(&listener(&format!("'varint', {}", forward("lines")), &upstream));
    let client = daemon.connect("in");
    client.put(b"\x02ok\x03a\nb\x05never");
    let far = server.accept();
    assert_eq!(far.rest(), b"ok\n");
    far.put("ack\n");
    drop(far);
    assert_eq!(client.rest(), b"\x03ack");
    daemon.wait_for_closed("in", "unencodable", 1);
    let dropped = daemon.listener("in").frames_dropped;
    assert_eq!([count(&dropped, "unencodable"), count(&dropped, "closed")], [1, 1]);
}

#[test]
fn a_server_that_never_closes_is_not_waited_for_and_later_input_is_counted() {
    let server = Server::tcp();
    let daemon = Daemon::start(&listener(&format!("'json', {}", forward(server.address())), ""));
    let client = daemon.connect("in");
    client.put("[1]?");
    let far = server.accept();
    assert_eq!(far.rest(), b"[1]\n");
    client.put("[2]");
    far.put("[3]");
    assert_eq!(client.rest(), b"[3]\n");
    daemon.wait_for_closed("in", "corrupt", 1);
    daemon.wait_for_log(&["followed a bad frame", "lost_bytes=3"]);
}

#[test]
fn a_frame_too_large_for_a_udp_server_costs_no_earlier_reply() {
    let server = Udp::loopback();
    let daemon = Daemon::start(&listener(&format!("'line', {}", forward(&server.address())), ""));
    let client = daemon.connect("in");
    client.put(format!("question\n{}\nlate\n", "x".repeat(70_000)));
    let from = server.expect("question");
    daemon.wait_for_log(&["too large for a datagram"]);
    server.send_to(b"answer", from).unwrap();
    assert_eq!(client.rest(), b"answer\n");
    daemon.wait_for_closed("in", "unencodable", 1);
    assert_eq!(daemon.upstream(&server.address()).servers[0].bytes_sent, 8);
}

#[test]
fn a_udp_server_may_still_answer() {
    let server = Udp::loopback();
    let daemon = Daemon::start(&listener(&format!("'json', {}", forward(&server.address())), ""));
    let client = daemon.connect("in");
    client.put("[1]?");
    let from = server.expect("[1]");
    daemon.wait_for_log(&["corrupt frame"]);
    server.send_to(b"[2]", from).unwrap();
    assert_eq!(client.rest(), b"[2]\n");
    daemon.wait_for_closed("in", "corrupt", 1);
}
