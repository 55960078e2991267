//! `when_full`, and replicas that find a queue full.

use super::sender::{OPEN, REFUSING, STALLED, got, open_all, send, start, wait};
use super::worker::Worker;
use super::{Lines, counts, new_pool, options, protocol};
use crate::stats::Dropped;
use crate::upstream::send::reconnect::Loss;
use crate::upstream::send::{Producers, Source};

const BALANCES: [&str; 5] =
    ["round_robin'", "least_connections'", "hash'", "hash'\nunavailable = 'queue'", "all'"];
const SHARDED: &str = "balance = 'hash'\nkey = { length = 1 }";

fn keys_of(server: &str) -> String {
    let (_, mut worker) = start(SHARDED, Source::Stream, &[OPEN, OPEN]);
    send(&mut worker, "abcdefghijklmnopqrstuvwxyz");
    got(&worker, server)[..8].into()
}

#[test]
fn a_full_queue_drops_the_newest_or_the_oldest_of_any_source_and_pauses_none() {
    for (policy, reason, kept) in
        [("drop_newest", Dropped::QueueFull, "1234"), ("drop_oldest", Dropped::Evicted, "6789")]
    {
        for balance in BALANCES {
            for source in [Source::Stream, Source::Datagram, Source::Mirror] {
                let keys = format!("queue = 72\nwhen_full = '{policy}'\nbalance = '{balance}");
                let (pool, mut worker) = start(&keys, source, &[REFUSING]);
                ["12", "345678", "9"].iter().for_each(|frames| send(&mut worker, frames));
                assert_eq!((worker.is_blocked(0), pool.counters.get(reason)), (false, 5), "{keys}");
                open_all(&mut worker);
                assert_eq!((&*got(&worker, "a"), counts(&pool)), (kept, (9, 4, 5)), "{keys}");
            }
        }
    }
}

#[test]
fn nothing_is_dropped_that_a_server_would_take_at_once() {
    for policy in ["drop_newest", "drop_oldest"] {
        for balance in BALANCES {
            let keys = format!("queue = 36\nwhen_full = '{policy}'\nbalance = '{balance}");
            let (_, mut worker) = start(&keys, Source::Stream, &[OPEN]);
            send(&mut worker, "123456789");
            assert_eq!(got(&worker, "a"), "123456789", "{keys}");
        }
    }
}

#[test]
fn the_oldest_frames_go_whichever_worker_holds_them() {
    for balance in BALANCES {
        let keys = format!("queue = 72\nwhen_full = 'drop_oldest'\nbalance = '{balance}");
        let (pool, mut first) = start(&keys, Source::Stream, &[REFUSING]);
        let mut second = Worker::new(&pool, &protocol("line"));
        second.add_client(Source::Stream);
        second.settle();
        second.finish_connect(0, REFUSING);
        send(&mut first, "1234");
        ["5", "6", "7"].iter().for_each(|frames| send(&mut second, frames));
        wait(&mut first, 100);
        [&mut first, &mut second].into_iter().for_each(open_all);
        assert_eq!([got(&first, "a"), got(&second, "a")], ["4", "567"], "{keys}");
    }
}

#[test]
fn only_the_keys_of_the_full_server_are_dropped() {
    let (of_a, of_b) = (keys_of("a"), keys_of("b"));
    let mixed: String = of_a.chars().zip(of_b.chars()).flat_map(<[char; 2]>::from).collect();
    for (policy, kept) in [("drop_newest", &of_a[..2]), ("drop_oldest", &of_a[6..])] {
        let keys = format!("queue = 36\nwhen_full = '{policy}'\nunavailable = 'queue'\n{SHARDED}");
        let (_, mut worker) = start(&keys, Source::Stream, &[REFUSING, OPEN]);
        send(&mut worker, &mixed);
        open_all(&mut worker);
        assert_eq!([&got(&worker, "a"), &got(&worker, "b")], [kept, &of_b], "{policy}");
    }
}

#[test]
fn a_backlog_behind_a_stalled_server_does_not_cost_the_frames_of_the_others() {
    let (of_a, of_b) = (keys_of("a"), keys_of("b"));
    let keys = format!("queue = 72\nwhen_full = 'drop_oldest'\n{SHARDED}");
    let (_, mut worker) = start(&keys, Source::Stream, &[REFUSING, REFUSING]);
    send(&mut worker, &of_a);
    wait(&mut worker, 100);
    [STALLED, OPEN].into_iter().for_each(|window| worker.finish_connect(0, window));
    worker.settle();
    (0..3).for_each(|_| send(&mut worker, &format!("{of_a}{of_b}")));
    assert_eq!(got(&worker, "b"), of_b.repeat(3));
}

#[test]
fn a_queue_that_drops_leaves_half_of_the_buffer_limit_alone() {
    for (policy, kept) in [("drop_newest", "1234"), ("drop_oldest", "789")] {
        for balance in BALANCES {
            let keys = format!("when_full = '{policy}'\nbalance = '{balance}");
            let (_, mut worker) = start(&keys, Source::Stream, &[REFUSING]);
            worker.io.budget = 120;
            ["1", "2", "3", "4", "5", "6", "7", "8", "9"]
                .iter()
                .for_each(|frame| send(&mut worker, frame));
            assert!(!worker.is_blocked(0), "{keys}");
            open_all(&mut worker);
            assert_eq!(got(&worker, "a"), kept, "{keys}");
        }
    }
}

#[test]
fn a_burst_waits_briefly_for_the_first_connection() {
    for balance in BALANCES {
        for (is_slow, expected) in [(false, "12345"), (true, "12")] {
            let keys = format!("queue = 36\nwhen_full = 'drop_newest'\nbalance = '{balance}");
            let mut worker = Worker::new(&new_pool(&options("a", &keys)), &protocol("line"));
            worker.add_client(Source::Stream);
            send(&mut worker, "12345");
            (0..if is_slow { 2 } else { 0 }).for_each(|_| wait(&mut worker, 100));
            assert_eq!(worker.is_blocked(0), !is_slow, "{keys}");
            open_all(&mut worker);
            assert_eq!(got(&worker, "a"), expected, "{keys}");
        }
    }
}

#[test]
fn a_client_that_is_routed_elsewhere_loses_none_of_its_refused_frames() {
    let (_, mut worker) = start("queue = 18", Source::Stream, &[STALLED]);
    for frames in [["1", "2", "3"], ["4", "5", "6"], ["7", "8", "9"]] {
        let (client, mut producers) = (worker.add_routing_client(), Producers::default());
        worker.route(&mut producers, client, &Lines::new(frames));
        producers.retain(&mut worker.io, |_| false);
    }
    open_all(&mut worker);
    assert_eq!(got(&worker, "a"), "123456789");
}

#[test]
fn a_reload_that_allows_dropping_frees_a_paused_client() {
    let (pool, mut worker) = start("queue = 36", Source::Stream, &[REFUSING]);
    send(&mut worker, "1234");
    assert!(worker.is_blocked(0));
    pool.configure(&options("a", "queue = 36\nwhen_full = 'drop_oldest'"), None);
    worker.io.is_wake_due = true;
    worker.settle();
    assert!(!worker.is_blocked(0));
    open_all(&mut worker);
    assert_eq!(got(&worker, "a"), "34");
}

#[test]
fn a_replica_that_is_down_pauses_the_client_only_once_its_queue_is_full() {
    let keys = format!("queue = 54\nreplicas = 2\nunavailable = 'queue'\n{SHARDED}");
    let (pool, mut worker) = start(&keys, Source::Stream, &[REFUSING, OPEN]);
    send(&mut worker, "12345");
    assert_eq!((worker.is_blocked(0), &*got(&worker, "b")), (true, "123"));
    open_all(&mut worker);
    assert_eq!([got(&worker, "a"), got(&worker, "b")], ["12345"; 2]);
    assert_eq!(counts(&pool), (10, 10, 0));
}

#[test]
fn a_dead_servers_copies_go_to_the_new_server_of_its_name() {
    let keys = format!("replicas = 2\nunavailable = 'queue'\n{SHARDED}");
    let (pool, mut worker) = start(&keys, Source::Stream, &[OPEN, OPEN]);
    worker.reset(0, Loss::ServerClosed);
    worker.settle();
    worker.send(0, &Lines::new(["1", "2"]));
    let mut moved = options("ab", &keys);
    moved.servers.0[0].address = "127.0.0.1:9".parse().unwrap();
    pool.configure(&moved, None);
    worker.settle();
    send(&mut worker, "3");
    open_all(&mut worker);
    assert_eq!([got(&worker, "a"), got(&worker, "b")], ["123"; 2]);
}
