//! Per-frame routes through a reload and through SIGTERM.

use nix::sys::signal::Signal::SIGTERM;

use super::collector::{Collector, line_total};
use super::numbered::{expect_each_once, numbered, numbers_at};
use super::shutdown::{LONG_SHUTDOWN_TIMEOUT, logged};
use super::traffic::{Load, route_counts, send_in_background};
use super::traffic::{wait_for_received, wait_until_paused};
use super::{routed_config, start_routed, with_runtime};
use crate::support::{Daemon, wait_until};

#[test]
fn new_routes_apply_to_a_connected_client_even_in_the_middle_of_a_frame() {
    let collectors @ [a, b] = &Collector::several();
    let config = |routes| routed_config(routes, collectors, "");
    let daemon = Daemon::start(&config("{ name = 'kept', prefix = 'x', to = 'a' }, { to = 'b' }"));
    let client = daemon.connect("in");
    client.put("x1\ny1\ny");
    a.expect("x1\n");
    b.expect("y1\n");

    let changed =
        "{ name = 'new', prefix = 'y', to = 'a' }, { name = 'kept', prefix = 'x', to = 'b' }";
    daemon.reload(&config(changed)).unwrap();
    client.put("2\nz2\nx2\n");
    a.expect("x1\ny2\n");
    b.expect("y1\nx2\n");
    assert_eq!(route_counts(&daemon), "new=1 kept=2");

    daemon.reload(&config("{ facility = 'nonsense', to = 'b' }")).unwrap_err();
    client.put("y3\n");
    a.expect("x1\ny2\ny3\n");
}

#[test]
fn a_connected_client_reaches_an_upstream_that_a_reload_adds() {
    let (daemon, [a]) = start_routed("{ to = 'a' }", "");
    let (client, b) = (daemon.connect("in"), Collector::start());
    client.put("before\n");
    a.expect("before\n");
    let config = routed_config("{ to = ['a', 'b'] }", [&a, &b], "");
    daemon.reload(&config.replace("[upstream.b]", "[upstream.b]\npipeline = ['syslog']")).unwrap();
    client.put("after\n");
    a.expect("before\nafter\n");
    b.expect("5 after");
}

#[test]
fn a_client_keeps_its_routes_if_the_handlers_before_them_change() {
    let (daemon, [a, b]) = start_routed("{ prefix = 'old', to = 'a' }, { to = 'b' }", "");
    let old = daemon.connect("in");
    old.put("old 1\n");
    a.expect("old 1\n");
    let config = routed_config("{ prefix = '>', to = 'b' }, { drop = true }", [&a, &b], "");
    let insert = "'line', { type = 'insert', text = '>', at = 'start' }, ";
    daemon.reload(&config.replace("'line', ", insert)).unwrap();
    old.put("old 2\n");
    daemon.connect("in").put("new\n");
    a.expect("old 1\nold 2\n");
    b.expect(">new\n");
}

#[test]
fn no_frame_is_lost_or_repeated_while_reloads_move_a_busy_client() {
    let (daemon, collectors) = start_routed::<3>("{ to = 'a' }", "");
    let load = Load::start(daemon.connect("in"));
    for (name, collector) in ["a", "b", "c"].iter().zip(&collectors).cycle().take(10) {
        let earlier = collector.line_count();
        daemon.reload(&routed_config(&format!("{{ to = '{name}' }}"), &collectors, "")).unwrap();
        wait_until("lines on the new route", || collector.line_count() > earlier);
    }
    expect_each_once(&collectors, 0..load.stop());
}

#[test]
fn routing_around_a_dead_destination_frees_a_paused_client() {
    const LINES: usize = 60_000;
    let (daemon, mut collectors) = start_routed::<2>("{ to = 'a' }", "queue = '64KiB'");
    collectors[0].server.stop();
    let sender = send_in_background(daemon.connect("in"), numbered(0..LINES));
    wait_until_paused(&daemon, 1);
    daemon.reload(&routed_config("{ to = 'b' }", &collectors, "queue = '64KiB'")).unwrap();
    wait_until("the last line", || numbers_at([&collectors[1]]).last() == Some(&(LINES - 1)));
    assert!(sender.join().unwrap());

    // What was queued still belongs to the first destination.
    assert!(line_total(&collectors) < LINES);
    collectors[0].server.restart();
    expect_each_once(&collectors, 0..LINES);
}

#[test]
fn sigterm_flushes_each_destination_and_what_a_paused_client_had_sent() {
    const LINES: usize = 600_000;
    let mut collectors = Collector::several::<3>();
    let routes = "{ regex = '^[0-9]*0:', to = 'a', continue = true }, { to = ['b', 'c'] }";
    let config = routed_config(routes, &collectors, "queue = '64KiB'")
        .replace("[listener.in]", "[listener.in]\nsocket.recv_buffer = '128KiB'");
    collectors[0].server.stop();
    collectors[1].freeze();
    let mut daemon = Daemon::start(&with_runtime(&config, LONG_SHUTDOWN_TIMEOUT));
    send_in_background(daemon.connect("in"), numbered(0..LINES));
    wait_until_paused(&daemon, 1);
    let decoded = daemon.listener("in").frames_in as usize;

    daemon.signal(SIGTERM);
    wait_until("the stop to begin", || daemon.status().stopping);
    collectors[0].server.restart();
    collectors[1].thaw();
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
    collectors.iter().for_each(Collector::wait_until_closed);
    let [a, b, c] = &collectors;
    let arrived = c.line_count();
    assert!(decoded < arrived && arrived < LINES, "{decoded} were decoded, and {arrived} arrived");
    c.expect(numbered(0..arrived));
    b.expect(numbered(0..arrived));
    assert!(numbers_at([a]).into_iter().eq((0..arrived).step_by(10)));
}

#[test]
fn at_sigterm_a_destination_that_stays_down_loses_only_its_own_frames() {
    let [mut dead, well] = Collector::several();
    dead.server.stop();
    let config = routed_config("{ to = ['a', 'b'] }", [&dead, &well], "");
    let mut daemon = Daemon::start(&with_runtime(&config, "shutdown_timeout = '500ms'"));
    let client = daemon.connect("in");
    client.put(numbered(0..300));
    wait_for_received(&daemon, "a", 300);
    well.expect(numbered(0..300));
    daemon.stop();
    assert_eq!(logged(&daemon, "frames dropped", "frames"), 300);
}
