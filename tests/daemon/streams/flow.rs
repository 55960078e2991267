//! Backpressure, and fairness between streams.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use pipewright::daemon::admin::report::Stalled;

use super::fixture::*;
use crate::support::*;

/// No buffer size divides its length, so that a lost or repeated buffer is detected.
fn block() -> Vec<u8> {
    random_lines(1, 250_007)
}

#[track_caller]
fn assert_grew_little(daemon: &Daemon, before: usize) {
    let growth = daemon.peak_rss().saturating_sub(before);
    assert!(growth < 8 * MIB, "memory grew by {growth} bytes");
    assert!(daemon.status().bytes_buffered < 4 << 20);
}

#[test]
fn a_stalled_reader_pauses_the_sender() {
    each(Case::all(), 6, |case| {
        let (fixture, block) = (Fixture::start(case), block());
        let (before, (sender, receiver)) = (fixture.daemon.rss(), fixture.open());
        let sent = send_until_stalled(&sender, &block, || has_stall(&fixture.daemon));
        assert_grew_little(&fixture.daemon, before);
        let stalled = case.by_role(Stalled::Client, Stalled::Server).1;
        assert!(fixture.daemon.connections().iter().any(|open| open.stalled == Some(stalled)));
        receiver.put("the other direction is free\n");
        sender.expect("the other direction is free\n");
        finish_transfer(&sender, &receiver, &block, sent, 4);
        fixture.assert_spliced_only_if_it_may();
    });
}

#[test]
fn a_gibibyte_follows_a_stall_intact() {
    each(
        [Mode::Splice, Mode::Copy].map(|mode| Case { mode, ..Case::PLAIN }).into_iter(),
        1,
        |case| {
            let (fixture, block) = (Fixture::start(case), block());
            let (before, (sender, receiver)) = (fixture.daemon.rss(), fixture.open());
            let sent = send_until_stalled(&sender, &block, || has_stall(&fixture.daemon));
            finish_transfer(&sender, &receiver, &block, sent, (1024 * MIB - sent) / block.len());
            assert_grew_little(&fixture.daemon, before);
            let mostly_spliced = fixture.spliced() > 512 << 20;
            assert_eq!(mostly_spliced, case.mode == Mode::Splice, "{} spliced", fixture.spliced());
        },
    );
}

#[test]
fn frames_of_one_byte_are_held_back_too() {
    each(Case::all().filter(|case| case.mode == Mode::Lines), 5, |case| {
        let (fixture, block) =
            (Fixture::with(case, Settings::SMALL_BUFFERS), b"a\nb\nc\n".repeat(10_001));
        let (before, (sender, receiver)) = (fixture.daemon.rss(), fixture.open());
        sender.set_send_buffer_size(64 * KIB).unwrap();
        let sent = send_until_stalled(&sender, &block, || has_stall(&fixture.daemon));
        finish_transfer(&sender, &receiver, &block, sent, 1);
        assert_grew_little(&fixture.daemon, before);
    });
}

#[test]
fn echo_pauses_a_client_that_does_not_read() {
    for family in [Family::Tcp, Family::Unix] {
        for framer in ["", "'line',", "{ type = 'fixed_length', length = 1 },"] {
            let (bind, socket) = (bind_address(family), Settings::SMALL_BUFFERS.listener);
            let config = format!("[listener.echo]\nbind = '{bind}'\npipeline = [{framer} 'echo']");
            let (daemon, block) = (Daemon::start(&format!("{config}\n{socket}")), block());
            let (before, client) = (daemon.rss(), daemon.connect("echo"));
            client.set_send_buffer_size(64 * KIB).unwrap();
            let sent = send_until_stalled(&client, &block, || has_stall(&daemon));
            finish_transfer(&client, &client, &block, sent, 1);
            assert_grew_little(&daemon, before);
        }
    }
}

#[test]
fn a_pending_connect_pauses_the_client() {
    each(Case::all().filter(|case| case.sender == Side::Client), 15, |case| {
        let (fixture, block) = (Fixture::start(case), block());
        let filler = hold_connects(&fixture.server);
        let (before, client) = (fixture.daemon.rss(), connect(&fixture.address));
        let sent = send_until_stalled(&client, &block, || !fixture.daemon.connections().is_empty());
        assert_grew_little(&fixture.daemon, before);
        let_through(&fixture.server, filler);
        finish_transfer(&client, &fixture.server.accept(), &block, sent, 1);
    });
}

#[test]
fn a_bulk_stream_does_not_starve_pings() {
    each(Case::all(), 1, |case| {
        let (fixture, block, is_done) = (Fixture::start(case), block(), AtomicBool::new(false));
        let ((bulk_sender, bulk_receiver), (pinger, ponger)) = (fixture.open(), fixture.open());
        fixture.warm_up(&bulk_sender, &bulk_receiver);
        thread::scope(|scope| {
            scope.spawn(|| {
                wait_until("the pings to be answered", || {
                    (0..1000).any(|_| {
                        bulk_sender.put(&block);
                        is_done.load(SeqCst)
                    })
                });
                bulk_sender.finish();
            });
            scope.spawn(|| io::copy(&mut &bulk_receiver, &mut io::sink()).unwrap());
            for _ in 0..10 {
                pinger.put("ping\n");
                ponger.expect("ping\n");
                ponger.put("pong\n");
                pinger.expect("pong\n");
            }
            is_done.store(true, SeqCst);
        });
    });
}

/// epoll sends no further event for data that a turn's read budget has left in the socket.
#[test]
fn the_tail_of_a_burst_arrives_without_more_input() {
    use nix::sys::signal::Signal;
    let roomy = r#"socket = { recv_buffer = "2MiB" }"#;
    each(Case::all(), 4, |case| {
        let (fixture, block) =
            (Fixture::with(case, Settings { listener: roomy, upstream: roomy }), block());
        let (sender, receiver) = fixture.open();
        sender.set_send_buffer_size(2 * MIB).unwrap();
        transfer(&sender, &receiver, b"connected\n");
        // So that all of the burst is there when the daemon first looks.
        fixture.daemon.signal(Signal::SIGSTOP);
        let sent = send_until_stalled(&sender, &block, || true);
        fixture.daemon.signal(Signal::SIGCONT);
        let burst = block.repeat(sent / block.len() + 1);
        let whole_lines = burst[..sent].iter().rposition(|&byte| byte == b'\n').unwrap() + 1;
        receiver.expect(&burst[..whole_lines]);
        fixture.assert_spliced_only_if_it_may();
    });
}
