//! Messages as real senders send them, on every path to a reader of lines.

use super::collector::Collector;
use crate::proxying::helpers::{Udp, listener_on};
use crate::support::{Daemon, MIB, count, wait_until};

const TCP: &str = "127.0.0.1:0";
const UDP: &str = "udp://127.0.0.1:0";
const SYSLOG_LINES: &str = "{ type = 'syslog', output = 'line' }";

/// Sends `input` to a listener with `framer`, which forwards and mirrors it, per connection and
/// per frame. `writer` is the upstreams' framer; without one they inherit.
#[track_caller]
fn assert_arrives(bind: &str, framer: &str, writer: Option<&str>, input: &[&[u8]], output: &str) {
    for per in ["connection", "frame"] {
        let [main, copy] = Collector::several();
        let pipeline = format!(
            "{framer}, {{ type = 'mirror', to = 'copy', per = '{per}' }}, \
             {{ type = 'forward', to = 'main', per = '{per}' }}"
        );
        let own = writer.map_or(String::new(), |writer| format!("pipeline = [{writer}]\n"));
        let upstreams = [("main", &main), ("copy", &copy)]
            .map(|(name, to)| format!("[upstream.{name}]\nservers = '{}'\n{own}", to.address()));
        let daemon = Daemon::start(&listener_on(bind, &pipeline, &upstreams.concat()));
        if bind == UDP {
            let client = Udp::client_of(daemon.socket_address("in"));
            input.iter().for_each(|datagram| client.put(datagram));
        } else {
            let (client, mut sent) = (daemon.connect("in"), 0);
            for part in input {
                client.put(part);
                sent += part.len() as u64;
                wait_until("the part to be read", || daemon.listener("in").bytes_in == sent);
            }
            client.finish();
            client.drain();
        }
        main.expect(output);
        copy.expect(output);
    }
}

#[test]
fn the_final_newline_of_a_syslog_datagram_is_its_line_ending() {
    let (input, output) = ([&b"<13>hi\n"[..], b"<13>a\r\n", b"<13>b"], "<13>hi\n<13>a\n<13>b\n");
    assert_arrives(UDP, "'syslog'", Some(SYSLOG_LINES), &input, output);
    assert_arrives(UDP, SYSLOG_LINES, None, &input, output);
}

#[test]
fn flush_partial_delivers_the_last_syslog_message() {
    let framer = "{ type = 'syslog', flush_partial = true }";
    assert_arrives(TCP, framer, Some(SYSLOG_LINES), &[b"<14>do", b"ne"], "<14>done\n");
}

#[test]
fn nul_ends_a_syslog_message_if_it_is_a_delimiter() {
    let framer = r#"{ type = 'syslog', delimiters = ["\n", "\u0000"] }"#;
    let (input, lines) = ([&b"<11>one\0"[..], b"<11>two\0"], "<11>one\n<11>two\n");
    assert_arrives(TCP, framer, Some(SYSLOG_LINES), &input, lines);
    assert_arrives(UDP, framer, Some(SYSLOG_LINES), &input, lines);
    assert_arrives(TCP, framer, None, &input, "7 <11>one7 <11>two");
}

#[test]
fn a_stack_trace_reaches_a_line_collector() {
    let escaping = "{ type = 'syslog', output = 'line', on_newline = 'escape' }";
    assert_arrives(TCP, escaping, None, &[b"10 <11>a\n", b"\tat\n\n"], "<11>a#012\tat\n");
    assert_arrives(UDP, "'syslog'", Some(escaping), &[b"<11>a\n\tat\n"], "<11>a#012\tat\n");
    let spacing = "{ type = 'line', on_newline = 'space' }";
    assert_arrives(TCP, "'varint'", Some(spacing), &[b"\x03a\nb"], "a b\n");
}

#[test]
fn decimal_lengths_are_read_and_written() {
    let ascii = "{ type = 'length_field', encoding = 'ascii' }";
    assert_arrives(TCP, ascii, Some("'line'"), &[b"00", b"05hello"], "hello\n");
    let bcd = "{ type = 'length_field', encoding = 'bcd', width = 2 }";
    assert_arrives(TCP, ascii, Some(bcd), &[b"0012hello, world"], "\0\x12hello, world");
}

#[test]
fn compact_json_is_one_line_whichever_side_asks_for_it() {
    let (compact, pretty) = ("{ type = 'json', compact = true }", &b"{\n  \"a\": 1\n}\n"[..]);
    for (framer, writer) in [(compact, None), (compact, Some("'line'")), ("'json'", Some(compact))]
    {
        assert_arrives(TCP, framer, writer, &[&pretty[..5], &pretty[5..]], "{\"a\":1}\n");
        assert_arrives(UDP, framer, writer, &[pretty], "{\"a\":1}\n");
    }
}

#[test]
fn skipped_bytes_are_counted_and_logged_and_not_passed_on() {
    let collector = Collector::start();
    let pipeline = format!(
        "{{ type = 'json', on_corrupt = 'skip' }}, {{ type = 'forward', to = '{}' }}",
        collector.address()
    );
    let daemon = Daemon::start(&listener_on(TCP, &pipeline, ""));
    let client = daemon.connect("in");
    client.put("[1]\nstr");
    daemon.wait_for_log(&["corrupt frame", "offset=4"]);
    client.put("ay\n[2]\n");
    collector.expect("[1]\n[2]\n");
    assert_eq!(count(&daemon.listener("in").frames_dropped, "corrupt"), 1);
}

#[test]
fn a_datagram_that_insert_multiplies_stays_within_buffer_limit() {
    const LINES: usize = 65_507;
    let collector = Collector::start();
    collector.freeze();
    let (stream, sink) = (collector.address(), Udp::loopback());
    for last in [
        format!("{{ type = 'forward', to = '{stream}' }}"),
        format!("{{ type = 'forward', to = '{stream}', per = 'frame' }}"),
        format!("{{ type = 'forward', to = '{}' }}", sink.address()),
        format!("{{ type = 'mirror', to = '{stream}' }}, 'discard'"),
        "'echo'".into(),
    ] {
        let pipeline =
            format!("'line', {{ type = 'insert', text = '{}' }}, {last}", "x".repeat(1000));
        let config = listener_on(UDP, &pipeline, "");
        let daemon = Daemon::start(&super::with_runtime(&config, "buffer_limit = '16MiB'"));
        let (client, baseline) = (Udp::client_of(daemon.socket_address("in")), daemon.rss());
        // The first comes before the server has connected, and the second after.
        for sent in 1..=2 {
            client.put([b'\n'; LINES]);
            wait_until("the datagram", || daemon.listener("in").bytes_in == (sent * LINES) as u64);
            // The worker answers only when it has finished with the datagram.
            daemon.connections();
        }
        let growth = daemon.peak_rss().saturating_sub(baseline);
        assert!(growth < 16 * MIB, "{last}: {growth} bytes more");
        daemon.wait_for_log(&["WARN"]);
    }
}
