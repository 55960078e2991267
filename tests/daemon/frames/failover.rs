//! Servers that go away and come back.

use pipewright::daemon::admin::report::ServerState::{Down, Up};

use super::collector::{Collector, line_total, wait_for_lines};
use super::numbered::{expect_each_once, numbered, numbers_at, numbers_in};
use super::traffic::{
    Load, all_written, send_in_background, wait_for_received, wait_for_state, wait_until_drained,
    wait_until_paused,
};
use super::traffic::{dropped, next_datagram, udp_socket};
use super::{assert_share, per_frame_config, start_with_collectors};
use crate::support::{Daemon, KIB, MIB, Server, count, wait_for, wait_until};

#[test]
fn a_server_restarted_under_load_truncates_no_frame_and_regains_its_share() {
    let (daemon, mut collectors) = start_with_collectors::<3>("");
    let load = Load::start(daemon.connect("in"));
    wait_until("traffic", || collectors[1].line_count() > 2000);
    collectors[1].server.stop();
    wait_for_state(&daemon, 1, Down);
    collectors[1].wait_until_closed();
    let before_stop = collectors[1].line_count();
    let written_before_stop = daemon.upstream("out").servers[1].frames_written as usize;
    collectors[1].server.restart();
    wait_until("its share to return", || collectors[1].line_count() > before_stop + 3000);
    let sent = load.stop();

    // The only missing frames are those that the stopped server had not acknowledged, or not read.
    let status = wait_until_drained(&daemon, "out", sent);
    assert_eq!(dropped(&status) as u64, count(&status.frames_dropped, "unacknowledged"));
    let arrived = status.frames_written as usize + before_stop - written_before_stop;
    wait_for_lines(&collectors, arrived);
    for index in [0, 2] {
        assert_eq!(status.servers[index].frames_written as usize, collectors[index].line_count());
    }
    assert_eq!(numbers_at(&collectors).len(), arrived);
    let last = numbers_at([&collectors[1]]).into_iter().filter(|&number| number >= sent - 6000);
    assert_share(last.count(), 6000, 1.0 / 3.0, 0.05);
}

#[test]
fn a_partly_written_frame_goes_whole_to_another_server() {
    let (stalled, other) = (Server::tcp(), Collector::start());
    stalled.socket().set_recv_buffer_size(64 * KIB).unwrap();
    let servers = format!("{:?}", [stalled.address(), other.address()]);
    let daemon = Daemon::start(&per_frame_config(&servers, ""));
    let (client, long) = (daemon.connect("in"), "x".repeat(MIB));
    client.put(format!("1\n2\n{long}\n4\n5\n"));
    let connection = stalled.accept();
    connection.expect("1\nxxxx");
    other.expect("2\n4\n");
    wait_for_received(&daemon, "out", 5);
    drop(stalled);
    connection.reset();
    other.expect(format!("2\n4\n{long}\n5\n"));
    assert_eq!(all_written(&daemon, 5).servers[0].frames_written, 1);
}

#[test]
fn clients_wait_while_every_server_is_down_and_nothing_is_lost() {
    for settings in ["", "balance = 'least_connections'", "balance = 'hash'"] {
        let (daemon, mut collectors) = start_with_collectors::<2>(settings);
        collectors.iter_mut().for_each(|collector| collector.server.stop());
        let sender = send_in_background(daemon.connect("in"), numbered(0..50_000));
        (0..2).for_each(|server| wait_for_state(&daemon, server, Down));
        // This client sends everything and closes while the servers are down.
        let late = numbered(50_000..50_010);
        let before = daemon.listener("in").connections_total;
        daemon.connect("in").put(&late);
        wait_until("the late client", || daemon.listener("in").connections_total > before);
        collectors[1].server.restart();
        assert!(sender.join().unwrap());
        expect_each_once(&collectors, 0..50_010);
        all_written(&daemon, 50_010);
    }
}

#[test]
fn rehash_moves_only_the_keys_of_the_server_that_is_down_and_moves_them_back() {
    const KEYS: usize = 3000;
    let (daemon, mut collectors) =
        start_with_collectors::<3>("balance = 'hash'\nkey = { until = ':' }");
    let client = daemon.connect("in");
    let round = |collectors: &[Collector; 3]| {
        let (lengths, lines) =
            (collectors.each_ref().map(|c| c.bytes().len()), line_total(collectors));
        client.put(numbered(0..KEYS));
        wait_for_lines(collectors, lines + KEYS);
        [0, 1, 2].map(|index| numbers_in(&collectors[index].bytes()[lengths[index]..]))
    };
    let healthy = round(&collectors);
    collectors[0].server.stop();
    wait_for_state(&daemon, 0, Down);
    let degraded = round(&collectors);
    for index in [1, 2] {
        assert!(healthy[index].iter().all(|key| degraded[index].binary_search(key).is_ok()));
        assert!(degraded[index].len() > healthy[index].len());
    }
    collectors[0].server.restart();
    wait_for_state(&daemon, 0, Up);
    wait_until("the persistent connection", || {
        daemon.upstream("out").servers[0].connections_open == 1
    });
    assert!(round(&collectors) == healthy);
}

#[test]
fn queue_keeps_the_keys_of_a_server_that_is_down_even_when_full() {
    const LINES: usize = 30_000;
    let settings =
        "balance = 'hash'\nkey = { until = ':' }\nunavailable = 'queue'\nqueue = '64KiB'";
    let (daemon, mut collectors) = start_with_collectors::<2>(settings);
    collectors[0].server.stop();
    let sender = send_in_background(daemon.connect("in"), numbered(0..LINES));
    wait_for_state(&daemon, 0, Down);
    wait_until_paused(&daemon, 1);
    let status = wait_for("only the frames of the dead server to be queued", || {
        Some(daemon.upstream("out")).filter(|it| it.frames_queued == it.servers[0].frames_queued)
    });
    assert!(status.frames_queued > 1000);
    wait_for_lines(&collectors, status.frames_written as usize);
    collectors[0].server.restart();
    assert!(sender.join().unwrap());
    expect_each_once(&collectors, 0..LINES);

    // With both servers up, each key goes to the same server as before.
    let first = collectors.each_ref().map(Collector::bytes);
    let client = daemon.connect("in");
    client.put(numbered(0..LINES));
    collectors.iter().zip(first).for_each(|(collector, first)| collector.expect(first.repeat(2)));
}

#[test]
fn a_full_queue_never_rehashes() {
    let (daemon, collectors) =
        start_with_collectors::<2>("balance = 'hash'\nkey = { until = ':' }\nqueue = '64KiB'");
    collectors[0].freeze();
    let sender = send_in_background(daemon.connect("in"), numbered(0..100_000));
    wait_until_paused(&daemon, 1);
    collectors[0].thaw();
    assert!(sender.join().unwrap());
    expect_each_once(&collectors, 0..100_000);
    assert_share(collectors[0].line_count(), 100_000, 0.5, 0.05);
}

#[test]
fn under_all_a_server_that_is_down_misses_only_what_its_queue_cannot_hold() {
    const LINES: usize = 20_000;
    let (daemon, mut collectors) = start_with_collectors::<2>("balance = 'all'\nqueue = '64KiB'");
    collectors[0].server.stop();
    daemon.connect("in").put(numbered(0..LINES));
    collectors[1].expect(numbered(0..LINES));
    collectors[0].server.restart();
    let missed =
        count(&wait_until_drained(&daemon, "out", 2 * LINES).frames_dropped, "queue_full") as usize;
    assert!((1000..2000).contains(&(LINES - missed)), "{missed} missed");
    wait_for_lines([&collectors[0]], LINES - missed);
    assert!(numbers_in(&collectors[0].bytes()).is_sorted());
    daemon.wait_for_log(&["frames dropped", "queue_full"]);
}

#[test]
fn a_backup_serves_only_while_every_other_server_is_down() {
    let mut collectors = Collector::several::<3>();
    let [a, b, backup] = collectors.each_ref().map(Collector::address);
    let servers = format!("['{a}', '{b}', {{ address = '{backup}', backup = true }}]");
    let daemon = Daemon::start(&per_frame_config(&servers, ""));
    let client = daemon.connect("in");
    let round = |collectors: &[Collector; 3], round: usize| {
        client.put(numbered(round * 100..(round + 1) * 100));
        expect_each_once(collectors, 0..(round + 1) * 100);
        collectors.each_ref().map(Collector::line_count)
    };
    assert_eq!(round(&collectors, 0), [50, 50, 0]);
    collectors[0].server.stop();
    wait_for_state(&daemon, 0, Down);
    assert_eq!(round(&collectors, 1), [50, 150, 0]);
    // These lines are sent after the last primary's connection is lost, but before it is ejected.
    collectors[1].server.stop();
    wait_until("the loss to be seen", || daemon.upstream("out").servers[1].connections_open == 0);
    assert_eq!(round(&collectors, 2), [50, 150, 100]);
    collectors[0].server.restart();
    wait_for_state(&daemon, 0, Up);
    assert_eq!(round(&collectors, 3), [150, 150, 100]);
}

#[test]
fn frames_that_a_client_leaves_behind_for_one_server_do_not_hold_up_the_others() {
    let mut collectors = Collector::several::<2>();
    let [a, b] = collectors.each_ref().map(Collector::address);
    let servers = format!("[{{ name = 'a', address = '{a}' }}, {{ name = 'b', address = '{b}' }}]");
    let settings = "balance = 'hash'\nkey = { until = ':' }\nunavailable = 'queue'\nqueue = '1KiB'";
    let config =
        per_frame_config(&servers, settings).replace("worker_threads = 2", "worker_threads = 1");
    let daemon = Daemon::start(&config);
    let (for_a, for_b) = ("db.latency:1\n", "api.requests:1\n");
    collectors[0].server.stop();
    let leaving_client = daemon.connect("in");
    leaving_client.put(for_a.repeat(100));
    wait_until_paused(&daemon, 1);
    let taken = daemon.listener("in").frames_in as usize;
    daemon.control().kill(daemon.connections()[0].id).unwrap();
    wait_for_received(&daemon, "out", taken);

    daemon.connect("in").put(for_b);
    collectors[1].expect(for_b);
    collectors[0].server.restart();
    collectors[0].expect(for_a.repeat(taken));
}

#[test]
fn a_udp_server_whose_port_is_closed_is_ejected_and_the_counters_still_add_up() {
    // A socket connected elsewhere refuses datagrams like a closed port, and keeps the port
    // reserved.
    let (refusing, open) = (udp_socket(), udp_socket());
    refusing.connect(refusing.local_addr().unwrap()).unwrap();
    let servers =
        [&refusing, &open].map(|socket| format!("udp://{}", socket.local_addr().unwrap()));
    let config = per_frame_config(&format!("{servers:?}"), "");
    let daemon = Daemon::start(&config);
    let (client, mut sent) = (daemon.connect("in"), 0);
    wait_until("the ejection", || {
        client.put(numbered(sent..sent + 2));
        sent += 2;
        wait_until_drained(&daemon, "out", sent).servers[0].state == Down
    });
    let status = all_written(&daemon, sent);
    let arrived = (0..status.servers[1].frames_written).map(|_| next_datagram(&open));
    let lines: Vec<u8> = arrived.flat_map(|datagram| datagram.into_iter().chain(*b"\n")).collect();
    assert!(numbers_in(&lines).len() > sent / 2);
}
