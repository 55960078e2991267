//! A destination that takes no frames: what its queue holds, and what `when_full` does then.

use std::ops::Range;

use super::collector::{Collector, wait_for_lines};
use super::numbered::{expect_each_once, numbered, numbers_at};
use super::traffic::{dropped, send_in_background, udp_socket};
use super::traffic::{wait_for_received, wait_until_drained, wait_until_paused};
use super::{routed_config, start_routed};
use crate::support::{Daemon, KIB, count, wait_until};

const QUEUE: &str = "queue = '64KiB'";
/// How many of [`even_lines`] fill the queue, in which a frame costs 16 bytes more.
const CAPACITY: usize = 64 * KIB / (16 + 16);
/// More numbered lines than fit in the sockets and the queues together.
const FLOOD: usize = 60_000;

/// Lines of 16 bytes, so that a later one never fits where an earlier one did not.
fn even_lines(numbers: Range<usize>) -> String {
    numbers.map(|number| format!("{number:015}\n")).collect()
}

/// Every frame is for `a`, which is down and has `when_full`, and for `b`, which is well.
struct Outage {
    daemon: Daemon,
    dead: Collector,
    /// None under plain `forward`.
    well: Option<Collector>,
    sent: usize,
}

impl Outage {
    fn start(when_full: &str, edit: impl Fn(String) -> String) -> Self {
        let [mut dead, well] = Collector::several();
        dead.server.stop();
        let config = routed_config("{ to = ['a', 'b'] }", [&dead, &well], "")
            .replace("[upstream.a]", &format!("[upstream.a]\n{QUEUE}\nwhen_full = '{when_full}'"));
        let config = edit(config);
        let well = config.contains("'b'").then_some(well);
        Self { daemon: Daemon::start(&config), dead, well, sent: 0 }
    }

    /// Under `route`, and under plain `forward`.
    fn both_ways(when_full: &str) -> [Self; 2] {
        let forward = |config: String| {
            let config = config.replace("type = 'route'", "type = 'forward'");
            config.replace("routes = [\n{ to = ['a', 'b'] }\n]", "to = 'a'")
        };
        [Self::start(when_full, |config| config), Self::start(when_full, forward)]
    }

    /// Sends the next lines from a new client, and expects `b` to get them all.
    #[track_caller]
    fn send(&mut self, lines: usize) {
        self.daemon.connect("in").put(even_lines(self.sent..self.sent + lines));
        self.expect_received(lines);
    }

    #[track_caller]
    fn expect_received(&mut self, lines: usize) {
        self.sent += lines;
        wait_for_received(&self.daemon, "a", self.sent);
        if let Some(well) = &self.well {
            wait_for_lines([well], self.sent);
        }
    }

    /// Brings `a` back, expects all its losses to be counted as `reason`, and returns what it got.
    #[track_caller]
    fn recover(&mut self, reason: &str) -> Vec<usize> {
        wait_until("the counters to explain each frame", || {
            let status = self.daemon.upstream("a");
            status.frames_queued as usize + dropped(&status) == self.sent
        });
        self.dead.server.restart();
        let status = wait_until_drained(&self.daemon, "a", self.sent);
        assert_eq!(count(&status.frames_dropped, reason) as usize, dropped(&status), "{status:?}");
        wait_for_lines([&self.dead], status.frames_written as usize);
        let mut kept = Vec::from_iter(self.dead.lines().iter().map(|line| line.parse().unwrap()));
        kept.sort();
        kept
    }
}

/// Frames that have no server wait in a second queue of the same size.
#[track_caller]
fn assert_a_queues_worth(kept: &[usize]) {
    assert!((CAPACITY * 3 / 4..=2 * CAPACITY + 4).contains(&kept.len()), "{} kept", kept.len());
}

#[track_caller]
fn assert_range(kept: &[usize], expected: Range<usize>) {
    let runs = kept.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1);
    assert_eq!(Vec::from_iter(runs), [expected]);
}

#[test]
fn nothing_is_held_up_or_lost_while_the_queue_has_room() {
    for when_full in ["pause", "drop_newest", "drop_oldest"] {
        let mut outage = Outage::start(when_full, |config| config);
        (0..3).for_each(|_| outage.send(CAPACITY / 4));
        assert_range(&outage.recover("none"), 0..outage.sent);
    }
}

#[test]
fn pause_holds_the_client_at_a_full_queue_and_loses_nothing() {
    for mut outage in Outage::both_ways("pause") {
        let sender = send_in_background(outage.daemon.connect("in"), numbered(0..FLOOD));
        wait_until_paused(&outage.daemon, 1);
        let status = outage.daemon.upstream("a");
        assert!((32 * KIB..=128 * KIB).contains(&(status.bytes_queued as usize)), "{status:?}");
        if let Some(well) = &outage.well {
            wait_until("b to get as much", || well.line_count() >= status.frames_queued as usize);
            assert!(well.line_count() < FLOOD / 2);
        }
        outage.dead.server.restart();
        assert!(sender.join().unwrap());
        for collector in outage.well.iter().chain([&outage.dead]) {
            collector.expect(numbered(0..FLOOD));
        }
        assert_eq!(dropped(&wait_until_drained(&outage.daemon, "a", FLOOD)), 0);
    }
}

#[test]
fn a_udp_client_cannot_pause_so_only_the_full_destination_misses_frames() {
    let mut outage =
        Outage::start("pause", |config| config.replace("'127.0.0.1:0'", "'udp://127.0.0.1:0'"));
    let (client, address) = (udp_socket(), outage.daemon.socket_address("in"));
    while outage.sent < 5 * CAPACITY {
        client.send_to(even_lines(outage.sent..outage.sent + 500).as_bytes(), address).unwrap();
        outage.expect_received(500);
    }
    assert_a_queues_worth(&outage.recover("no_server"));
}

#[test]
fn drop_newest_keeps_the_first_frames() {
    for mut outage in Outage::both_ways("drop_newest") {
        outage.send(10 * CAPACITY);
        let kept = outage.recover("queue_full");
        assert_a_queues_worth(&kept);
        assert_range(&kept, 0..kept.len());
    }
}

/// The first worker's frames move to the second queue when its connect fails. That leaves the
/// server's own queue to a later worker, but only once.
#[test]
fn drop_newest_keeps_no_more_for_having_more_workers() {
    let mut outage = Outage::start("drop_newest", |config| {
        config.replace("worker_threads = 2", "worker_threads = 4")
    });
    (0..8).for_each(|_| outage.send(3 * CAPACITY));
    let kept = outage.recover("queue_full");
    assert_a_queues_worth(&kept);
    assert_range(&kept[..CAPACITY], 0..CAPACITY);
}

#[test]
fn drop_oldest_keeps_the_last_frames() {
    for mut outage in Outage::both_ways("drop_oldest") {
        outage.send(10 * CAPACITY);
        let kept = outage.recover("evicted");
        assert_a_queues_worth(&kept);
        assert_range(&kept, outage.sent - kept.len()..outage.sent);
    }
}

/// Clients go to the workers in turn, so each finds the queue full of another worker's frames.
#[test]
fn drop_oldest_keeps_the_last_frames_of_clients_on_different_workers() {
    for (clients, each) in [(2, 3 * CAPACITY), (5, CAPACITY), (14, CAPACITY / 3)] {
        let mut outage = Outage::start("drop_oldest", |config| config);
        (0..clients).for_each(|_| outage.send(each));
        let kept = outage.recover("evicted");
        assert!(outage.dead.streams().len() > 1, "one worker had all the clients");
        assert_a_queues_worth(&kept);
        assert_range(&kept, outage.sent - kept.len()..outage.sent);
    }
}

#[test]
fn a_destination_that_stops_reading_drops_whole_frames_and_holds_up_no_other() {
    for (when_full, reason) in [("drop_newest", "queue_full"), ("drop_oldest", "evicted")] {
        let Outage { daemon, dead: mut slow, well, .. } = Outage::start(when_full, |config| config);
        slow.freeze();
        slow.server.restart();
        daemon.connect("in").put(numbered(0..FLOOD));
        expect_each_once(&well, 0..FLOOD);
        slow.thaw();
        let status = wait_until_drained(&daemon, "a", FLOOD);
        assert!(dropped(&status) > 0);
        assert_eq!(count(&status.frames_dropped, reason) as usize, dropped(&status));
        wait_for_lines([&slow], status.frames_written as usize);
        let kept = numbers_at([&slow]);
        let surely_kept = if when_full == "drop_newest" { 0..500 } else { FLOOD - 500..FLOOD };
        assert!(surely_kept.into_iter().all(|number| kept.binary_search(&number).is_ok()));
    }
}

#[test]
fn a_client_of_two_full_destinations_stays_paused_until_both_have_room() {
    for (first, second) in [(0, 1), (1, 0)] {
        let (daemon, mut collectors) = start_routed::<2>("{ to = ['a', 'b'] }", QUEUE);
        collectors.iter_mut().for_each(|collector| collector.server.stop());
        let upstream = |index: usize| daemon.upstream(["a", "b"][index]);
        let sender = send_in_background(daemon.connect("in"), numbered(0..FLOOD));
        wait_until_paused(&daemon, 1);
        let read = daemon.listener("in").bytes_in;

        collectors[first].server.restart();
        wait_until("the first queue to empty", || upstream(first).frames_queued == 0);
        wait_until_paused(&daemon, 1);
        assert_eq!(daemon.listener("in").bytes_in, read, "the client was read again");
        assert!(upstream(second).bytes_queued as usize <= 128 * KIB, "{:?}", upstream(second));

        collectors[second].server.restart();
        assert!(sender.join().unwrap());
        collectors.iter().for_each(|collector| collector.expect(numbered(0..FLOOD)));
        for name in ["a", "b"] {
            assert_eq!(dropped(&wait_until_drained(&daemon, name, FLOOD)), 0);
        }
    }
}
