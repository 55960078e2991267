//! Servers that are down, slow or dark, and restarts meanwhile.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::frames::collector::wait_for_lines;
use crate::frames::numbered::{expect_each_once, numbers_in};
use crate::frames::traffic::{Load, all_written, next_datagram, udp_socket, wait_for_received};
use crate::support::{MIB, wait_until};

#[test]
fn a_million_lines_arrive_in_order_and_once_after_a_restart() {
    const LINES: usize = 1_000_000;
    let (state, mut collector, lines) = (State::new(), down(), long_lines(0..LINES));
    let mut first = state.start(&config([&collector], ""));
    send(&first, &lines);
    assert!(first.peak_rss() < 80 * MIB, "{}", first.peak_rss());
    first.stop();
    for file in fs::read_dir(state.folder()).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    let second = state.start(&config([&collector], ""));
    let (status, spool) = (second.upstream("out"), spool_of(&second));
    let counts =
        [status.frames_received, status.frames_queued, spool.frames, spool.frames_recovered];
    assert_eq!((counts, spool.bytes), ([LINES as u64; 4], state.size()));
    assert!(spool.oldest_age_seconds > 0.0);
    collector.server.restart();
    collector.expect(&lines);
    all_written(&second, LINES);
    assert!(second.peak_rss() < 80 * MIB, "{}", second.peak_rss());
    assert_eq!(wait_for_spooled(&second, 0).oldest_age_seconds, 0.0);
    wait_until("the space to be given back", || state.segments().is_empty());
}

#[test]
fn while_servers_keep_up_nothing_touches_the_disk() {
    let (state, collectors) = (State::new(), Collector::several::<2>());
    let mut daemon = state.start(&config(&collectors, "spool = { size = '1MiB', sync = '1m' }"));
    let client = daemon.connect("in");
    wait_until("the links", || {
        daemon.upstream("out").servers.iter().all(|server| server.connections_total == 1)
    });
    let modified = || state.folder().metadata().unwrap().modified().unwrap();
    let before = modified();
    client.put(numbered(0..50_000));
    expect_each_once(&collectors, 0..50_000);
    daemon.stop();
    assert_eq!(modified(), before);
}

#[test]
fn a_slow_server_pauses_nobody_and_each_client_keeps_its_order_on_one_connection() {
    const LINES: usize = 300_000;
    let (state, collector) = (State::new(), Collector::start());
    collector.freeze();
    let daemon = state.start(&config([&collector], "queue = '256KiB'"));
    let clients = [0, 1].map(|_| daemon.connect("in"));
    clients[0].put(numbered(0..LINES));
    clients[1].put(numbered(LINES..2 * LINES));
    wait_until("most to be spooled", || spool_of(&daemon).frames > LINES as u64);
    collector.thaw();
    wait_for_lines([&collector], 2 * LINES);
    let mut streams = collector.streams();
    streams.sort();
    assert!(streams == [numbered(0..LINES), numbered(LINES..2 * LINES)]);
}

#[test]
fn a_backlog_ends_under_load() {
    let (state, mut collector) = (State::new(), down());
    let daemon = state.start(&config([&collector], ""));
    let load = Load::start(daemon.connect("in"));
    wait_until("a backlog", || spool_of(&daemon).frames > 20_000);
    collector.server.restart();
    wait_until("the files to go", || state.segments().is_empty());
    collector.expect(numbered(0..load.stop()));
}

#[test]
fn frames_in_memory_go_in_front_of_the_spooled_ones_when_their_server_is_lost() {
    const LINES: usize = 200_000;
    let (state, collector) = (State::new(), Collector::start());
    let keys = "queue = '256KiB'\nsocket.ack_timeout = '300ms'";
    let daemon = state.start(&config([&collector], keys));
    let client = daemon.connect("in");
    client.put(numbered(0..10));
    all_written(&daemon, 10);
    collector.server.set_dark(true);
    client.put(numbered(10..LINES));
    wait_for_spooled(&daemon, LINES - 10);
    collector.server.set_dark(false);
    collector.expect(numbered(0..LINES));
}

#[test]
fn a_stop_keeps_what_a_dark_server_has_not_acknowledged() {
    let (state, collectors) = (State::new(), Collector::several::<2>());
    let config = config(&collectors, "queue = '256KiB'");
    let mut first = state.start(&config);
    let client = first.connect("in");
    client.put(numbered(0..10));
    all_written(&first, 10);
    wait_until("both links", || collectors.iter().all(|it| it.server.open() == 1));
    collectors.iter().for_each(|collector| collector.server.set_dark(true));
    client.put(numbered(10..100_000));
    wait_for_received(&first, "out", 100_000);
    first.stop();
    assert_eq!(first.log_lines(&["dropped"]), [""; 0]);

    collectors.iter().for_each(|collector| collector.server.set_dark(false));
    let _second = state.start(&config);
    expect_each_once(&collectors, 0..100_000);
    assert!(collectors.iter().all(|it| numbers_in(&it.bytes()).is_sorted()));
}

#[test]
fn stops_in_the_middle_of_a_drain_lose_nothing_and_repeat_only_the_unacknowledged() {
    const LINES: usize = 300_000;
    let (state, mut collector) = (State::new(), down());
    let config = config([&collector], "");
    state.fill(&config, 0..LINES);
    collector.server.restart();
    for round in 1..=3 {
        collector.freeze();
        let mut daemon = state.start(&config);
        wait_until("the drain to begin", || daemon.upstream("out").frames_written > 0);
        daemon.stop();
        collector.thaw();
        wait_until("the end", || {
            collector.server.accepted() == round && collector.server.open() == 0
        });
    }
    let daemon = state.start(&config);
    wait_for_spooled(&daemon, 0);
    wait_until("the last line", || collector.bytes().ends_with(&numbered(LINES - 1..LINES)));
    let mut next = 0;
    for numbers in collector.streams().iter().map(|stream| numbers_in(stream)) {
        // The kernel's send buffer is 128 KiB.
        assert!((0..5000).contains(&(next - numbers[0] as isize)), "{next} {}", numbers[0]);
        assert!(numbers.iter().copied().eq(numbers[0]..numbers[0] + numbers.len()));
        next = (numbers[0] + numbers.len()) as isize;
    }
}

#[test]
fn new_frames_queue_behind_those_of_earlier_runs() {
    let (state, mut collectors) = (State::new(), [down(), down()]);
    let config = config(&collectors, "");
    state.fill(&config, 0..50_000);
    state.fill(&config, 50_000..100_000);
    let daemon = state.start(&config);
    send(&daemon, numbered(100_000..150_000));
    collectors[1].server.restart();
    collectors[1].expect(numbered(0..150_000));
}

#[test]
fn datagrams_are_spooled_past_the_queue() {
    let (state, mut collector, socket) = (State::new(), down(), udp_socket());
    let daemon = state.start(&config([&collector], "queue = '1KiB'"));
    let address = daemon.listener("in").addresses[1].replace("udp://", "");
    for round in 0..40 {
        socket.send_to(&numbered(round * 100..round * 100 + 100), &address).unwrap();
        wait_for_received(&daemon, "out", round * 100 + 100);
    }
    wait_for_spooled(&daemon, 4000);
    collector.server.restart();
    collector.expect(numbered(0..4000));
}

#[test]
fn a_spool_drains_to_unix_and_udp_servers() {
    let (state, collector, socket) = (State::new(), down(), udp_socket());
    let config = config([&collector], "").replace("socket.send_buffer = '64KiB'", "");
    state.fill(&config, 0..50);
    let udp = format!("udp://{}", socket.local_addr().unwrap());
    let mut daemon = state.start(&config.replace(collector.address(), &udp));
    for number in 0..50 {
        assert_eq!(next_datagram(&socket), numbered(number..number + 1).trim_ascii_end());
    }
    all_written(&daemon, 50);
    daemon.stop();

    state.fill(&config, 50..100);
    let server = crate::support::Server::unix();
    let daemon = state.start(&config.replace(collector.address(), server.address()));
    server.accept().expect(numbered(50..100));
    all_written(&daemon, 50);
}

#[test]
fn a_mirrors_copies_are_spooled_too() {
    let (state, mut collector) = (State::new(), down());
    let config = config([&collector], "queue = '1KiB'")
        .replace("'forward'", "'mirror'")
        .replace("'frame' }", "'frame' }, 'discard'");
    state.fill(&config, 0..50_000);
    collector.server.restart();
    let _daemon = state.start(&config);
    collector.expect(numbered(0..50_000));
}

#[test]
fn a_udp_server_gets_a_backlog_at_a_pace_that_it_can_take() {
    let (state, collector, socket) = (State::new(), down(), udp_socket());
    let config = config([&collector], "").replace("socket.send_buffer = '64KiB'", "");
    state.fill(&config, 0..5000);
    let udp = format!("udp://{}", socket.local_addr().unwrap());
    let started = std::time::Instant::now();
    all_written(&state.start(&config.replace(collector.address(), &udp)), 5000);
    assert!(started.elapsed().as_millis() >= 400);
}

#[test]
fn the_oldest_frame_does_not_get_younger_when_its_server_is_lost() {
    let (state, mut collector) = (State::new(), Collector::start());
    collector.freeze();
    let daemon = state.start(&config([&collector], "queue = '256KiB'"));
    send(&daemon, numbered(0..100_000));
    wait_until("some age", || spool_of(&daemon).oldest_age_seconds > 1.0);
    let before = spool_of(&daemon).frames;
    collector.server.stop();
    wait_until("the frames from memory", || spool_of(&daemon).frames > before);
    assert!(spool_of(&daemon).oldest_age_seconds > 1.0);
}
