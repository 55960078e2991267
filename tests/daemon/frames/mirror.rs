//! A mirror gets as much as it can read, and never affects the main path.

use super::collector::{Collector, wait_for_lines};
use super::numbered::{numbered, numbers_in};
use super::traffic::{dropped, wait_for_received, wait_until_drained};
use crate::support::{
    Daemon, KIB, Launch, MIB, Server, connect, count, echo, random_bytes, wait_until,
};

/// The framer, and `per`.
const FRAMED: [(&str, &str); 2] = [("'line',", "frame"), ("'line',", "connection")];
const UNFRAMED: (&str, &str) = ("", "connection");
const EVERY_KIND: [(&str, &str); 3] = [FRAMED[0], FRAMED[1], UNFRAMED];

const DESCRIPTORS: u64 = 256;

/// The listener `in` forwards to an echo server, and mirrors to the upstream `copy`.
fn mirroring((framer, per): (&str, &str), mirror: &str, settings: &str) -> (Daemon, Server) {
    let main = Server::start(echo);
    let config = format!(
        "[listener.in]
        bind = '127.0.0.1:0'
        pipeline = [{framer} {{ type = 'mirror', to = 'copy', per = '{per}' }},
                    {{ type = 'forward', to = '{}' }}]
        [upstream.copy]
        servers = '{mirror}'
        socket = {{ send_buffer = '64KiB' }}
        {settings}",
        main.address()
    );
    (Launch::new(&config).descriptor_limit(DESCRIPTORS, DESCRIPTORS).start(), main)
}

/// Sends `bytes` this many times on one connection, and expects them back each time.
fn pass_through(daemon: &Daemon, bytes: &[u8], times: usize) {
    let client = daemon.connect("in");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..times).for_each(|_| client.put(bytes));
            client.finish();
        });
        (0..times).for_each(|_| client.expect(bytes));
    });
    assert_eq!(client.rest(), b"");
}

/// A mebibyte in 256 lines.
fn long_lines() -> Vec<u8> {
    format!("{}\n", "x".repeat(4 * KIB - 1)).repeat(256).into()
}

#[test]
fn a_healthy_mirror_gets_an_exact_copy() {
    for kind in EVERY_KIND {
        let mirror = Collector::start();
        let (daemon, _main) = mirroring(kind, mirror.address(), "queue = '64MiB'");
        let bytes = [random_bytes(7, 4 * MIB), b"a\r\nb\n".into()].concat();
        pass_through(&daemon, &bytes, 1);
        mirror.expect(&bytes);
        let frames = if kind == UNFRAMED { 0 } else { mirror.line_count() };
        let status = wait_until_drained(&daemon, "copy", frames);
        assert_eq!((dropped(&status), status.mirror_copies_ended), (0, 0));
    }
}

#[test]
fn a_mirrors_replies_never_reach_the_client() {
    for kind in EVERY_KIND {
        let mirror = Server::tcp();
        let (daemon, _main) = mirroring(kind, mirror.address(), "");
        let client = daemon.connect("in");
        let copy = mirror.accept();
        copy.put("from the mirror\n");
        wait_until("the reply", || daemon.upstream("copy").reply_bytes_discarded == 16);
        client.round_trip("one\n");
        copy.expect("one\n");
        copy.reset();
        client.round_trip("two\n");
    }
}

#[test]
fn a_dead_mirror_changes_nothing_and_is_counted() {
    for kind in EVERY_KIND {
        let mut mirror = Collector::start();
        mirror.server.stop();
        let (daemon, _main) = mirroring(kind, mirror.address(), "queue = '256KiB'");
        pass_through(&daemon, &long_lines(), 8);
        if kind != UNFRAMED {
            let status = wait_for_received(&daemon, "copy", 8 * 256);
            assert_eq!(status.frames_written, 0);
            assert!(status.frames_queued < 256, "{status:?}");
        }
        let ended = u64::from(kind.1 == "connection");
        wait_until("the count", || daemon.upstream("copy").mirror_copies_ended == ended);
    }
}

#[test]
fn a_frozen_mirror_holds_nothing_up_and_memory_stays_bounded() {
    for kind in EVERY_KIND {
        let mirror = Collector::start();
        mirror.freeze();
        let (daemon, _main) = mirroring(kind, mirror.address(), "queue = '1MiB'");
        pass_through(&daemon, b"warm\n", 1);
        let baseline = daemon.rss();
        pass_through(&daemon, &long_lines(), 64);
        let growth = daemon.peak_rss().saturating_sub(baseline);
        assert!(growth < 12 * MIB, "memory grew by {growth} with {kind:?}");
        let status = daemon.upstream("copy");
        if kind == UNFRAMED {
            assert_eq!(status.mirror_copies_ended, 1);
        } else {
            assert!(count(&status.frames_dropped, "queue_full") > 60 * 256, "{status:?}");
        }
    }
}

#[test]
fn a_mirror_that_was_behind_gets_whole_frames_in_order_and_the_counters_add_up() {
    const LINES: usize = 100_000;
    for kind in FRAMED {
        let mirror = Collector::start();
        mirror.freeze();
        let (daemon, _main) = mirroring(kind, mirror.address(), "queue = '256KiB'");
        pass_through(&daemon, &numbered(0..LINES), 1);
        assert!(dropped(&wait_for_received(&daemon, "copy", LINES)) > 0, "{kind:?}");
        mirror.thaw();
        let status = wait_until_drained(&daemon, "copy", LINES);
        wait_for_lines([&mirror], status.frames_written as usize);
        assert!(numbers_in(&mirror.bytes()).is_sorted_by(|a, b| a < b));
    }
}

#[test]
fn frames_queued_for_a_copy_that_breaks_are_counted_as_dropped() {
    const LINES: usize = 60_000;
    let mirror = Server::tcp();
    mirror.socket().set_recv_buffer_size(64 * KIB).unwrap();
    let (daemon, _main) = mirroring(FRAMED[1], mirror.address(), "");
    pass_through(&daemon, &numbered(0..LINES), 1);
    mirror.accept().reset();
    assert!(dropped(&wait_until_drained(&daemon, "copy", LINES)) > LINES / 2);
    daemon.wait_for_log(&["frames dropped", "copy"]);
}

#[test]
fn an_unframed_copy_that_was_behind_ends_with_no_gap() {
    let mirror = Collector::start();
    mirror.freeze();
    let (daemon, _main) = mirroring(UNFRAMED, mirror.address(), "queue = '256KiB'");
    let bytes = random_bytes(3, 8 * MIB);
    pass_through(&daemon, &bytes, 1);
    daemon.wait_for_log(&["copy has ended", "fell behind"]);
    mirror.thaw();
    mirror.wait_until_closed();
    assert!(bytes.starts_with(&mirror.bytes()) && mirror.bytes().len() < bytes.len());
}

#[test]
fn a_payload_that_the_mirror_cannot_encode_affects_only_the_mirror() {
    for (kind, copied) in FRAMED.into_iter().zip(["abcd", "ab"]) {
        let mirror = Collector::start();
        let fixed = "pipeline = { type = 'fixed_length', length = 2 }";
        let (daemon, _main) = mirroring(kind, mirror.address(), fixed);
        pass_through(&daemon, b"ab\nlonger\ncd\n", 1);
        let status = wait_until_drained(&daemon, "copy", 3);
        assert_eq!(count(&status.frames_dropped, "unencodable"), 1);
        assert_eq!(status.frames_written as usize, copied.len() / 2);
        mirror.expect(copied);
    }
}

#[test]
fn a_frozen_mirror_cannot_use_up_the_buffer_limit() {
    for kind in EVERY_KIND {
        let mirror = Collector::start();
        mirror.freeze();
        let settings = "queue = '1GiB'\n[runtime]\nbuffer_limit = '16MiB'";
        let (daemon, _main) = mirroring(kind, mirror.address(), settings);
        let (address, lines) = (daemon.address("in"), &long_lines()[..64 * KIB]);
        let clients = [(); 8].map(|()| connect(&address));
        for client in clients.iter().cycle().take(32 * 16) {
            client.round_trip(lines);
        }
        let held = daemon.status().bytes_buffered as usize;
        assert!(held < 10 * MIB, "{held} held with {kind:?}");
    }
}

#[test]
fn a_dead_mirror_does_not_hold_up_a_stop() {
    for kind in EVERY_KIND {
        let mut mirror = Collector::start();
        mirror.server.stop();
        let settings = "[runtime]\nshutdown_timeout = '10m'";
        let (mut daemon, _main) = mirroring(kind, mirror.address(), settings);
        pass_through(&daemon, b"one\n", 1);
        daemon.stop();
        if kind == FRAMED[0] {
            daemon.wait_for_log(&["frames dropped", "copy", "frames=1", "no_server"]);
        }
    }
}

#[test]
fn copies_that_outlive_their_clients_leave_the_main_path_its_descriptors() {
    let mirror = Server::tcp();
    // With its backlog full, the kernel ignores new connections.
    mirror.socket().listen(0).unwrap();
    let (daemon, _main) = mirroring(UNFRAMED, mirror.address(), "connect_timeout = '10m'");
    (0..DESCRIPTORS + 50).for_each(|_| pass_through(&daemon, b"one", 1));
    assert!(daemon.descriptors() < DESCRIPTORS as usize / 2);
    assert!(daemon.upstream("copy").mirror_copies_ended > DESCRIPTORS);
}

#[test]
fn an_unframed_copy_that_breaks_after_its_client_has_left_is_counted() {
    let mirror = Server::tcp();
    mirror.socket().set_recv_buffer_size(64 * KIB).unwrap();
    let (daemon, _main) = mirroring(UNFRAMED, mirror.address(), "");
    pass_through(&daemon, &long_lines(), 1);
    daemon.wait_for_closed("in", "client_closed", 1);
    mirror.accept().reset();
    daemon.wait_for_log(&["copy has ended", "bytes unsent"]);
    assert_eq!(daemon.upstream("copy").mirror_copies_ended, 1);
}
