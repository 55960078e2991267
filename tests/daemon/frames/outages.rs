//! Per-frame servers that are away, dark, slow or hanging up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use pipewright::daemon::admin::report::ServerState;

use super::collector::{Collector, line_total, wait_for_lines};
use super::numbered::{expect_each_once, numbered, numbers_at, numbers_in};
use super::traffic::*;
use super::{list, per_frame_config, start_with_collectors, with_runtime};
use crate::proxying::helpers::Udp;
use crate::support::*;

const BALANCES: [&str; 5] = [
    "",
    "balance = 'least_connections'",
    "balance = 'hash'",
    "balance = 'hash'\nunavailable = 'queue'",
    "balance = 'all'",
];

fn with_ack_timeout(config: &str, timeout: &str) -> String {
    config.replace("socket = {", &format!("socket = {{ ack_timeout = '{timeout}',"))
}

fn on_udp(config: &str) -> String {
    config.replace("\"127.0.0.1:0\"", "\"udp://127.0.0.1:0\"")
}

/// The sum of the `frames` fields of the log lines that contain `text`.
fn logged_frames(daemon: &Daemon, text: &str) -> usize {
    let frames =
        |line: &String| line.split(" frames=").nth(1)?.split(' ').next()?.parse::<usize>().ok();
    daemon.log_lines(&[text]).iter().filter_map(frames).sum()
}

#[test]
fn datagrams_wait_in_order_while_the_only_server_is_away() {
    for balance in BALANCES {
        let mut collector = Collector::start();
        collector.server.stop();
        let daemon = Daemon::start(&on_udp(&per_frame_config(&list([&collector]), balance)));
        let client = Udp::client_of(daemon.socket_address("in"));
        (0..30).for_each(|number| client.put(numbered(number..number + 1)));
        wait_for_state(&daemon, 0, ServerState::Down);
        (30..60).for_each(|number| client.put(numbered(number..number + 1)));
        assert_eq!(wait_for_received(&daemon, "out", 60).frames_queued, 60, "{balance}");
        collector.server.restart();
        collector.expect(numbered(0..60));
        all_written(&daemon, 60);
    }
}

#[test]
fn datagrams_wait_for_a_udp_server_whose_port_is_closed() {
    let server = Udp::refusing();
    let config = format!(
        "[listener.in]\nbind = '127.0.0.1:0'\npipeline = ['line', {{ type = 'forward', to = 'out', per = 'frame' }}]\n\
         [upstream.out]\nservers = '{}'",
        server.address()
    );
    let daemon = Daemon::start(&config);
    daemon.connect("in").put(numbered(0..60));
    wait_for_state(&daemon, 0, ServerState::Down);
    let address = server.local_addr().unwrap();
    drop(server);
    let server = Udp::on(&address.to_string());
    for number in 0..60 {
        server.expect(numbered(number..number + 1).trim_ascii_end());
    }
    all_written(&daemon, 60);
}

#[test]
fn a_client_that_has_ended_is_closed_while_every_server_is_down() {
    let (daemon, [mut collector]) = start_with_collectors("");
    collector.server.stop();
    for round in 0..4 {
        let client = daemon.connect("in");
        client.put(numbered(round * 100..round * 100 + 100));
        client.finish();
        assert_eq!(client.rest(), b"");
    }
    collector.server.restart();
    expect_each_once([&collector], 0..400);
}

#[test]
fn a_dark_server_is_ejected_and_its_frames_are_counted_or_sent_again() {
    for resend in [false, true] {
        let collectors @ [dark, other] = &Collector::several();
        let config = per_frame_config(&list(collectors), &format!("resend = {resend}"));
        let daemon = Daemon::start(&with_ack_timeout(&config, "1s"));
        let client = daemon.connect("in");
        client.put(numbered(0..100));
        all_written(&daemon, 100);
        dark.server.set_dark(true);
        client.put(numbered(100..200));
        wait_for_state(&daemon, 0, ServerState::Down);
        client.put(numbered(200..300));
        let status = wait_until_drained(&daemon, "out", 300);
        let lost = if resend { 0 } else { 50 };
        assert_eq!(
            (dropped(&status), count(&status.frames_dropped, "unacknowledged")),
            (lost, lost as u64)
        );
        wait_for_lines([dark, other], 300 - lost);
        assert_eq!(numbers_at([dark]).len(), 50);
        assert!(status.servers[0].last_error.as_ref().unwrap().contains("acknowledged"));
        wait_until("the loss to be logged", || logged_frames(&daemon, "not acknowledged") == lost);
        dark.server.set_dark(false);
        wait_for_state(&daemon, 0, ServerState::Up);
    }
}

#[test]
fn unanswered_heartbeats_reveal_a_dark_server_before_any_frame_is_lost() {
    let collector = Collector::start();
    let pipeline = "pipeline = ['line', { type = 'idle', write = '50ms', heartbeat = 'ping' }]";
    let daemon =
        Daemon::start(&with_ack_timeout(&per_frame_config(&list([&collector]), pipeline), "500ms"));
    let _client = daemon.connect("in");
    wait_until("a heartbeat", || collector.line_count() > 0);
    collector.server.set_dark(true);
    wait_for_state(&daemon, 0, ServerState::Down);
    assert_eq!(dropped(&daemon.upstream("out")), 0);
}

#[test]
fn frames_count_as_queued_until_a_lone_server_is_back_from_a_partition() {
    let (daemon, [collector]) = start_with_collectors("");
    let client = daemon.connect("in");
    client.put(numbered(0..10));
    all_written(&daemon, 10);
    collector.server.set_dark(true);
    client.put(numbered(10..20));
    wait_until("the write", || {
        daemon.upstream("out").servers[0].bytes_sent == numbered(0..20).len() as u64
    });
    let status = daemon.upstream("out");
    assert_eq!(
        (status.frames_written, status.frames_queued, status.servers[0].frames_queued),
        (10, 10, 10)
    );
    collector.server.set_dark(false);
    collector.expect(numbered(0..20));
    all_written(&daemon, 20);
}

#[test]
fn a_server_that_keeps_its_window_shut_outlasts_one_that_is_dark() {
    let collectors @ [slow, dark] = &Collector::several();
    let config = per_frame_config(&list(collectors), "balance = 'all'\nqueue = '8MiB'");
    let daemon = Daemon::start(&with_ack_timeout(&config, "300ms"));
    let client = daemon.connect("in");
    collectors.iter().for_each(Collector::freeze);
    client.put(numbered(0..100_000));
    wait_for_received(&daemon, "out", 200_000);
    wait_until("both connections", || collectors.iter().all(|it| it.server.open() == 1));
    // With a shut window, only unanswered probes show that it has gone. That takes several timeouts.
    dark.server.set_dark(true);
    wait_for_state(&daemon, 1, ServerState::Down);
    assert_eq!(daemon.upstream("out").servers[0].state, ServerState::Up);
    slow.thaw();
    slow.expect(numbered(0..100_000));
    assert_eq!(slow.server.accepted(), 1);
}

#[test]
fn what_shutdown_leaves_with_a_slow_server_is_counted_and_logged() {
    let server = Server::tcp();
    server.socket().set_recv_buffer_size(32 * KIB).unwrap();
    let config = per_frame_config(&format!("'{}'", server.address()), "").replace("64KiB", "2MiB");
    let mut daemon = Daemon::start(&with_runtime(&config, "shutdown_timeout = '500ms'"));
    daemon.connect("in").put(numbered(0..20_000));
    let stream = server.accept();
    stream.put("a reply");
    wait_for_received(&daemon, "out", 20_000);
    daemon.signal(Signal::SIGTERM);
    daemon.wait_for_exit();
    // The daemon has gone, so this is answered by a reset, which destroys what its kernel still held.
    let _ = stream.send(b"another reply");
    let got = stream.drain().0;
    let logged = logged_frames(&daemon, "not acknowledged")
        + logged_frames(&daemon, "queued frames dropped");
    assert!(logged > 0);
    assert_eq!(numbers_in(&got).len() + logged, 20_000);
}

#[test]
fn a_failback_leaves_a_slow_backup_what_was_written_to_it() {
    let [mut primary, backup] = Collector::several();
    primary.server.stop();
    backup.freeze();
    let servers =
        format!("['{}', {{ address = '{}', backup = true }}]", primary.address(), backup.address());
    let daemon = Daemon::start(&per_frame_config(&servers, "on_down = 'close'\nqueue = '8MiB'"));
    daemon.connect("in").put(numbered(0..120_000));
    wait_until("the backup to be full", || {
        daemon.upstream("out").servers[1].frames_queued > 100_000
    });
    primary.server.restart();
    wait_until("the failback", || primary.line_count() > 0);
    backup.thaw();
    expect_each_once([&primary, &backup], 0..120_000);
    all_written(&daemon, 120_000);
}

#[test]
fn a_server_that_hangs_up_unread_gets_no_frames_after_the_first_loss() {
    let (good, connections_with_frames) =
        (Collector::several::<2>(), Arc::new(AtomicUsize::new(0)));
    let counter = connections_with_frames.clone();
    let bad = Server::start(move |stream| {
        thread::sleep(Duration::from_millis(100));
        stream.set_nonblocking(true).unwrap();
        let has_frames = stream.peek(&mut [std::mem::MaybeUninit::uninit()]).is_ok_and(|n| n > 0);
        counter.fetch_add(has_frames.into(), SeqCst);
    });
    let servers = format!("{:?}", [bad.address(), good[0].address(), good[1].address()]);
    let daemon =
        Daemon::start(&per_frame_config(&servers, "health = { interval = '50ms', rise = 1 }"));
    let load = Load::start(daemon.connect("in"));
    wait_for_state(&daemon, 0, ServerState::Down);
    wait_until("several more connections", || {
        daemon.upstream("out").servers[0].connections_total >= 5
    });
    load.stop();
    assert_eq!(daemon.upstream("out").servers[0].state, ServerState::Down);
    assert_eq!(connections_with_frames.load(SeqCst), 1);
    assert!(line_total(&good) > 0);
}

#[test]
fn a_lone_server_comes_back_though_the_worker_that_ejected_it_has_stopped_sending() {
    let server = Server::tcp();
    let mut daemon = Daemon::start(&per_frame_config(&format!("'{}'", server.address()), ""));
    // Clients go to the workers in turn, so each of these has a link of its own.
    let (first, failing) = (daemon.connect("in"), server.accept());
    let (second, working) = (daemon.connect("in"), server.accept());
    first.put("a\n");
    failing.expect("a\n");
    wait_until("the acknowledgement", || daemon.upstream("out").frames_written == 1);
    failing.reset();
    daemon.wait_for_log(&["standing connection lost"]);
    second.put("b\n");
    wait_for_received(&daemon, "out", 2);
    let _keeps_accepting = (working, server.serving(|stream| drop(stream.drain())));
    daemon.stop();
    assert_eq!(daemon.log_lines(&["dropped"]), [""; 0]);
}

#[test]
fn a_connection_from_before_an_outage_that_checks_found_gets_no_more_frames() {
    let (daemon, [mut collector]) = start_with_collectors("health = { interval = '20ms' }");
    let client = daemon.connect("in");
    client.put(numbered(0..10));
    collector.expect(numbered(0..10));
    collector.server.stop_listening();
    wait_for_state(&daemon, 0, ServerState::Down);
    client.put(numbered(10..20));
    collector.server.restart();
    wait_for_lines([&collector], 20);
    let mut streams = collector.streams();
    streams.retain(|stream| !stream.is_empty());
    assert_eq!(streams, [numbered(0..10), numbered(10..20)]);
}

#[test]
fn a_slow_servers_copies_survive_a_change_of_the_upstreams_pipeline() {
    let collectors @ [slow, _] = &Collector::several();
    let config =
        per_frame_config(&list(collectors), "balance = 'all'\nqueue = '8MiB'\npipeline = ['line']");
    let daemon = Daemon::start(&config);
    slow.freeze();
    daemon.connect("in").put(numbered(0..120_000));
    wait_for_received(&daemon, "out", 240_000);
    daemon.reload(&config.replace("['line']", "['line', { type = 'idle', read = '1h' }]")).unwrap();
    wait_until("the new connection", || slow.server.accepted() == 2);
    slow.thaw();
    collectors.iter().for_each(|collector| expect_each_once([collector], 0..120_000));
}

#[test]
fn copies_for_a_server_that_is_down_stay_its_own_after_a_reload_to_round_robin() {
    let [up, mut down] = Collector::several();
    down.server.stop();
    let servers = list([&up, &down]);
    let daemon = Daemon::start(&per_frame_config(&servers, "balance = 'all'"));
    let client = daemon.connect("in");
    client.put(numbered(0..100));
    up.expect(numbered(0..100));
    wait_for_state(&daemon, 1, ServerState::Down);
    daemon.reload(&per_frame_config(&servers, "")).unwrap();
    client.put(numbered(100..200));
    up.expect(numbered(0..200));
    down.server.restart();
    down.expect(numbered(0..100));
}

#[test]
fn a_frozen_mirror_gives_up_its_memory_before_any_client_is_closed() {
    for per in ["frame", "connection"] {
        let [main, mirror] = Collector::several();
        mirror.freeze();
        let daemon = Daemon::start(&format!(
            "[runtime]\nbuffer_limit = '16MiB'\nworker_threads = 2\n\
             [listener.in]\nbind = '127.0.0.1:0'\npipeline = ['line', \
             {{ type = 'mirror', to = 'copy', per = '{per}' }}, {{ type = 'forward', to = '{}', per = 'frame' }}]\n\
             [upstream.copy]\nservers = '{}'\nsocket.send_buffer = '64KiB'",
            main.address(),
            mirror.address(),
        ));
        let filler = daemon.connect("in");
        filler.put(format!("{}\n", "x".repeat(999)).repeat(6000));
        wait_for_lines([&main], 6000);
        wait_until("the mirror to hold 3 MiB", || {
            daemon.status().bytes_buffered as usize > 3 * MIB
        });
        let clients = [(); 13].map(|()| daemon.connect("in"));
        clients.iter().for_each(|client| client.put(vec![b'y'; 1_000_000]));
        wait_until("all to be read", || daemon.listener("in").bytes_in == 19_000_000);
        clients.iter().for_each(|client| client.put("\n"));
        wait_for_lines([&main], 6013);
        assert_eq!(count(&daemon.listener("in").connections_closed, "buffer_limit"), 0);
    }
}
