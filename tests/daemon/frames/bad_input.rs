//! A corrupt, oversize or unfinished frame is reported, and affects only its own connection.

use super::collector::Collector;
use super::{list, per_frame_config};
use crate::support::{Daemon, MIB, Stream, connect, count, wait_until};

/// Starts a daemon that decodes with `framer`, and forwards each frame as a line.
fn start_with_framer(framer: &str) -> (Daemon, Collector) {
    let collector = Collector::start();
    let config =
        per_frame_config(&list([&collector]), "pipeline = 'line'").replace("\"line\"", framer);
    (Daemon::start(&config.replace("worker_threads = 2", "worker_threads = 1")), collector)
}

pub fn peer(client: &Stream) -> String {
    format!("peer={}", client.local_addr().unwrap().as_socket().unwrap())
}

#[test]
fn a_corrupt_frame_is_reported_with_peer_offset_and_reason() {
    let cases: [(&str, &[u8], &[u8]); 6] = [
        ("type = 'json'", b"[1]", b"stray"),
        ("type = 'mllp'", b"\x0b[1]\x1c\r", b"MSH|"),
        ("type = 'syslog'", b"3 [1]", b"012 <13>"),
        ("type = 'varint'", b"\x03[1]", b"\xff\xff\xff\xff\xff\xff"),
        ("type = 'length_field', width = 1, adjustment = -1", b"\x04[1]", b"\x00"),
        ("type = 'delimiter', start = '<', delimiters = '>'", b"<[1]>", b"stray>"),
    ];
    for (framer, good, bad) in cases {
        let (daemon, collector) =
            start_with_framer(&format!("{{ {framer}, on_oversize = 'skip' }}"));
        let (bystander, client) = (daemon.connect("in"), daemon.connect("in"));
        let (begun, rest) = good.split_at(2);
        bystander.put(begun);
        client.put([good, good, bad, good].concat());
        client.drain();
        let offset = format!("offset={} ", 2 * good.len());
        let line = daemon.wait_for_log(&["corrupt frame", &peer(&client), &offset]);
        assert!(line.split_once("reason=").unwrap().1.len() > 10, "{line}");
        daemon.wait_for_closed("in", "corrupt", 1);
        bystander.put(rest);
        collector.expect("[1]\n".repeat(3));
        assert_eq!(count(&daemon.listener("in").frames_dropped, "corrupt"), 1);
    }
}

/// The daemon's address space, which shows an allocation even if nothing touches it.
fn data_segment(daemon: &Daemon) -> usize {
    let status = std::fs::read_to_string(daemon.proc("status")).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmData:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn a_declared_length_allocates_nothing() {
    let cases: [(&str, &[u8]); 3] = [
        ("length_field", b"\x3f\xff\xff\xffbody"),
        ("varint", b"\xff\xff\xff\xff\x03body"),
        ("syslog", b"1073741823 body"),
    ];
    for (framer, header) in cases {
        let (daemon, _collector) =
            start_with_framer(&format!("{{ type = '{framer}', max_frame = '1GiB' }}"));
        let (address, baseline) = (daemon.address("in"), data_segment(&daemon));
        let clients = [(); 50].map(|()| connect(&address));
        clients.iter().for_each(|client| client.put(header));
        wait_until("the headers", || daemon.listener("in").bytes_in == 50 * header.len() as u64);
        assert_eq!(daemon.listener("in").connections_open, 50);
        assert!(data_segment(&daemon) < baseline + 64 * MIB);
        assert!(daemon.status().bytes_buffered < 50 * 1024);
    }
}

#[test]
fn a_length_past_the_limit_is_refused_before_its_body_comes() {
    let cases: [(&str, &[u8]); 4] = [
        ("'length_field'", b"\xff\xff\xff\xff"),
        ("{ type = 'length_field', width = 8 }", b"\x7f\xff\xff\xff\xff\xff\xff\xff"),
        ("'varint'", b"\xff\xff\xff\xff\x07"),
        ("'syslog'", b"9999999999999999999 "),
    ];
    for (framer, header) in cases {
        let (daemon, _collector) = start_with_framer(framer);
        let client = daemon.connect("in");
        client.put(header);
        assert_eq!(client.rest(), b"");
        daemon.wait_for_log(&["oversize frame", &peer(&client), "offset=0"]);
    }
}

#[test]
fn skipping_resumes_exactly_after_the_frame_and_does_not_hold_it() {
    let (daemon, collector) =
        start_with_framer("{ type = 'length_field', max_frame = 4, on_oversize = 'skip' }");
    let (client, baseline) = (daemon.connect("in"), daemon.rss());
    client.put(b"\0\0\0\x04full\x02\0\0\0");
    client.put(b"\0\0\0\x04fake".repeat(4 * MIB));
    client.put(b"\0\0\0\x04next");
    collector.expect("full\nnext\n");
    assert_eq!(count(&daemon.listener("in").frames_dropped, "oversize"), 1);
    assert!(daemon.peak_rss() < baseline + 8 * MIB);
}

#[test]
fn an_unfinished_frame_is_never_passed_on_however_its_connection_ends() {
    let (daemon, collector) = start_with_framer("{ type = 'line', frame_timeout = '500ms' }");
    let endings: [fn(Stream); 3] = [drop, Stream::reset, |client| drop(client.drain())];
    for (done, end) in (1..).zip(endings) {
        let client = daemon.connect("in");
        client.put("whole\nhalf");
        collector.expect("whole\n".repeat(done));
        let peer = peer(&client);
        end(client);
        daemon.wait_for_log(&["unfinished frame", &peer, "offset=6"]);
    }
    daemon.connect("in").put("last\n");
    collector.expect("whole\nwhole\nwhole\nlast\n");
    assert_eq!(count(&daemon.listener("in").frames_dropped, "unfinished"), 3);
}
