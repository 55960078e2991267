//! The `route` handler.

use super::helpers::{
    at_every_split, client_hello, connect_from, expect_closed_without_data, expect_spliced_echo,
    listener, named_server, server_name, wait_for_refused,
};
use crate::support::{Daemon, KIB, MIB, Server, Stream, connect, wait_until};

/// Routes in order to servers named from `a`, one for each set of matchers.
fn start(timeout: &str, matchers: &[&str]) -> (Daemon, Vec<Server>) {
    let servers: Vec<_> = ('a'..).take(matchers.len()).map(named_server).collect();
    let route = |(matchers, server): (&&str, &Server)| {
        let comma = if matchers.is_empty() { "" } else { "," };
        format!("{{ {matchers}{comma} to = '{}' }}", server.address())
    };
    let routes = matchers.iter().zip(&servers).map(route).collect::<Vec<_>>().join(", ");
    let pipeline = format!("{{ type = 'route', timeout = '{timeout}', routes = [{routes}] }}");
    (Daemon::start(&listener(&pipeline, "")), servers)
}

/// Also checks that the server got every byte.
#[track_caller]
fn route_of(client: &Stream, opening: &[u8]) -> char {
    client.put(opening);
    let server = server_name(client).expect("no route");
    client.expect(opening);
    server
}

fn hello(name: &str, protocols: &[&str]) -> Vec<u8> {
    client_hello(name, protocols, 0, 16 * KIB)
}

#[test]
fn the_first_route_whose_matchers_all_hold_wins() {
    let matchers = [
        "sni = 'example.com', alpn = 'h2'",
        "sni = ['example.com', '*.example.com']",
        "alpn = ['acme-tls/1', 'imap']",
        "prefix = 'SSH-', client = '127.0.0.2'",
        "prefix = ['SSH-', { hex = '00 ff' }]",
        "",
    ];
    let (daemon, _servers) = start("1m", &matchers);
    let address = daemon.address("in");
    for (opening, server) in [
        (hello("example.com", &["http/1.1", "h2"]), 'a'),
        (hello("EXAMPLE.com", &["h2c"]), 'b'),
        (hello("www.example.com", &["h2"]), 'b'),
        (hello("a.b.example.com", &[]), 'f'),
        (hello("notexample.com", &[]), 'f'),
        (hello("", &["imap"]), 'c'),
        (hello("", &[]), 'f'),
        (b"SSH-2.0-client\r\n".into(), 'e'),
        (b"\0\xff".into(), 'e'),
        (b"GET / HTTP/1.1\r\n".into(), 'f'),
    ] {
        assert_eq!(route_of(&connect(&address), &opening), server, "{}", opening.escape_ascii());
    }
    assert_eq!(route_of(&connect_from("127.0.0.2", &address), b"SSH-"), 'd');
}

#[test]
fn a_large_hello_in_several_records_routes_the_same_at_every_split() {
    let (daemon, _servers) = start("1m", &["sni = 'example.com', alpn = 'h2'", ""]);
    let hello = client_hello("example.com", &["h2"], 1800, 700);
    let opening = [&hello[..], b"and more"].concat();
    at_every_split(&daemon, &opening, hello.len() - 1, |client| {
        client.expect([b"a", &opening[..]].concat());
    });
}

#[test]
fn hellos_of_extreme_shapes_are_read() {
    let (daemon, _servers) = start("1m", &["sni = 'example.com'", ""]);
    for (padding, record) in [(60_000, 16 * KIB), (100, 1), (100, 3)] {
        let hello = client_hello("example.com", &[], padding, record);
        assert_eq!(route_of(&daemon.connect("in"), &hello), 'a', "records of {record}");
    }
}

#[test]
fn an_undecided_earlier_route_is_waited_for() {
    let (daemon, _servers) = start("1m", &["prefix = 'GET /admin'", "prefix = 'GET'"]);
    at_every_split(&daemon, b"GET /admin", 9, |client| client.expect("aGET /admin"));
    at_every_split(&daemon, b"GET /about", 6, |client| client.expect("bGET /about"));
}

#[test]
fn a_route_by_client_needs_no_bytes() {
    let (daemon, _servers) = start("off", &["client = '127.0.0.2/31'", ""]);
    let address = daemon.address("in");
    assert_eq!(server_name(&connect_from("127.0.0.3", &address)), Some('a'));
    assert_eq!(server_name(&connect_from("127.0.0.4", &address)), Some('b'));
}

#[test]
fn a_silent_or_stalled_client_gets_the_default_at_the_timeout() {
    let (daemon, _servers) = start("100ms", &["sni = 'example.com'", ""]);
    assert_eq!(route_of(&daemon.connect("in"), b""), 'b');
    assert_eq!(route_of(&daemon.connect("in"), &hello("example.com", &[])[..20]), 'b');
}

#[test]
fn a_client_that_ends_undecided_gets_the_default_with_its_bytes_and_its_end() {
    let (daemon, _servers) = start("off", &["prefix = 'SSH-'", ""]);
    let client = daemon.connect("in");
    client.put("SS");
    client.finish();
    assert_eq!(client.rest(), b"bSS");
}

#[test]
fn no_match_closes_and_is_counted() {
    let (daemon, servers) = start("1m", &["sni = 'example.com'"]);
    let mut corrupt = hello("example.com", &[]);
    corrupt[43] = 0xff;
    for opening in [hello("example.org", &[]), b"plain text".into(), corrupt] {
        let client = daemon.connect("in");
        client.put(opening);
        expect_closed_without_data(&client);
    }
    wait_for_refused(&daemon, "no_route", 3);
    assert_eq!(servers[0].accepted(), 0);
}

#[test]
fn a_silent_client_with_no_default_is_closed() {
    let (daemon, _servers) = start("50ms", &["sni = 'example.com'"]);
    expect_closed_without_data(&daemon.connect("in"));
    daemon.wait_for_closed("in", "refused", 1);
}

#[test]
fn an_endless_hello_is_refused_in_bounded_memory() {
    use std::io::Write;
    let (daemon, servers) = start("off", &["sni = 'example.com'"]);
    let memory = daemon.peak_rss();
    let full_record = [&[22, 3, 1, 0x40, 0][..], &[0; 16 * KIB]].concat();
    let empty_records = [22, 3, 1, 0, 0].repeat(3000);
    for filler in [full_record, empty_records] {
        let client = daemon.connect("in");
        client.put([22, 3, 1, 0, 4, 1, 0xff, 0xff, 0xff]);
        let _ = (0..1000).try_for_each(|_| (&client).write_all(&filler));
        expect_closed_without_data(&client);
    }
    daemon.wait_for_closed("in", "refused", 2);
    assert!(daemon.peak_rss() < memory + 8 * MIB);
    assert_eq!(route_of(&daemon.connect("in"), &hello("example.com", &[])), 'a');
    assert_eq!(servers[0].accepted(), 1);
}

#[test]
fn a_route_can_have_a_pipeline_with_a_framer_and_a_filter() {
    let routes = "[{ prefix = 'keep', pipeline = ['line', { type = 'filter', keep = '^keep' }, 'echo'] }, \
                  { pipeline = [{ type = 'ip_filter', deny = '127.0.0.0/8' }, 'echo'] }]";
    let daemon = Daemon::start(&listener(&format!("{{ type = 'route', routes = {routes} }}"), ""));
    let client = daemon.connect("in");
    client.put("keep 1\ndrop 2\nkeep 3\n");
    client.finish();
    assert_eq!(client.rest(), b"keep 1\nkeep 3\n");
    let denied = daemon.connect("in");
    denied.put("other\n");
    expect_closed_without_data(&denied);
}

#[test]
fn bulk_is_spliced_once_the_route_is_chosen() {
    let (daemon, _servers) = start("1m", &["sni = 'example.com'"]);
    let client = daemon.connect("in");
    route_of(&client, &hello("example.com", &[]));
    expect_spliced_echo(&daemon, &client);
}

#[test]
fn a_load_balancers_check_is_no_refusal_and_no_warning() {
    const LOCAL: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";
    for matcher in ["sni = 'example.com'", "client = '192.0.2.0/24'"] {
        let pipeline = format!(
            "{{ type = 'proxy_protocol', trusted = '127.0.0.1' }}, \
             {{ type = 'route', timeout = '1m', routes = {{ {matcher}, pipeline = 'echo' }} }}"
        );
        let mut daemon = Daemon::start(&listener(&pipeline, ""));
        let (closing, resetting) = (daemon.connect("in"), daemon.connect("in"));
        [&closing, &resetting].iter().for_each(|check| check.put(LOCAL));
        wait_until("the headers", || daemon.listener("in").bytes_in == 2 * LOCAL.len() as u64);
        drop(closing);
        resetting.reset();
        daemon.wait_for_closed("in", "client_closed", 1);
        daemon.wait_for_closed("in", "client_reset", 1);
        wait_for_refused(&daemon, "no_route", 0);
        daemon.stop();
        assert_eq!(daemon.log_lines(&["WARN"]), [""; 0]);
    }
}
