//! The access log.

use serde_json::{Value, json};

use super::tools::*;
use crate::support::*;

fn start(bind: &str, pipeline: &str, log: &str) -> Daemon {
    Daemon::start(&(listener("a", bind, pipeline) + "access_log = true\n[log]\n" + log))
}

/// Returns an access log record without the fields that vary from run to run.
fn record(daemon: &Daemon, message: &str) -> Value {
    let line = daemon.wait_for_log(&[r#""target":"access""#, &format!(r#""message":"{message}""#)]);
    let Value::Object(mut fields) = serde_json::from_str(&line).unwrap() else { panic!("{line}") };
    assert_eq!(fields.contains_key("duration_ms"), message == "close");
    fields.retain(|key, _| {
        !["timestamp", "level", "target", "message", "duration_ms"].contains(&&**key)
    });
    fields.into()
}

#[test]
fn text_records_are_written_at_any_level() {
    let server = Server::start(echo);
    let pipeline = format!("'line', {}", forward(server.address()));
    let daemon = start("127.0.0.1:0", &pipeline, "level = 'error'");
    let client = daemon.connect("a");
    let peer = client.local_addr().unwrap().as_socket().unwrap();
    let ends = format!("id=1 listener=a client={peer} server={}", server.address());
    daemon.wait_for_log(&[&format!("access: open {ends}")]);
    client.round_trip("one\ntwo\n");
    client.reset();
    let totals = "bytes_in=8 bytes_out=8 frames_in=2 frames_out=2 duration_ms=";
    daemon.wait_for_log(&[&format!("access: close {ends} {totals}"), "reason=client_reset"]);
    assert_eq!(daemon.log_lines(&["access:"]).len(), 2);
}

#[test]
fn json_records_name_the_real_client_behind_a_proxy_header() {
    let server = Server::start(echo);
    let pipeline = format!(
        "{{ type = 'proxy_protocol', trusted = '127.0.0.0/8' }}, {}",
        forward(server.address())
    );
    let daemon = start("127.0.0.1:0", &pipeline, "format = 'json'");
    let (client, header) = (daemon.connect("a"), "PROXY TCP4 192.0.2.7 192.0.2.1 4711 443\r\n");
    wait_until("the connection", || daemon.listener("a").connections_open == 1);
    client.put(header);
    client.round_trip("hello");
    assert_eq!(daemon.connections()[0].peer, "192.0.2.7:4711");
    drop(client);

    let ends =
        json!({ "id": 1, "listener": "a", "client": "192.0.2.7:4711", "server": server.address() });
    assert_eq!(record(&daemon, "open"), ends);
    let close = record(&daemon, "close");
    assert_eq!((&close["client"], &close["reason"]), (&ends["client"], &json!("client_closed")));
    assert_eq!((&close["bytes_in"], &close["bytes_out"]), (&json!(header.len() + 5), &json!(5)));
}

#[test]
fn a_client_that_reaches_no_server_has_both_records() {
    let dead = Port::reserve();
    let daemon = start("127.0.0.1:0", &forward(&dead.address()), "format = 'json'");
    assert_eq!(daemon.connect("a").drain().0, b"");
    assert_eq!(record(&daemon, "open")["server"], Value::Null);
    assert_eq!(record(&daemon, "close")["reason"], "connect_failed");
}

#[test]
fn a_udp_session_is_closed_in_the_log_at_shutdown() {
    let mut daemon = start("udp://127.0.0.1:0", "'echo'", "format = 'json'");
    let client = udp_client(&daemon, "a");
    ask_udp(&client, "12345");
    daemon.stop();
    let expected = json!({
        "id": 1, "listener": "a", "client": client.local_addr().unwrap().to_string(),
        "bytes_in": 5, "bytes_out": 5, "frames_in": 1, "frames_out": 1, "reason": "shutdown",
    });
    assert_eq!(record(&daemon, "close"), expected);
}

#[test]
fn a_level_that_names_the_target_silences_it() {
    let mut daemon = start("127.0.0.1:0", "'echo'", "level = 'info,access=off'");
    daemon.connect("a").round_trip("hello");
    daemon.stop();
    assert!(daemon.log().contains("stopped") && !daemon.log().contains("access:"));
}
