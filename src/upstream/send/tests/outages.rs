//! A sender whose servers are down, dark, slow or hanging up.

use std::io::ErrorKind;
use std::time::Duration;

use super::fake_io::SocketState;
use super::sender::{OPEN, REFUSING, STALLED, got, open_all, send, start, wait};
use super::worker::Worker;
use super::{Lines, counts, new_pool, options, protocol};
use crate::engine::ChannelId;
use crate::stats::Dropped;
use crate::upstream::send::Source;
use crate::upstream::send::io::Io;
use crate::upstream::send::reconnect::Loss;
use crate::upstream::{Pool, UpstreamOptions};

fn darken(worker: &mut Worker, socket: usize) {
    worker.io.sockets[socket].dark_since = Some(worker.io.now);
}

fn wait_seconds(worker: &mut Worker, seconds: u64) {
    (0..seconds * 4).for_each(|_| wait(worker, 250));
}

fn is_up(pool: &Pool) -> bool {
    pool.members()[0].server.is_up()
}

#[test]
fn while_every_server_is_down_frames_of_any_source_wait_in_order_up_to_the_limit() {
    let balances =
        ["round_robin'", "least_connections'", "hash'", "hash'\nunavailable = 'queue'", "all'"];
    for balance in balances {
        for source in [Source::Stream, Source::Datagram, Source::Mirror] {
            let (pool, mut worker) =
                start(&format!("queue = 72\nbalance = '{balance}"), source, &[REFUSING]);
            ["12", "34"].iter().for_each(|frames| send(&mut worker, frames));
            assert_eq!(
                (worker.is_blocked(0), counts(&pool)),
                (false, (4, 0, 0)),
                "{balance} {source:?}"
            );
            send(&mut worker, "5");
            assert_eq!(worker.is_blocked(0), source == Source::Stream);
            open_all(&mut worker);
            assert_eq!(got(&worker, "a"), if source == Source::Stream { "12345" } else { "1234" });
        }
    }
}

#[test]
fn a_dark_server_is_given_up_at_the_default_timeout_if_another_can_take_over() {
    for (resend, expected, dropped) in [(false, "2456", 2), (true, "241356", 0)] {
        let (pool, mut worker) =
            start(&format!("resend = {resend}"), Source::Stream, &[OPEN, OPEN]);
        darken(&mut worker, 0);
        send(&mut worker, "1234");
        wait_seconds(&mut worker, 29);
        assert!(is_up(&pool));
        wait_seconds(&mut worker, 2);
        send(&mut worker, "56");
        assert_eq!((is_up(&pool), worker.io.sockets[0].state), (false, SocketState::Reset));
        assert_eq!(
            (&*got(&worker, "b"), pool.counters.get(Dropped::Unacknowledged)),
            (expected, dropped)
        );
    }
}

#[test]
fn a_partition_loses_nothing_by_default_when_no_other_server_can_take_over() {
    let cases =
        [("", &[OPEN][..], 1), ("", &[OPEN, OPEN], 2), ("balance = 'all'", &[OPEN, OPEN], 1)];
    for (keys, servers, dark) in cases {
        let (pool, mut worker) = start(keys, Source::Stream, servers);
        (0..dark).for_each(|socket| darken(&mut worker, socket));
        send(&mut worker, "1234");
        wait_seconds(&mut worker, 60);
        assert!(!is_up(&pool) && worker.io.sockets[0].waits_for_ever);
        for socket in &mut worker.io.sockets {
            socket.dark_since = None;
            socket.transmit(usize::MAX, 0);
        }
        wait(&mut worker, 100);
        let (received, written, dropped) = counts(&pool);
        assert_eq!((is_up(&pool), written, dropped), (true, received, 0), "{keys}");
    }
}

#[test]
fn a_timeout_that_is_set_gives_up_a_lone_server_and_off_never_does() {
    for (timeout, dropped) in [("2s", 1), ("off", 0)] {
        let keys = format!("socket.ack_timeout = '{timeout}'\nresend = false");
        let (pool, mut worker) = start(&keys, Source::Stream, &[OPEN]);
        darken(&mut worker, 0);
        send(&mut worker, "1");
        wait_seconds(&mut worker, if dropped == 1 { 3 } else { 60 });
        assert_eq!((counts(&pool).2, is_up(&pool)), (dropped, dropped == 0));
    }
}

#[test]
fn a_removed_server_gets_its_copies_however_slow_it_is() {
    let (pool, mut worker) = start("balance = 'all'", Source::Stream, &[OPEN, STALLED]);
    ["1", "23"].iter().for_each(|frames| send(&mut worker, frames));
    pool.configure(&options("a", "balance = 'all'"), None);
    wait_seconds(&mut worker, 600);
    open_all(&mut worker);
    assert_eq!((&*got(&worker, "b"), worker.io.sockets[1].state), ("123", SocketState::Closed));
}

#[test]
fn a_connection_from_before_an_outage_is_replaced_after_it() {
    let (pool, mut worker) = start("health = { fall = 1, rise = 1 }", Source::Stream, &[OPEN]);
    let server = &pool.members()[0].server;
    pool.note_check(server, &Err(ErrorKind::TimedOut.into()));
    pool.note_check(server, &Ok(String::new()));
    send(&mut worker, "1");
    open_all(&mut worker);
    let written: Vec<_> = worker.io.sockets.iter().map(|it| (it.state, &*it.written)).collect();
    assert_eq!(written, [(SocketState::Closed, &b""[..]), (SocketState::Open, b"1\n")]);
}

#[test]
fn a_server_that_hangs_up_unread_gets_no_frames_until_a_connection_has_lasted() {
    let (pool, mut worker) = start("health = { rise = 1 }", Source::Stream, &[OPEN, OPEN]);
    let server = &pool.members()[0].server;
    let mut socket = 0;
    send(&mut worker, "0");
    for loss in [Loss::ServerReset, Loss::ServerClosed, Loss::ServerClosed] {
        wait(&mut worker, 100);
        worker.reset(socket, loss);
        worker.settle();
        wait(&mut worker, 2000);
        worker.finish_connect(0, OPEN);
        socket = worker.io.sockets.len() - 1;
        pool.note_check(server, &Ok(String::new()));
        send(&mut worker, "12");
        assert_eq!((is_up(&pool), &*got(&worker, "a")), (false, "0"));
    }
    wait(&mut worker, 1100);
    pool.note_check(server, &Ok(String::new()));
    send(&mut worker, "34");
    assert_eq!((is_up(&pool), got(&worker, "a").len()), (true, 2));
}

#[test]
fn one_reset_of_a_connection_that_had_lasted_does_not_count_against_the_server() {
    let (pool, mut worker) = start("", Source::Stream, &[OPEN]);
    wait_seconds(&mut worker, 3);
    worker.reset(0, Loss::ServerReset);
    send(&mut worker, "1");
    open_all(&mut worker);
    assert_eq!((is_up(&pool), &*got(&worker, "a")), (true, "1"));
}

#[test]
fn resets_of_connections_that_carried_no_frame_do_not_count_against_the_server() {
    let (pool, mut worker) = start("", Source::Stream, &[OPEN, OPEN]);
    worker.reset(0, Loss::ServerReset);
    worker.settle();
    assert!(is_up(&pool));
}

#[test]
fn a_lone_server_that_limits_the_age_of_its_connections_still_gets_every_frame() {
    let (pool, mut worker) = start("", Source::Stream, &[OPEN]);
    for socket in 0..10 {
        send(&mut worker, &socket.to_string());
        wait_seconds(&mut worker, 1);
        worker.reset(socket, Loss::ServerReset);
        wait_seconds(&mut worker, 3);
        worker.finish_connect(0, OPEN);
    }
    assert_eq!((&*got(&worker, "a"), counts(&pool)), ("0123456789", (10, 10, 0)));
}

#[test]
fn a_backlog_keeps_its_order_when_the_lone_server_fails_again() {
    let (_, mut worker) = start("queue = 72", Source::Stream, &[REFUSING]);
    send(&mut worker, "1234");
    worker.send(0, &Lines::new(["5", "6"]));
    worker.close_client(0);
    wait(&mut worker, 100);
    worker.finish_connect(0, STALLED);
    worker.settle();
    worker.reset(0, Loss::Local);
    wait_seconds(&mut worker, 1);
    open_all(&mut worker);
    assert_eq!(got(&worker, "a"), "123456");
}

#[test]
fn a_mirror_does_not_wait_for_a_server_that_accepts_but_fails_its_checks() {
    let (pool, mut worker) = start("health = { fall = 1 }", Source::Mirror, &[OPEN]);
    pool.note_check(&pool.members()[0].server, &Err(ErrorKind::TimedOut.into()));
    send(&mut worker, "1");
    worker.close_client(0);
    worker.with_sender(|sender, io| sender.set_retiring(io, true));
    worker.settle();
    assert_eq!((worker.is_closed(), pool.counters.get(Dropped::NoServer)), (true, 1));
}

#[test]
fn a_udp_server_is_tried_with_one_datagram_which_is_kept_if_it_is_refused() {
    let options: UpstreamOptions = toml::from_str("servers = 'udp://127.0.0.1:9'").unwrap();
    let pool = new_pool(&options);
    let mut worker = Worker::new(&pool, &protocol("line"));
    worker.add_client(Source::Datagram);
    send(&mut worker, "123");
    for socket in 0..5 {
        worker.finish_connect(0, OPEN);
        worker.settle();
        assert_eq!(worker.io.sockets[socket].written, b"1");
        let (link, end) =
            (worker.io.sockets[socket].link, worker.io.progress(ChannelId::numbered(socket)));
        let error = ErrorKind::ConnectionRefused.into();
        worker.with_sender(|sender, io| sender.link_lost(io, link, end, Loss::Error(&error)));
        worker.settle();
        worker.io.advance(Duration::from_secs(2));
        worker.settle();
    }
    worker.finish_connect(0, OPEN);
    wait_seconds(&mut worker, 1);
    assert_eq!((&*worker.io.sockets[5].written, counts(&pool)), (&b"123"[..], (3, 3, 0)));
}
