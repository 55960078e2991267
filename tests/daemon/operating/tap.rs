//! `tap`, through the real command line.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use serde_json::Value;

use super::tools::*;
use crate::support::*;

pub(super) struct Tap {
    child: Child,
    /// A socket, as a pipe has no timeout.
    out: BufReader<UnixStream>,
}

impl Tap {
    pub(super) fn start(daemon: &Daemon, words: &[&str]) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut tap = command(daemon, &[&["tap"], words].concat());
        let mut child = tap.stdout(OwnedFd::from(theirs)).stderr(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        assert!(greeting.starts_with("tapping"), "{greeting}");
        Self { child, out: BufReader::new(ours) }
    }

    fn line(&mut self) -> String {
        self.out.by_ref().lines().next().unwrap().unwrap()
    }

    pub(super) fn event(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// Each is a direction and a payload, as in `in hello`.
    #[track_caller]
    fn expect(&mut self, frames: &[&str]) {
        for expected in frames {
            let event = self.event();
            let [direction, payload] = ["direction", "payload"].map(|key| event[key].as_str());
            assert_eq!(direction.zip(payload), expected.split_once(' '), "{event}");
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn frames_of_old_and_new_connections_are_shown_decoded_and_escaped() {
    let daemon = Daemon::start(ECHO);
    let old = daemon.connect("echo");
    old.round_trip("before\n");
    let (mut json, mut text) =
        (Tap::start(&daemon, &["echo", "--json"]), Tap::start(&daemon, &["echo"]));
    old.round_trip("one\x1b\r\n");
    daemon.reload(&format!("{ECHO}max_connections = 9\n")).unwrap();
    daemon.connect("echo").round_trip("two\n");

    json.expect(&["in one\x1b", "out one\x1b", "in two", "out two"]);
    let peer = old.local_addr().unwrap().as_socket().unwrap();
    assert_eq!(text.line(), format!(r#"1  {peer}  in       4 B  "one\x1b""#));
}

#[test]
fn a_tap_that_joins_inside_a_frame_sees_all_of_it() {
    let server = Server::start(echo);
    let pipeline = format!("'line', {}", forward(server.address()));
    let daemon = Daemon::start(&listener("a", "127.0.0.1:0", &pipeline));
    let client = daemon.connect("a");
    client.put("first ");
    wait_until("the start of the frame", || daemon.listener("a").bytes_in > 0);
    let mut tap = Tap::start(&daemon, &["a", "--json"]);
    client.put("half\n");
    client.expect("first half\n");
    tap.expect(&["in first half", "out first half"]);
}

#[test]
fn splicing_stops_during_a_tap_and_resumes() {
    let server = Server::start(echo);
    let daemon = Daemon::start(&listener("a", "127.0.0.1:0", &forward(server.address())));
    let (client, bulk) = (daemon.connect("a"), random_bytes(1, 4 * MIB));
    let splices = || {
        let before = daemon.listener("a").bytes_spliced;
        bulk_round_trip(&client, &bulk);
        daemon.listener("a").bytes_spliced > before
    };
    wait_until("splicing", splices);

    let mut tap = Tap::start(&daemon, &["a", "--json"]);
    client.round_trip("?");
    tap.expect(&["in ?", "out ?"]);
    assert!(!splices());
    drop(tap);
    wait_until("splicing again", splices);
}

#[test]
fn a_routed_connection_is_shown_through_its_routes_framer() {
    let route = "{ type = 'route', routes = [{ prefix = 'go', pipeline = ['line', 'echo'] }] }";
    let daemon = Daemon::start(&listener("a", "127.0.0.1:0", route));
    let (routed, undecided) = (daemon.connect("a"), daemon.connect("a"));
    routed.round_trip("go\n");
    undecided.put("g");
    wait_until("both to be read", || daemon.listener("a").bytes_in == 4);

    let mut tap = Tap::start(&daemon, &["a", "--json"]);
    routed.round_trip("on\n");
    undecided.put("o late\n");
    undecided.expect("go late\n");
    daemon.connect("a").round_trip("go new\n");
    tap.expect(&["in on", "out on", "in go late", "out go late", "in go new", "out go new"]);
}

#[test]
fn datagrams_are_shown() {
    let daemon = Daemon::start(&listener("udp", "udp://127.0.0.1:0", "'echo'"));
    let (old, new) = (udp_client(&daemon, "udp"), udp_client(&daemon, "udp"));
    ask_udp(&old, "before");
    let mut tap = Tap::start(&daemon, &["udp", "--json"]);
    ask_udp(&old, "old");
    ask_udp(&new, "new");
    tap.expect(&["in old", "out old", "in new", "out new"]);
}

#[test]
fn a_stalled_tap_holds_up_nothing_and_learns_what_it_missed() {
    const LINES: usize = 200_000;
    let daemon = Daemon::start(ECHO);
    let mut tap = Tap::start(&daemon, &["echo", "--json"]);
    let (before, lines) = (daemon.rss(), format!("{:99}\n", "").repeat(LINES));
    bulk_round_trip(&daemon.connect("echo"), lines.as_bytes());
    assert!(daemon.peak_rss() < before + 12 * MIB);

    let (mut shown, mut missed) = (0, 0);
    while shown + missed < 2 * LINES {
        match tap.event()["frames"].as_u64() {
            Some(frames) => missed += frames as usize,
            None => shown += 1,
        }
    }
    assert!(missed > 0 && shown + missed == 2 * LINES);
}

#[test]
fn a_tap_needs_its_listener() {
    let daemon = Daemon::start(ECHO);
    let output = run(&daemon, &["tap", "ecko"]);
    assert!(output.code == 1 && output.err.contains("`echo`"), "{output:?}");

    let mut tap = Tap::start(&daemon, &["echo"]);
    daemon.reload(&ECHO.replace("listener.echo", "listener.other")).unwrap();
    assert_eq!(wait_for("the tap to end", || tap.child.try_wait().unwrap()).code(), Some(1));
    let reason = std::io::read_to_string(tap.child.stderr.take().unwrap()).unwrap();
    assert!(reason.contains("the listener was removed"), "{reason}");
}
