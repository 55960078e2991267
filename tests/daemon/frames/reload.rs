//! Reloads under a long-lived sender.

use super::collector::{Collector, wait_for_lines};
use super::numbered::{expect_each_once, numbered};
use super::traffic::{Load, all_written, wait_for_received};
use super::{list, per_frame_config, start_with_collectors};
use crate::support::{Daemon, MIB, wait_until};

#[test]
fn a_long_lived_client_follows_the_server_list_and_the_framing() {
    let [a, b, c] = Collector::several();
    let daemon = Daemon::start(&per_frame_config(&list([&a, &b]), ""));
    let client = daemon.connect("in");
    client.put("1\n1\n");
    wait_for_lines([&a, &b], 2);

    daemon.reload(&per_frame_config(&list([&b, &c]), "")).unwrap();
    client.put("2\n2\n");
    b.expect("1\n2\n");
    c.expect("2\n");
    a.wait_until_closed();
    assert_eq!(b.server.accepted(), 1, "a server that stays keeps its connection");

    // No connection carries two framings.
    daemon.reload(&per_frame_config(&list([&c]), "pipeline = 'varint'")).unwrap();
    client.put("3\n");
    c.expect("2\n\x013");
    assert_eq!(c.streams(), [b"2\n", b"\x013"]);
    a.expect("1\n");
    all_written(&daemon, 5);
}

#[test]
fn a_removed_servers_queue_is_reassigned_in_the_new_framing() {
    const LINES: usize = 60_000;
    let (daemon, [old]) = start_with_collectors("");
    let new = Collector::start();
    old.freeze();
    let client = daemon.connect("in");
    client.put(numbered(0..LINES));
    wait_for_received(&daemon, "out", LINES);
    daemon
        .reload(&per_frame_config(&list([&new]), "pipeline = { type = 'line', ending = 'crlf' }"))
        .unwrap();
    wait_until("the queue to move", || new.line_count() > LINES / 3);
    old.thaw();
    wait_for_lines([&old, &new], LINES);
    all_written(&daemon, LINES);
    old.wait_until_closed();
    old.expect(numbered(0..old.line_count()));
    let rest = String::from_utf8(numbered(old.line_count()..LINES)).unwrap();
    new.expect(rest.replace('\n', "\r\n"));
}

#[test]
fn a_dead_servers_queue_goes_to_its_successor_though_the_client_has_left() {
    let (daemon, [mut old]) = start_with_collectors("balance = 'hash'\nunavailable = 'queue'");
    old.server.stop();
    daemon.connect("in").put(numbered(0..1000));
    daemon.wait_for_closed("in", "client_closed", 1);
    let new = Collector::start();
    daemon.reload(&per_frame_config(&list([&new]), "")).unwrap();
    new.expect(numbered(0..1000));
    all_written(&daemon, 1000);
}

#[test]
fn a_reload_that_does_not_touch_an_upstream_keeps_its_persistent_connections() {
    let collector = Collector::start();
    let config = per_frame_config(&list([&collector]), "pipeline = 'line'");
    let config = config.replace("worker_threads = 2", "worker_threads = 1");
    let daemon = Daemon::start(&config);
    let unrelated = "[listener.other]\nbind = 'local:other'\npipeline = 'echo'";
    for (round, addition) in ["", "# a comment", unrelated, "", ""].into_iter().enumerate() {
        daemon.connect("in").put(numbered(round..round + 1));
        daemon.wait_for_closed("in", "client_closed", round as u64 + 1);
        daemon.reload(&format!("{config}\n{addition}")).unwrap();
    }
    collector.expect(numbered(0..5));
    assert_eq!((collector.server.accepted(), collector.server.open()), (1, 1));
}

#[test]
fn many_reloads_under_load_lose_nothing_and_leave_nothing_behind() {
    let collectors = Collector::several::<3>();
    let config = |round: usize| {
        let pipeline =
            ["", "pipeline = 'line'", "balance = 'hash'\nkey = { until = ':' }"][round / 2 % 3];
        per_frame_config(&list([round, round + 1].map(|n| &collectors[n % 3])), pipeline)
    };
    let daemon = Daemon::start(&config(0));
    let load = Load::start(daemon.connect("in"));
    let reload = |rounds: std::ops::Range<usize>| {
        for round in rounds {
            daemon.reload(&config(round)).unwrap();
            // A client of the new config makes the daemon open persistent connections for that
            // config.
            let short_client = daemon.connect("in");
            short_client.finish();
            short_client.rest();
        }
    };
    reload(1..20);
    let memory = daemon.rss();
    reload(20..120);
    let sent = load.stop();
    expect_each_once(&collectors, 0..sent);
    all_written(&daemon, sent);
    // At most two workers' connections to two servers.
    wait_until("old connections to close", || {
        collectors.iter().map(|collector| collector.server.open()).sum::<usize>() <= 4
    });
    assert!(daemon.rss() < memory + 6 * MIB, "from {memory} to {}", daemon.rss());
}

#[test]
fn a_persistent_connection_to_a_local_listener_gets_its_new_pipeline() {
    for per in ["frame", "connection"] {
        let collector = Collector::start();
        let config = |mark: char| {
            format!(
                "[listener.in]\nbind = '127.0.0.1:0'
                pipeline = ['line', {{ type = 'forward', to = 'local:b', per = 'frame' }}]
                [listener.b]\nbind = 'local:b'
                pipeline = ['line', {{ type = 'forward', to = 'local:c', per = '{per}' }}]
                [listener.c]\nbind = 'local:c'
                pipeline = ['line', {{ type = 'insert', text = '{mark}' }},
                            {{ type = 'forward', to = '{}' }}]",
                collector.address()
            )
        };
        let daemon = Daemon::start(&config('a'));
        let client = daemon.connect("in");
        client.put("1\n");
        collector.expect("1a\n");
        daemon.reload(&config('b')).unwrap();
        client.put("2\n");
        collector.expect("1a\n2b\n");
    }
}

#[test]
fn a_client_that_is_routed_after_a_reload_leaves_no_connection_to_a_removed_server() {
    let [old, new] = Collector::several();
    let config = |collector: &Collector| {
        format!(
            "[listener.in]\nbind = '127.0.0.1:0'
            pipeline = {{ type = 'route', timeout = '10m', routes = {{ prefix = 'go', pipeline = [
                'line', {{ type = 'forward', to = '{}', per = 'frame' }}] }} }}",
            collector.address()
        )
    };
    let daemon = Daemon::start(&config(&old));
    let client = daemon.connect("in");
    client.put("g");
    wait_until("the client to be read", || daemon.listener("in").bytes_in == 1);
    daemon.reload(&config(&new)).unwrap();
    client.put("o\n");
    client.finish();
    old.expect("go\n");
    old.wait_until_closed();
}
