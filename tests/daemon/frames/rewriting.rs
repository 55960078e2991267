//! Rewritten frames on their way to servers.

use std::net::UdpSocket;

use super::collector::Collector;
use crate::support::{Daemon, MIB, TIMEOUT, count, wait_until};

/// `in` runs `handlers`, and forwards to `out`, which has `settings`.
fn start(handlers: &str, per: &str, server: &str, settings: &str) -> Daemon {
    Daemon::start(&format!(
        "[listener.in]
        bind = '127.0.0.1:0'
        pipeline = [{handlers}, {{ type = 'forward', to = 'out', per = '{per}' }}]
        [upstream.out]
        servers = '{server}'
        {settings}"
    ))
}

fn wait_for_drop(daemon: &Daemon, reason: &str) {
    wait_until("the drop to be counted", || {
        let (listener, upstream) = (daemon.listener("in"), daemon.upstream("out"));
        count(&listener.frames_dropped, reason) + count(&upstream.frames_dropped, reason) == 1
    });
    assert_eq!(daemon.listener("in").connections_open, 1);
}

#[test]
fn a_result_that_the_upstreams_framer_refuses_is_dropped_alone() {
    for per in ["connection", "frame"] {
        let collector = Collector::start();
        let handlers = "'line', { type = 'replace', regex = 'a', with = 'x;y' }";
        let framer = "pipeline = [{ type = 'delimiter', delimiters = ';' }]";
        let daemon = start(handlers, per, collector.address(), framer);
        let client = daemon.connect("in");
        client.put("1\n2\na\n3\n");
        collector.expect("1;2;3;");
        wait_for_drop(&daemon, "unencodable");
    }
}

#[test]
fn a_udp_server_gets_no_split_or_oversize_result() {
    let long = "x".repeat(65_508);
    for (with, per, reason) in [
        (r"x\ny", "connection", "unencodable"),
        (r"x\ny", "frame", "unencodable"),
        (&long, "connection", "oversize"),
        (&long, "frame", "unencodable"),
    ] {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        let handlers = format!("'line', {{ type = 'replace', regex = 'a', with = \"{with}\" }}");
        let daemon = start(&handlers, per, &format!("udp://{}", server.local_addr().unwrap()), "");
        let client = daemon.connect("in");
        client.put("a\nnext\n");
        let mut datagram = [0; 16];
        let length = server.recv(&mut datagram).unwrap();
        assert_eq!(&datagram[..length], b"next");
        wait_for_drop(&daemon, reason);
    }
}

#[test]
fn a_result_larger_than_the_buffer_limit_is_dropped_alone() {
    let collector = Collector::start();
    let handlers = format!(
        "{{ type = 'line', max_frame = '64MiB' }},
         {{ type = 'replace', regex = 'a', with = '{}', all = true }}",
        "x".repeat(5000)
    );
    let limit = "[runtime]\nbuffer_limit = '16MiB'";
    let daemon = start(&handlers, "connection", collector.address(), limit);
    let client = daemon.connect("in");
    client.put("a".repeat(5000) + "\nnext\n");
    collector.expect("next\n");
    wait_for_drop(&daemon, "queue_full");
}

#[test]
fn the_syslog_host_is_the_client_that_a_proxy_header_names() {
    let collector = Collector::start();
    let handlers = "{ type = 'proxy_protocol', trusted = '127.0.0.1' },
        { type = 'syslog', output = 'line' }, 'syslog_host'";
    let daemon = start(handlers, "frame", collector.address(), "");
    daemon
        .connect("in")
        .put("PROXY TCP4 192.0.2.7 192.0.2.1 1 2\r\n<14>1 - - a - - - x\n21 <14>1 - web a - - - x");
    collector.expect("<14>1 - 192.0.2.7 a - - - x\n21 <14>1 - web a - - - x");
}

#[test]
fn rules_that_multiply_each_other_cannot_outgrow_the_buffer_limit() {
    let rule = format!("{{ type = 'replace', regex = '.+', with = '{}' }}", "$0".repeat(30));
    let daemon = Daemon::start(&format!(
        "[runtime]
        buffer_limit = '16MiB'
        [listener.in]
        bind = '127.0.0.1:0'
        pipeline = ['line', {}, 'echo']",
        [&*rule; 4].join(", ")
    ));
    // Each line grows to 810,000 bytes, and the client reads none of them.
    let (baseline, client) = (daemon.rss(), daemon.connect("in"));
    client.put("a\n".repeat(500));
    wait_until("the drops", || count(&daemon.listener("in").frames_dropped, "queue_full") > 400);
    assert!(daemon.peak_rss() < baseline + 64 * MIB);
}
