//! `tap`, through the real command line.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use serde_json::Value;

use super::tools::*;
use crate::support::*;

pub struct Tap {
    child: Child,
    /// A socket, as a pipe has no timeout.
    out: BufReader<UnixStream>,
}

impl Tap {
    pub fn start(daemon: &Daemon, words: &[&str]) -> Self {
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
    pub fn expect(&mut self, frames: &[&str]) {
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

#[test]
fn raw_and_framed_watchers_each_get_their_view() {
    let daemon = Daemon::start(ECHO);
    let old = daemon.connect("echo");
    old.round_trip("before\n");
    let mut raw = Tap::start(&daemon, &["echo", "--json", "--raw"]);
    let mut framed = Tap::start(&daemon, &["echo", "--json"]);
    for client in [old, daemon.connect("echo")] {
        client.put("half");
        raw.expect(&["in half"]);
        client.put(" done\r\n");
        raw.expect(&["in  done\r\n", "out half done\r\n"]);
        framed.expect(&["in half done", "out half done"]);
        client.expect("half done\r\n");
    }
}

#[test]
fn a_raw_tap_shows_all_of_a_read_that_breaks_the_framer() {
    let daemon = Daemon::start(&listener("a", "127.0.0.1:0", "'syslog', 'discard'"));
    let mut tap = Tap::start(&daemon, &["a", "--json", "--raw"]);
    let (client, sent) = (daemon.connect("a"), "<1>good\n".repeat(1000) + "012 bad");
    client.put(&sent);
    let mut shown = String::new();
    while shown.len() < sent.len() {
        shown += tap.event()["payload"].as_str().unwrap();
    }
    assert!(shown == sent);
    daemon.wait_for_closed("a", "corrupt", 1);
}

#[test]
fn a_raw_tap_follows_the_real_client_once_through_its_header_and_its_route() {
    let handlers = "{ type = 'proxy_protocol', trusted = '127.0.0.1' },
        { type = 'route', routes = [{ prefix = 'go', pipeline = ['line', 'echo'] }] }";
    let daemon = Daemon::start(&listener("a", "127.0.0.1:0", handlers));
    let networks = ["--client", "192.0.2.0/28", "--client", "::1"];
    let mut tap = Tap::start(&daemon, &[&["a", "--json", "--raw"], &networks[..]].concat());
    let greeting = |ip| format!("PROXY TCP4 {ip} 192.0.2.1 1 2\r\ngo\n");
    for ip in ["192.0.2.99", "192.0.2.7"] {
        let client = daemon.connect("a");
        client.put(greeting(ip));
        client.expect("go\n");
        client.round_trip("on\n");
    }
    tap.expect(&[&format!("in {}", greeting("192.0.2.7")), "out go\n", "in on\n", "out on\n"]);
}

#[test]
fn a_raw_tap_shows_datagrams_before_they_are_split() {
    let daemon = Daemon::start(&listener("udp", "udp://127.0.0.1:0", "'line', 'echo'"));
    let mut tap = Tap::start(&daemon, &["udp", "--json", "--raw", "--client", "127.0.0.1"]);
    let client = udp_client(&daemon, "udp");
    client.send(b"").unwrap();
    client.send(b"a\nb").unwrap();
    tap.expect(&["in ", "in a\nb", "out a", "out b"]);
}

#[test]
fn frames_that_are_filtered_out_are_not_missed_and_a_cut_frame_matches_as_a_whole() {
    let daemon = Daemon::start(ECHO);
    let mut tap = Tap::start(&daemon, &["echo", "--json", "--regex", "-needle$"]);
    let lines = format!("{}{:5000}-needle\n", "hay\n".repeat(100_000), "");
    bulk_round_trip(&daemon.connect("echo"), lines.as_bytes());
    daemon.connect("echo").round_trip("last-needle\n");
    assert_eq!([tap.event()["length"].clone(), tap.event()["length"].clone()], [5007, 5007]);
    tap.expect(&["in last-needle", "out last-needle"]);
}

#[test]
fn a_bad_filter_is_a_usage_error() {
    let daemon = Daemon::start(ECHO);
    let usage = run(&daemon, &["tap", "echo", "--no-such-option"]).code;
    for (option, value, reason) in
        [("--regex", "(", "invalid regular expression"), ("--client", "10.0.0.0/33", "not an IP")]
    {
        let output = run(&daemon, &["tap", "echo", option, value]);
        assert!(output.code == usage && output.err.contains(reason), "{output:?}");
    }
}
