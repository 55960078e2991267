use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use super::protocol::{Reply, write_line};
use super::server::MAX_TAPS;
use super::*;
use crate::daemon::admin::operations::fake::{Fake, TapSender, wait_until};
use crate::daemon::admin::operations::{Operations, ReloadError, TapOptions};
use crate::daemon::admin::report::{Direction, Tapped};
use crate::daemon::admin::server::{MAX_CLIENTS, Server};

struct Fixture {
    daemon: Arc<Fake>,
    client: Client,
    path: PathBuf,
    server: Server,
    _directory: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("control.sock");
        let daemon = Arc::new(Fake::default());
        let server = serve(UnixListener::bind(&path).unwrap(), daemon.clone()).unwrap();
        Self { daemon, client: Client::new(path.clone()), path, server, _directory: directory }
    }

    fn tap(&self) -> (Tap, TapSender) {
        let tap = self.client.tap("web", TapOptions::default()).unwrap();
        (tap, self.daemon.taps.lock().unwrap().pop().unwrap())
    }

    fn raw(&self, request: &[u8]) -> String {
        let mut stream = UnixStream::connect(&self.path).unwrap();
        stream.write_all(request).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        io::read_to_string(stream).unwrap()
    }
}

fn frame(payload: &[u8]) -> Tapped {
    Tapped::new(7, "127.0.0.1:50000".into(), Direction::In, payload)
}

#[test]
fn reports_arrive_unchanged() {
    let fixture = Fixture::new();
    assert_eq!(fixture.client.status().unwrap(), fixture.daemon.status());
    assert_eq!(fixture.client.connections().unwrap(), fixture.daemon.connections());
}

#[test]
fn refusals_carry_their_reasons() {
    let fixture = Fixture::new();
    fixture.client.kill(7).unwrap();
    assert_eq!(fixture.client.kill(8).unwrap_err().to_string(), "no open connection has the id 8");
    fixture.client.health().unwrap();
    *fixture.daemon.health_error.lock().unwrap() = Some("stuck".into());
    assert_eq!(fixture.client.health().unwrap_err().to_string(), "stuck");
    assert_eq!(
        fixture.client.tap("db", TapOptions::default()).err().unwrap().to_string(),
        "no listener is named db"
    );
}

#[test]
fn reload_tells_a_bad_config_from_other_failures() {
    let fixture = Fixture::new();
    assert_eq!(fixture.client.reload().unwrap(), ["worker_threads needs a restart"]);
    *fixture.daemon.reload_error.lock().unwrap() =
        Some(ReloadError::BadConfig("two\nlines".into()));
    assert!(matches!(fixture.client.reload(), Err(Error::BadConfig(why)) if why == "two\nlines"));
    *fixture.daemon.reload_error.lock().unwrap() = Some(ReloadError::Failed("taken".into()));
    assert!(matches!(fixture.client.reload(), Err(Error::Refused(why)) if why == "taken"));
}

#[test]
fn bad_requests_are_answered() {
    let fixture = Fixture::new();
    for request in [&b"\n"[..], b"\xff\n", b"{\"command\":\"dance\"}\n", b"{\"command\":\"kill\"}"]
    {
        assert!(fixture.raw(request).starts_with("{\"error\":\"bad request: "), "{request:?}");
    }
    assert!(fixture.raw(&[b'['; 100_000]).contains("longer than 4096 bytes"));
    assert_eq!(fixture.raw(b"{\"command\":\"health\"}"), "{\"ok\":null}\n");
}

#[test]
fn a_tap_streams_frames_and_misses_until_the_daemon_ends_it() {
    let fixture = Fixture::new();
    let (mut tap, (sender, missed)) = fixture.tap();
    sender.send(frame(b"\xff")).unwrap();
    assert_eq!(tap.next_event().unwrap(), TapEvent::Frame(frame(b"\xff")));
    for frames in [3, 2] {
        missed.fetch_add(frames, Relaxed);
        assert_eq!(tap.next_event().unwrap(), TapEvent::Missed { frames });
    }
    drop(sender);
    assert!(matches!(tap.next_event(), Err(Error::TapEnded)));
}

#[test]
fn a_quiet_tap_ends_when_its_client_leaves() {
    let fixture = Fixture::new();
    let (tap, (_sender, missed)) = fixture.tap();
    assert_eq!(Arc::strong_count(&missed), 2);
    drop(tap);
    wait_until(|| Arc::strong_count(&missed) == 1);
}

#[test]
fn unread_taps_and_silent_clients_lock_nobody_out() {
    let fixture = Fixture::new();
    let mut taps: Vec<_> = (0..MAX_TAPS).map(|_| fixture.tap()).collect();
    for (_, (sender, _)) in &taps {
        wait_until(|| (0..100).any(|_| sender.try_send(frame(&[0xff; 4096])).is_err()));
    }
    assert_eq!(
        fixture.client.tap("web", TapOptions::default()).err().unwrap().to_string(),
        "8 taps are open already"
    );
    let _silent: Vec<_> =
        (0..2 * MAX_CLIENTS).map(|_| UnixStream::connect(&fixture.path).unwrap()).collect();
    fixture.client.health().unwrap();
    assert!(matches!(taps[0].0.next_event(), Ok(TapEvent::Frame(_))));
    taps.pop();
    wait_until(|| fixture.client.tap("web", TapOptions::default()).is_ok());
}

#[test]
fn dropping_the_server_closes_the_socket() {
    let fixture = Fixture::new();
    drop(fixture.server);
    assert!(matches!(fixture.client.health(), Err(Error::Connect { .. })));
}

#[test]
fn an_older_daemon_serves_a_plain_tap_and_refuses_options() {
    #[derive(serde::Deserialize)]
    #[serde(tag = "command", rename_all = "snake_case")]
    enum OldRequest {
        Tap {},
    }
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let old = UnixListener::bind(&path).unwrap();
    std::thread::spawn(move || {
        for stream in old.incoming().take(2).flatten() {
            let line = BufReader::new(&stream).lines().next().unwrap().unwrap();
            let reply = match serde_json::from_str(&line) {
                Ok(OldRequest::Tap {}) => Reply::Ok(()),
                Err(error) => Reply::Error(format!("bad request: {error}")),
            };
            write_line(&stream, &reply).unwrap();
        }
    });
    let client = Client::new(path);
    assert!(client.tap("web", TapOptions::default()).is_ok());
    let raw = TapOptions { raw: true, ..TapOptions::default() };
    assert!(matches!(client.tap("web", raw), Err(Error::TooOld(_))));
}

#[test]
fn an_older_commands_tap_is_understood_and_a_newer_ones_option_is_refused() {
    let old = parse_request(br#"{"command":"tap","listener":"web"}"#);
    assert_eq!(old, Ok(Request::Tap { listener: "web".into() }));
    let newer = parse_request(br#"{"command":"tap_with","listener":"web","options":{"x":1}}"#);
    assert!(newer.unwrap_err().contains("unknown field `x`"));
}
