//! Tunnelling through an HTTP CONNECT proxy, which the test plays.

use std::io::ErrorKind::ConnectionReset;

use super::helpers::{
    expect_closed_without_data, expect_spliced_echo, own_address, pool, proxy_v1, server_status,
};
use crate::support::{Daemon, Server, Stream, echo, wait_until};

const OK: &str = "HTTP/1.1 200 Connection established\r\nVia: test\r\n\r\n";

fn start(keys: &str) -> (Daemon, Server) {
    let proxy = Server::tcp();
    (Daemon::start(&pool(&format!("via = 'http://{}'\n{keys}", proxy.address()))), proxy)
}

#[track_caller]
fn request_for(proxy: &Server, target: &str) -> Stream {
    let tunnel = proxy.accept();
    tunnel.expect(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n"));
    tunnel
}

#[test]
fn the_proxy_gets_the_target_as_written_and_bulk_is_spliced() {
    for target in ["db.invalid:5432", "[::1]:5432"] {
        let (daemon, proxy) = start(&format!("servers = '{target}'"));
        let client = daemon.connect("in");
        let tunnel = request_for(&proxy, target);
        tunnel.put(OK);
        std::thread::spawn(move || echo(&tunnel));
        expect_spliced_echo(&daemon, &client);
    }
}

#[test]
fn the_servers_first_bytes_survive_any_split_of_the_response() {
    let (daemon, proxy) = start("servers = 'db.invalid:1'\nconnect_timeout = '1m'");
    // The server's first bytes look like an HTTP response, and must not be parsed as one.
    let early = "HTTP/1.1 403 From the server\r\n\r\n";
    let response = format!("HTTP/1.1 100 Continue\r\n\r\n{OK}{early}");
    for split in 0..response.len() {
        let (client, before) = (daemon.connect("in"), server_status(&daemon, 0).bytes_received);
        client.put("waits for the tunnel");
        client.finish();
        let tunnel = request_for(&proxy, "db.invalid:1");
        tunnel.put(&response[..split]);
        let read = || server_status(&daemon, 0).bytes_received - before;
        wait_until("the first part to be read", || read() == split as u64);
        tunnel.put(&response[split..]);
        tunnel.finish();
        assert_eq!(client.rest(), early.as_bytes(), "cut at {split}");
        assert_eq!(tunnel.rest(), b"waits for the tunnel");
    }
}

/// The proxy never answers, so the kill reliably comes while the connect is pending.
#[test]
fn a_kill_during_the_connect_resets_both_sides() {
    let (daemon, proxy) = start("servers = 'db.invalid:1'\nconnect_timeout = '1m'");
    let client = daemon.connect("in");
    let tunnel = request_for(&proxy, "db.invalid:1");
    daemon.control().kill(daemon.connections()[0].id).unwrap();
    assert_eq!([client, tunnel].map(|end| end.drain().1), [Some(ConnectionReset); 2]);
}

#[test]
fn a_kill_during_the_connect_resets_a_server_with_early_bytes_pending() {
    let proxy = Server::tcp();
    let daemon = Daemon::start(&format!(
        "[listener.in]\nbind = '127.0.0.1:0'\n\
         pipeline = [{{ type = 'route', routes = [{{ prefix = 'x', to = 'db' }}] }}]\n\
         [upstream.db]\nservers = 'db.invalid:1'\nconnect_timeout = '1m'\nvia = 'http://{}'\n\
         socket.low_water = 1\nsocket.high_water = 2\n",
        proxy.address()
    ));
    let client = daemon.connect("in");
    // More than `high_water`, so that the reset cannot be caused by queued output.
    client.put("x and half of an upload");
    let tunnel = request_for(&proxy, "db.invalid:1");
    daemon.control().kill(daemon.connections()[0].id).unwrap();
    assert_eq!(client.drain().1, Some(ConnectionReset));
    tunnel.put(OK);
    assert_eq!(tunnel.drain().1, Some(ConnectionReset));
}

#[test]
fn a_bad_answer_fails_the_connect_and_none_of_it_reaches_the_client() {
    let endless = format!("HTTP/1.1 200 OK\r\nX: {}", "x".repeat(20_000));
    for (answer, error) in [
        ("HTTP/1.1 407 Who are you\r\nContent-Length: 2\r\n\r\nno", "answered 407"),
        ("SSH-2.0-server\r\n", "bad response"),
        ("HTTP/1.1 200 OK\r\n", "closed the connection"),
        (&endless, "past 16 KiB"),
    ] {
        let (daemon, proxy) = start("servers = 'db.invalid:1'");
        let client = daemon.connect("in");
        client.put("secret");
        let tunnel = request_for(&proxy, "db.invalid:1");
        tunnel.put(answer);
        let _ = tunnel.shutdown(std::net::Shutdown::Write);
        expect_closed_without_data(&client);
        expect_closed_without_data(&tunnel);
        daemon.wait_for_log(&["cannot connect", error]);
    }
}

#[test]
fn a_refusal_or_a_silence_moves_on_to_the_next_server() {
    let keys = "servers = ['a.invalid:1', 'b.invalid:1', 'c.invalid:1']\nconnect_timeout = '1s'";
    let (daemon, proxy) = start(keys);
    let client = daemon.connect("in");
    request_for(&proxy, "a.invalid:1").put("HTTP/1.1 502 Bad Gateway\r\n\r\n");
    let _silent = request_for(&proxy, "b.invalid:1");
    let tunnel = request_for(&proxy, "c.invalid:1");
    tunnel.put(format!("{OK}hello"));
    client.expect("hello");
    assert!(server_status(&daemon, 1).last_error.unwrap().contains("in time"));
}

#[test]
fn proxy_headers_and_frames_go_inside_the_tunnel() {
    let proxy = Server::tcp();
    let upstream = format!(
        "[upstream.pool]\nservers = 'db.invalid:1'\nvia = 'http://{}'\nsend_proxy = 'v1'\n\
         pipeline = {{ type = 'length_field', width = 1 }}",
        proxy.address()
    );
    let pipeline = "'line', { type = 'forward', to = 'pool' }";
    let daemon = Daemon::start(&super::helpers::listener(pipeline, &upstream));
    let client = daemon.connect("in");
    client.put("abc\n");
    let tunnel = request_for(&proxy, "db.invalid:1");
    tunnel.put(format!("{OK}\x02hi"));
    client.expect("hi\n");
    tunnel.expect(proxy_v1(&own_address(&client).to_string(), &daemon.address("in")));
    tunnel.expect("\x03abc");
}

#[test]
fn health_checks_go_through_the_tunnel() {
    let health = "{ interval = '5ms', timeout = '1m', fall = 1, rise = 1, expect = 'ready' }";
    let (daemon, proxy) = start(&format!("servers = 'db.invalid:1'\nhealth = {health}"));
    request_for(&proxy, "db.invalid:1").put("HTTP/1.1 503 ready\r\n\r\n");
    daemon.wait_for_log(&["server is down", "503"]);
    request_for(&proxy, "db.invalid:1").put(format!("{OK}ready"));
    daemon.wait_for_log(&["server is up"]);
}
