//! The persistent connections to servers: replies, and an upstream's own handlers.

use std::thread;
use std::time::{Duration, Instant};

use super::collector::{Collector, wait_for_lines};
use super::numbered::{expect_each_once, numbered, numbers_at, numbers_in};
use super::traffic::*;
use super::{list, per_frame_config, start_with_collectors};
use crate::support::{Daemon, MIB, Server, count, random_bytes, wait_until};

#[test]
fn replies_are_dropped_whatever_they_hold() {
    for pipeline in ["", "pipeline = [{ type = 'line', max_frame = 10 }]"] {
        let server = Server::tcp();
        let daemon = Daemon::start(&per_frame_config(&format!("'{}'", server.address()), pipeline));
        let client = daemon.connect("in");
        client.put("first\n");
        let connection = server.accept();
        connection.expect("first\n");
        connection.put(random_bytes(1, MIB));
        connection.put(vec![b'x'; 3 * MIB]);
        wait_until("the replies to be read", || {
            daemon.upstream("out").reply_bytes_discarded == 4 * MIB as u64
        });
        client.put("second\n");
        connection.expect("second\n");
        client.finish();
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn connections_open_with_the_first_client_and_outlive_it() {
    let collector = Collector::start();
    let config = per_frame_config(&list([&collector]), "");
    let daemon = Daemon::start(&config.replace("worker_threads = 2", "worker_threads = 1"));
    assert_eq!(daemon.upstream("out").servers[0].connections_total, 0);
    for number in 0..20 {
        daemon.connect("in").put(numbered(number..number + 1));
        daemon.wait_for_closed("in", "client_closed", number as u64 + 1);
    }
    collector.expect(numbered(0..20));
    assert_eq!((collector.server.accepted(), collector.server.open()), (1, 1));
}

#[test]
fn logging_shows_what_is_written_to_a_server() {
    let (daemon, [collector]) = start_with_collectors(
        "pipeline = [{ type = 'line', ending = 'crlf' }, { type = 'logging', payload = 'text' }]",
    );
    daemon.connect("in").put("remarkable\n");
    collector.expect("remarkable\r\n");
    daemon.wait_for_log(&["remarkable", collector.address()]);
}

#[test]
fn heartbeats_come_between_frames_and_are_not_counted_as_frames() {
    let (daemon, [collector]) = start_with_collectors(
        "pipeline = ['line', { type = 'idle', write = '20ms', heartbeat = 'PING' }]",
    );
    let client = daemon.connect("in");
    wait_until("heartbeats", || collector.line_count() >= 2);
    // The stall leaves a frame half written for many heartbeat intervals.
    collector.freeze();
    let sender = send_in_background(client, numbered(0..200_000));
    wait_until_paused(&daemon, 1);
    collector.thaw();
    assert!(sender.join().unwrap());
    all_written(&daemon, 200_000);
    let written = daemon.upstream("out").servers[0].bytes_sent as usize;
    wait_until("a heartbeat after the frames", || collector.bytes().len() > written);
    let text = String::from_utf8(collector.bytes()).unwrap();
    let frames: String = text.split_inclusive('\n').filter(|&line| line != "PING\n").collect();
    assert!(numbers_in(frames.as_bytes()).into_iter().eq(0..200_000));
}

#[test]
fn a_server_that_falls_silent_is_reconnected_and_one_that_replies_is_not() {
    let server = Server::tcp();
    let pipeline = "pipeline = ['line', { type = 'idle', read = '2s' }]";
    let daemon = Daemon::start(&per_frame_config(&format!("'{}'", server.address()), pipeline));
    let client = daemon.connect("in");
    let (connection, began) = (server.accept(), Instant::now());
    while began.elapsed().as_millis() < 2500 {
        connection.put("alive\n");
        client.put("frame\n");
        connection.expect("frame\n");
        thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(connection.rest(), b"");
    let second = server.accept();
    client.put("again\n");
    second.expect("again\n");
}

#[test]
fn a_throttled_connection_delivers_everything_no_faster_than_its_rate() {
    let (daemon, collectors) =
        start_with_collectors::<1>("pipeline = ['line', { type = 'throttle', write = '200KiB' }]");
    let began = Instant::now();
    daemon.connect("in").put(numbered(0..15_000));
    expect_each_once(&collectors, 0..15_000);
    assert!(began.elapsed().as_millis() >= 1000, "450KiB took {:?}", began.elapsed());
    all_written(&daemon, 15_000);
}

#[test]
fn a_server_that_keeps_hanging_up_gets_no_frame_twice() {
    let (daemon, mut collectors) = start_with_collectors::<2>("");
    let load = Load::start(daemon.connect("in"));
    for _ in 0..4 {
        let before = collectors[0].line_count();
        wait_until("traffic", || collectors[0].line_count() > before + 500);
        collectors[0].server.stop();
        collectors[0].wait_until_closed();
        collectors[0].server.restart();
    }
    let status = wait_until_drained(&daemon, "out", load.stop());
    let unacknowledged = count(&status.frames_dropped, "unacknowledged");
    assert_eq!(dropped(&status) as u64, unacknowledged);
    wait_for_lines([&collectors[1]], status.servers[1].frames_written as usize);
    assert!(numbers_at(&collectors).len() as u64 <= status.frames_written + unacknowledged);
}
