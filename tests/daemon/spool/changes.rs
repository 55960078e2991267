//! Configs that change while frames are spooled.

use super::*;
use crate::frames::traffic::{all_written, udp_socket, wait_for_received};
use crate::support::wait_until;

#[test]
fn spooled_frames_keep_the_framing_that_they_inherited() {
    for (framer, stream) in [
        ("'line'", &b"a\r\nb\n"[..]),
        (r#"{ type = 'delimiter', delimiters = "\u0000\u007f\"" }"#, b"a\n\0\x7f\"\0\x7f\""),
        // This one cannot write, and only passes frames on.
        ("{ type = 'length_field', offset = 1, width = 1, strip = 3 }", b"h\x02xyH\x01z"),
    ] {
        let (state, mut collector) = (State::new(), down());
        let config = config([&collector], "").replace(", 'udp://127.0.0.1:0'", "");
        let mut first = state.start(&config.replace("'line'", framer));
        send(&first, stream);
        first.stop();
        collector.server.restart();
        let second = state.start(&config.replace("'line'", "'varint'"));
        send(&second, b"\x03new");
        collector.expect([stream, b"\x03new"].concat());
        assert_eq!(collector.streams().iter().filter(|it| !it.is_empty()).count(), 2);
    }
}

#[test]
fn spooled_frames_get_the_framing_that_the_upstream_has_by_then() {
    let own = "pipeline = { type = 'length_field', width = 1 }";
    for (before, after, expected) in [
        ("", own, "\x01a\x02bc"),
        (own, own, "\x01a\x02bc"),
        (own, "", "a\nbc\n"),
        ("", "pipeline = 'line'", "a\nbc\n"),
    ] {
        let (state, mut collector) = (State::new(), down());
        let keys = |framer| format!("balance = 'all'\n{framer}");
        let mut first = state.start(&config([&collector], &keys(before)));
        send(&first, "a\r\nbc\n");
        first.stop();
        collector.server.restart();
        let _second = state.start(&config([&collector], &keys(after)));
        collector.expect(expected);
    }
}

#[test]
fn the_spool_of_a_renamed_upstream_is_kept_and_named() {
    let (state, mut collector) = (State::new(), down());
    let before = config([&collector], "");
    let after = before.replace("'out'", "'other'").replace("upstream.out", "upstream.other");
    let warning =
        ["no upstream has this spool", &*state.folder().display().to_string()].map(String::from);
    let mut first = state.start(&before);
    send(&first, numbered(0..1000));
    wait_for_spooled(&first, 1000);
    first.reload(&after).unwrap();
    first.wait_for_log(&[&warning[0], &warning[1]]);
    first.stop();

    let second = state.start(&after);
    second.wait_for_log(&[&warning[0], &warning[1]]);
    collector.server.restart();
    second.reload(&format!("{after}spool.dir = {:?}", state.folder())).unwrap();
    collector.expect(numbered(0..1000));
    wait_until("the counts", || second.upstream("other").frames_written == 1000);
    assert_eq!(second.upstream("other").frames_received, 1000);
}

#[test]
fn a_spool_passes_to_the_upstream_that_names_its_folder() {
    let (state, dead, new) = (State::new(), down(), Collector::start());
    let keys = format!("spool = {{ size = '1GiB', dir = {:?} }}", state.folder());
    state.fill(&config([&dead], &keys), 0..1000);
    let daemon = state.start(&config([&dead], &keys));
    send(&daemon, numbered(1000..2000));
    let renamed =
        config([&new], &keys).replace("'out'", "'b'").replace("upstream.out", "upstream.b");
    daemon.reload(&renamed).unwrap();
    new.expect(numbered(0..2000));
    wait_until("the counts", || daemon.upstream("b").frames_written == 2000);
    assert_eq!(daemon.upstream("b").frames_received, 2000);
}

#[test]
fn a_reload_adds_a_spool_behind_the_queue_and_removes_one_once_it_has_drained() {
    let (state, mut collector) = (State::new(), down());
    let (with, without) = (config([&collector], ""), config([&collector], "# no spool"));
    let daemon = state.start(&without);
    let client = daemon.connect("in");
    client.put(numbered(0..1000));
    daemon.reload(&with).unwrap();
    client.put(numbered(1000..100_000));
    wait_for_spooled(&daemon, 100_000);
    daemon.reload(&without).unwrap();
    client.put(numbered(100_000..110_000));
    wait_for_spooled(&daemon, 110_000);
    collector.server.restart();
    collector.expect(numbered(0..110_000));
    all_written(&daemon, 110_000);
    wait_until("the lock to be free", || spool_command(&["list"], &state.folder()).0 == 0);
    assert_eq!((state.segments().len(), daemon.upstream("out").spool), (0, None));
    assert_eq!(daemon.log_lines(&["no upstream has"]), [""; 0]);
}

#[test]
fn a_locked_or_newer_spool_is_refused_and_left_untouched() {
    let (state, collector) = (State::new(), down());
    let config = config([&collector], "");
    let assert_refused = |why: &str| {
        let mut daemon = state.launch(&config).spawn();
        assert_eq!(daemon.wait_for_exit().code(), Some(1));
        assert_eq!(daemon.log_lines(&["upstream `out` cannot use the spool", why]).len(), 1);
    };
    let mut first = state.start(&config);
    send(&first, numbered(0..1000));
    assert_refused("locked");
    first.stop();

    fs::rename(state.folder().join("version-1"), state.folder().join("version-2")).unwrap();
    fs::remove_file(state.folder().join("lock")).unwrap();
    let contents = || {
        let paths = fs::read_dir(state.folder()).unwrap().map(|entry| entry.unwrap().path());
        std::collections::BTreeSet::from_iter(paths.map(|path| (fs::read(&path).unwrap(), path)))
    };
    let before = contents();
    assert_refused("version 2");
    let running = state.start(&config.replace("spool.size", "# spool.size"));
    assert!(running.reload(&config).unwrap_err().to_string().contains("version 2"));
    let (code, _, error) = spool_command(&["purge"], &state.folder());
    assert!(code == 1 && error.contains("version 2"), "{error}");
    assert!(contents() == before);
}

#[test]
fn a_connected_clients_backlog_follows_the_folder_to_another_upstream() {
    let (state, dead, new) = (State::new(), down(), Collector::start());
    let keys = format!("spool = {{ size = '1GiB', dir = {:?} }}", state.folder());
    state.fill(&config([&dead], &keys), 0..1000);
    let daemon = state.start(&config([&dead], &keys));
    let client = daemon.connect("in");
    client.put(numbered(1000..2000));
    wait_for_spooled(&daemon, 2000);
    let moved = format!("[upstream.b]\nservers = '{}'\n{keys}", new.address());
    daemon.reload(&config([&dead], &moved)).unwrap();
    new.expect(numbered(0..2000));
    all_written(&daemon, 2000);
    wait_until("the counts", || daemon.upstream("b").frames_written == 2000);
    assert_eq!(daemon.upstream("b").frames_received, 2000);
}

#[test]
fn frames_that_inherited_no_framer_never_pass_for_those_of_another() {
    let (state, mut collector, socket) = (State::new(), down(), udp_socket());
    let inherits = config([&collector], "");
    let datagrams = config([&collector], "pipeline = 'line'")
        .replace("'127.0.0.1:0', ", "")
        .replace("'line', ", "");
    let mut first = state.start(&datagrams);
    for number in 1..=40 {
        socket.send_to(&[b'x'; 60_000], first.socket_address("in")).unwrap();
        wait_for_received(&first, "out", number);
    }
    first.stop();

    collector.freeze();
    collector.server.restart();
    let mut second = state.start(&inherits);
    let _client = second.connect("in");
    wait_until("the drain to begin", || second.upstream("out").frames_written > 0);
    collector.server.stop();
    wait_until("the loss", || second.upstream("out").servers[0].frames_queued == 0);
    second.stop();

    let new = Collector::start();
    let third = state.start(&config([&new], "").replace("'line'", "'varint'"));
    let left = spool_of(&third).frames as usize;
    let _client = third.connect("in");
    new.expect([&b"\xe0\xd4\x03"[..], &[b'x'; 60_000]].concat().repeat(left));
}
