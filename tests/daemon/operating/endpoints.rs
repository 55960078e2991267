//! The control socket and the metrics endpoint, under clients that misbehave.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use super::tools::*;
use crate::support::*;

/// Returns the daemon, and the addresses of its control socket and its metrics endpoint.
fn start() -> (Daemon, String, String) {
    let daemon = Daemon::start(&format!("{ECHO}{METRICS}"));
    let (control, metrics) = (daemon.control_path(), metrics_address(&daemon));
    (daemon, format!("unix:{}", control.display()), metrics)
}

fn answer(address: &str, request: &[u8]) -> String {
    let client = connect(address);
    // The daemon may stop reading a huge one.
    let _ = (&client).write_all(request);
    String::from_utf8(client.drain().0).unwrap()
}

#[test]
fn the_control_socket_is_private_whatever_the_umask() {
    let daemon = Launch::new(ECHO).prefix(&["sh", "-c", "umask 0 && exec \"$@\"", "sh"]).start();
    assert_eq!(daemon.control_path().metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn malformed_and_huge_requests_are_refused_with_a_reason() {
    let (daemon, control, metrics) = start();
    let (before, huge) = (daemon.rss(), vec![b'A'; 32 * MIB]);
    let nested = format!("{{\"command\":\"status\",\"a\":{}\n", "[".repeat(4000));
    for request in
        [b"status\n", &b"\xff\0\n"[..], b"{\"command\":\"kill\",\"id\":-1}\n", nested.as_bytes()]
    {
        assert!(answer(&control, request).starts_with(r#"{"error":"bad request"#));
    }
    assert!(answer(&control, &huge).contains("longer than 4096 bytes"));
    for (request, status) in [
        (&b"\x16\x03\x01\x02\x00"[..], "400"),
        (b"GET /reload HTTP/1.1\r\n\r\n", "404"),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", "405"),
        (&huge, "431"),
    ] {
        assert_eq!(&answer(&metrics, request)[9..12], status);
    }
    assert!(daemon.peak_rss() < before + 8 * MIB);
    daemon.connect("echo").round_trip("unharmed\n");
}

#[test]
fn slow_clients_lock_nobody_out_and_are_closed() {
    let (daemon, control, metrics) = start();
    let baseline = daemon.descriptors();
    let slow: Vec<_> = [&control, &metrics].repeat(100).into_iter().map(|to| connect(to)).collect();
    // The oldest are closed by now.
    slow.iter().for_each(|mut client| drop(client.write(b"G")));

    daemon.connect("echo").round_trip("unharmed\n");
    assert_eq!(http_get(&metrics, "/healthz").0, 200);
    daemon.reload(&format!("{ECHO}{METRICS}")).unwrap();
    assert!(daemon.descriptors() < baseline + 70);
    assert!(slow.iter().all(|client| client.drain().0.is_empty()));
    wait_until("the descriptors to return", || daemon.descriptors() <= baseline);
}

#[test]
fn a_request_may_name_the_whole_url() {
    let (_daemon, _, metrics) = start();
    for (target, status) in [
        ("http://HOST/metrics", 200),
        ("HTTP://HOST/healthz?from=/probe", 200),
        ("http://HOST?/metrics", 404),
        ("/other/http://HOST/metrics", 404),
    ] {
        assert_eq!(http_get(&metrics, &target.replace("HOST", &metrics)).0, status, "{target}");
    }
}
