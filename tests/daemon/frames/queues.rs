//! The limit on a server's queue, and what happens when it is reached.

use super::collector::{Collector, wait_for_lines};
use super::numbered::{expect_each_once, numbered, numbers_at};
use super::traffic::{all_written, dropped, send_in_background, udp_socket, wait_until_drained};
use super::traffic::{wait_for_received, wait_until_paused};
use super::{list, per_frame_config, start_with_collectors};
use crate::support::{Daemon, KIB, MIB, count, wait_until};

#[test]
fn the_queue_limit_holds_across_workers_and_paused_clients_lose_nothing() {
    // More than fits in one worker's sockets and both queues together.
    const EACH: usize = 80_000;
    let collectors = Collector::several::<2>();
    collectors.iter().for_each(Collector::freeze);
    let config = per_frame_config(&list(&collectors), "queue = '512KiB'");
    let daemon = Daemon::start(&config.replace("worker_threads = 2", "worker_threads = 4"));
    let senders = [0, 1, 2, 3, 4].map(|sender| {
        send_in_background(daemon.connect("in"), numbered(sender * EACH..(sender + 1) * EACH))
    });
    wait_until_paused(&daemon, 5);

    let status = daemon.upstream("out");
    for server in &status.servers {
        // Workers that fill the last free space at the same moment may each add a batch.
        assert!((256 * KIB..768 * KIB).contains(&(server.bytes_queued as usize)), "{server:?}");
    }
    // A frozen server's kernel still takes a little now and then, and counters are read one by one.
    wait_until("the servers' queues to hold all that is not written", || {
        let status = daemon.upstream("out");
        let queued: u64 = status.servers.iter().map(|server| server.frames_queued).sum();
        status.frames_received == status.frames_written + queued
    });

    collectors.iter().for_each(Collector::thaw);
    assert!(senders.into_iter().all(|sender| sender.join().unwrap()));
    expect_each_once(&collectors, 0..5 * EACH);
    all_written(&daemon, 5 * EACH);
}

#[test]
fn one_byte_and_empty_frames_count_toward_the_queue_limit() {
    const FRAMES: usize = 1_200_000;
    for frame in ["\n", "x\n"] {
        let (daemon, [collector]) = start_with_collectors("queue = '1MiB'");
        collector.freeze();
        let baseline = daemon.rss();
        let sender = send_in_background(daemon.connect("in"), frame.repeat(FRAMES).into());
        wait_until_paused(&daemon, 1);
        // Frames in the kernel's send buffer count as queued too. The kernel doubles its size.
        assert!(
            daemon.upstream("out").frames_queued as usize <= MIB / 16 + 4 * 64 * KIB / frame.len()
        );
        let growth = daemon.peak_rss().saturating_sub(baseline);
        assert!(growth < 12 * MIB, "memory grew by {growth}");
        collector.thaw();
        assert!(sender.join().unwrap());
        collector.expect(frame.repeat(FRAMES));
    }
}

#[test]
fn frames_larger_than_the_queue_pass_one_at_a_time() {
    for balance in ["round_robin", "least_connections", "hash", "all"] {
        let (daemon, [collector]) =
            start_with_collectors(&format!("queue = 100\nbalance = '{balance}'"));
        let lines: String = ["a", "b", "c", "d", "e", "f"]
            .map(|letter| format!("{}\n{letter}\n", letter.repeat(MIB)))
            .concat();
        collector.freeze();
        let sender = send_in_background(daemon.connect("in"), lines.clone().into());
        wait_until_paused(&daemon, 1);
        assert_eq!(daemon.upstream("out").frames_queued, 1);
        collector.thaw();
        assert!(sender.join().unwrap());
        collector.expect(lines);
    }
}

#[test]
fn frames_before_a_corrupt_one_arrive_though_the_queue_is_full() {
    let collector = Collector::start();
    let config = per_frame_config(&list([&collector]), "queue = 100");
    let daemon = Daemon::start(&config.replace("\"line\"", "{ type = 'line', max_frame = 100 }"));
    daemon.connect("in").put(["\n".repeat(5000), "x".repeat(200)].concat());
    daemon.wait_for_closed("in", "oversize", 1);
    all_written(&daemon, 5000);
    collector.expect("\n".repeat(5000));
}

#[test]
fn datagrams_that_find_no_room_are_dropped_whole_and_counted() {
    const DATAGRAMS: usize = 60;
    const LINES: usize = DATAGRAMS * 1000;
    let collector = Collector::start();
    collector.freeze();
    let config = per_frame_config(&list([&collector]), "queue = '128KiB'");
    let daemon = Daemon::start(&config.replace("\"127.0.0.1:0\"", "'udp://127.0.0.1:0'"));
    let (client, address) = (udp_socket(), daemon.socket_address("in"));
    for first in (0..LINES).step_by(1000) {
        client.send_to(&numbered(first..first + 1000), address).unwrap();
        let status = wait_for_received(&daemon, "out", first + 1000);
        assert!(status.bytes_queued as usize <= 128 * KIB);
    }
    collector.thaw();
    let status = wait_until_drained(&daemon, "out", LINES);
    assert!(dropped(&status) > LINES / 2);
    assert_eq!(count(&status.frames_dropped, "queue_full") as usize, dropped(&status));
    wait_for_lines([&collector], status.frames_written as usize);
    assert_eq!(numbers_at([&collector]).len(), status.frames_written as usize);
}
