//! Reading PROXY headers, and sending them.

use std::io::Write;

use super::helpers::{
    at_every_split, connect_from, expect_closed_without_data, expect_spliced_echo, forward,
    listener, listener_on, own_address, pool, proxy_v1, proxy_v2, wait_for_refused,
};
use crate::support::{Daemon, Server, echo};

pub const TRUSTING: &str = "{ type = 'proxy_protocol', trusted = '127.0.0.1', timeout = '1m' }";
const CLIENT: &str = "192.0.2.7:4000";
const SERVICE: &str = "198.51.100.1:443";

/// Reads a header, and passes the addresses on to a server that echoes them.
fn relay(version: &str) -> (Daemon, Server) {
    let server = Server::start(echo);
    let upstream =
        format!("[upstream.pool]\nservers = '{}'\nsend_proxy = '{version}'", server.address());
    (Daemon::start(&listener(&format!("{TRUSTING}, {}", forward("pool")), &upstream)), server)
}

#[test]
fn send_proxy_names_the_client_before_anyone_has_spoken() {
    for version in ["v1", "v2"] {
        let server = Server::tcp();
        let keys = format!("servers = '{}'\nsend_proxy = '{version}'", server.address());
        let daemon = Daemon::start(&pool(&keys));
        let address = daemon.address("in");
        let client = connect_from("127.0.0.2", &address);
        let (stream, own) = (server.accept(), own_address(&client).to_string());
        stream.expect(match version {
            "v1" => proxy_v1(&own, &address),
            _ => proxy_v2(&own, &address, 0),
        });
        client.put("payload");
        client.finish();
        assert_eq!(stream.rest(), b"payload");
    }
}

#[test]
fn either_version_converts_to_the_other_in_either_family() {
    let ((to_v1, _first), (to_v2, _second)) = (relay("v1"), relay("v2"));
    for (client, service) in [(CLIENT, SERVICE), ("[2001:db8::7]:65535", "[2001:db8::1]:1")] {
        let (v1, v2) = (proxy_v1(client, service), proxy_v2(client, service, 0));
        for (daemon, sent, expected) in [(&to_v1, &v2, &v1), (&to_v2, &v1, &v2)] {
            let stream = daemon.connect("in");
            stream.put([sent, &b"payload"[..]].concat());
            stream.finish();
            assert_eq!(stream.rest(), [expected, &b"payload"[..]].concat());
        }
    }
}

#[test]
fn a_header_means_the_same_at_every_split() {
    let (daemon, _server) = relay("v1");
    let expected = [&proxy_v1(CLIENT, SERVICE)[..], b"payload"].concat();
    for header in [proxy_v1(CLIENT, SERVICE), proxy_v2(CLIENT, SERVICE, 2048)] {
        let opening = [&header[..], b"payload"].concat();
        at_every_split(&daemon, &opening, header.len() + 1, |client| client.expect(&expected));
    }
}

#[test]
fn local_and_unknown_keep_the_sockets_addresses() {
    let (daemon, _server) = relay("v1");
    let mut local = proxy_v2(CLIENT, SERVICE, 10);
    local[12] = 0x20;
    let unspecified = b"\r\n\r\n\0\r\nQUIT\n\x21\0\0\0";
    for header in [&local[..], unspecified, b"PROXY UNKNOWN\r\n", b"PROXY UNKNOWN a b c d\r\n"] {
        let client = daemon.connect("in");
        client.put([header, b"payload"].concat());
        client.expect(proxy_v1(&own_address(&client).to_string(), &daemon.address("in")));
        client.expect("payload");
    }
}

#[test]
fn a_second_header_is_only_payload() {
    let (daemon, _server) = relay("v1");
    let both = [proxy_v1(CLIENT, SERVICE), proxy_v1("10.0.0.1:1", SERVICE)].concat();
    daemon.connect("in").round_trip(both);
}

#[test]
fn an_untrusted_peer_is_closed_before_it_says_anything() {
    let (daemon, server) = relay("v1");
    let address = daemon.address("in");
    expect_closed_without_data(&connect_from("127.0.0.2", &address));
    let claiming = connect_from("127.0.0.2", &address);
    let _ = claiming.send(&proxy_v1("127.0.0.1:1", SERVICE));
    expect_closed_without_data(&claiming);
    wait_for_refused(&daemon, "untrusted_proxy", 2);
    assert_eq!(server.accepted(), 0);
}

#[test]
fn unix_peers_are_trusted_only_by_name() {
    let start = |trusted: &str| {
        let pipeline = format!("{{ type = 'proxy_protocol', trusted = '{trusted}' }}, 'echo'");
        Daemon::start(&listener_on("unix:${DIR}/in", &pipeline, ""))
    };
    let daemon = start("0.0.0.0/0");
    expect_closed_without_data(&daemon.connect("in"));
    let daemon = start("unix");
    let client = daemon.connect("in");
    client.put(proxy_v1(CLIENT, SERVICE));
    client.round_trip("payload");
    assert_eq!(daemon.connections()[0].peer, CLIENT);
}

#[test]
fn a_malformed_or_endless_header_is_refused_at_once() {
    let (daemon, server) = relay("v1");
    let changed = |offset: usize, byte: u8| {
        let mut header = proxy_v2(CLIENT, SERVICE, 0);
        header[offset] = byte;
        header
    };
    let openings = [
        b"GET / HTTP/1.1\r\n".to_vec(),
        b"X".into(),
        b"PROXY TCP4 192.0.2.7 198.51.100.1 4000\r\n".into(),
        b"PROXY TCP4 192.0.2.7 198.51.100.1 4000 65536\r\n".into(),
        b"PROXY TCP4 ::1 ::1 1 1\r\n".into(),
        b"PROXY TCP4 \xff\xfe 198.51.100.1 1 1\r\n".into(),
        b"PROXY TCP4 192.0.2.7 198.51.100.1 1 1\rx".into(),
        [&b"PROXY UNKNOWN "[..], &[b'x'; 100_000]].concat(),
        changed(12, 0x31),
        changed(12, 0x22),
        changed(13, 0x41),
        changed(15, 4),
    ];
    for (index, opening) in openings.iter().enumerate() {
        let client = daemon.connect("in");
        let _ = (&client).write_all(opening);
        expect_closed_without_data(&client);
        wait_for_refused(&daemon, "bad_header", index as u64 + 1);
    }
    assert_eq!(server.accepted(), 0);
}

#[test]
fn a_stalled_header_times_out_and_an_unfinished_one_goes_nowhere() {
    let server = Server::start(echo);
    let reader = TRUSTING.replace("1m", "100ms");
    let daemon = Daemon::start(&listener(&format!("{reader}, {}", forward(server.address())), ""));
    for opening in [&b""[..], b"PROXY TCP4 192.", &proxy_v2(CLIENT, SERVICE, 60_000)[..100]] {
        let client = daemon.connect("in");
        client.put(opening);
        expect_closed_without_data(&client);
    }
    wait_for_refused(&daemon, "header_timeout", 3);
    let client = daemon.connect("in");
    client.put("PROXY TCP4 192.");
    client.finish();
    expect_closed_without_data(&client);
    assert_eq!(server.accepted(), 0);
}

#[test]
fn bulk_is_spliced_once_the_header_is_read() {
    let (daemon, _server) = relay("v2");
    let client = daemon.connect("in");
    client.round_trip(proxy_v2(CLIENT, SERVICE, 0));
    expect_spliced_echo(&daemon, &client);
}

#[test]
fn version_2_says_that_a_client_came_over_udp() {
    let server = Server::tcp();
    let upstream = format!("[upstream.pool]\nservers = '{}'\nsend_proxy = 'v2'", server.address());
    let (daemon, client) = super::udp::start(&format!("'line', {}", forward("pool")), &upstream);
    client.put("payload");
    let (from, to) = (client.local_addr().unwrap(), daemon.socket_address("in"));
    let mut header = proxy_v2(&from.to_string(), &to.to_string(), 0);
    header[13] = 0x12;
    server.accept().expect([&header[..], b"payload\n"].concat());
}
