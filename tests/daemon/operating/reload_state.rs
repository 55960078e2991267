//! The settings that a reload changes, and the state that outlives it.

use std::fs;

use pipewright::daemon::admin::control::Client;
use pipewright::daemon::admin::report::ServerState;

use super::tools::*;
use crate::support::*;

#[test]
fn the_log_takes_a_new_level_and_format() {
    let config = |log| listener("a", "127.0.0.1:0", "'logging', 'echo'") + "[log]\n" + log;
    let daemon = Daemon::start(&config("level = 'warn'"));
    daemon.connect("a").round_trip("unlogged");
    daemon.wait_for_closed("a", "client_closed", 1);
    daemon.reload(&config("format = 'json'")).unwrap();
    daemon.connect("a").round_trip("logged");
    daemon.wait_for_log(&[r#""target":"traffic""#]);
    assert!(daemon.log().lines().all(|line| line.starts_with('{')), "{}", daemon.log());
}

#[test]
fn a_higher_max_connections_admits_waiting_clients() {
    let daemon = Daemon::start(&format!("{ECHO}max_connections = 1\n"));
    let (first, second) = (daemon.connect("echo"), daemon.connect("echo"));
    second.put("waiting\n");
    first.round_trip("served\n");
    assert_eq!(daemon.listener("echo").connections_total, 1);
    daemon.reload(&format!("{ECHO}max_connections = 2\n")).unwrap();
    second.expect("waiting\n");
}

#[test]
fn rust_log_wins_over_the_level_also_after_a_reload() {
    let config = |level| format!("{ECHO}access_log = true\n[log]\nlevel = '{level}'");
    let daemon = Launch::new(&config("error")).env("RUST_LOG", "info").start();
    daemon.wait_for_log(&["INFO", "listening"]);
    daemon.reload(&config("warn")).unwrap();
    daemon.connect("echo").round_trip("logged\n");
    daemon.wait_for_log(&["INFO", "client_closed"]);
}

#[test]
fn a_lower_buffer_limit_applies_to_what_is_held_already() {
    let config = |limit| {
        listener("a", "127.0.0.1:0", "{ type = 'line', max_frame = '1MiB' }, 'echo'")
            + &format!("[runtime]\nbuffer_limit = '{limit}'\n")
    };
    let daemon = Daemon::start(&config("512MiB"));
    let stalled_clients: Vec<_> = (0..24).map(|_| daemon.connect("a")).collect();
    stalled_clients.iter().for_each(|client| client.put(vec![b'x'; MIB - 1]));
    wait_until("all to be held", || daemon.status().bytes_buffered as usize >= 23 * MIB);

    daemon.reload(&config("16MiB")).unwrap();
    assert_eq!(daemon.status().buffer_limit as usize, 16 * MIB);
    wait_until("the limit to hold", || daemon.status().bytes_buffered as usize <= 16 * MIB);
    daemon.connect("a").round_trip("healthy\n");
    assert!(count(&daemon.listener("a").connections_closed, "buffer_limit") >= 8);
}

#[test]
fn the_admin_endpoints_are_added_moved_and_removed() {
    let ports = [Port::reserve(), Port::reserve()];
    let [first, second] = ports.each_ref().map(Port::address);
    let metrics = |address| format!("{ECHO}[admin]\nmetrics = '{address}'\n");
    let daemon = Daemon::start(ECHO);
    daemon.reload(&metrics(&first)).unwrap();
    assert_eq!(http_get(&first, "/healthz").0, 200);
    daemon.reload(&metrics(&second)).unwrap();
    assert_eq!(http_get(&second, "/healthz").0, 200);
    assert!(try_connect(&first).is_err());

    daemon.reload(&listener("heir", &second, "'echo'")).unwrap();
    connect(&second).round_trip("a listener's now");
    daemon.reload(&metrics(&second)).unwrap();
    assert_eq!(http_get(&second, "/healthz").0, 200);

    let moved = daemon.dir().join("moved.sock");
    fs::write(daemon.config_path(), format!("{ECHO}[admin]\ncontrol = {moved:?}\n")).unwrap();
    daemon.control().reload().unwrap();
    assert!(!daemon.control_path().exists() && try_connect(&second).is_err());
    Client::new(moved).health().unwrap();
}

#[test]
fn a_change_that_needs_a_restart_is_noted_each_time_and_the_rest_applies() {
    let config = |mark, reuse_port, workers| {
        listener("a", "127.0.0.1:0", &marking(mark))
            + &format!("socket.reuse_port = {reuse_port}\n[runtime]\nworker_threads = {workers}\n")
    };
    let daemon = Daemon::start(&config("1", false, 1));
    daemon.write_config(&config("2", true, 3));
    let output = run(&daemon, &["reload"]);
    assert_eq!(output.code, 0);
    assert!(output.row("note: `worker_threads` stays 1").ends_with("needs a restart"));
    assert!(output.row("note: listener `a`").ends_with("`reuse_port` needs a restart"));
    daemon.wait_for_log(&["WARN", "`worker_threads` stays 1"]);
    expect_mark(&daemon.connect("a"), "2");

    let again = run(&daemon, &["reload", "--json"]).json();
    assert_eq!(again["notes"].as_array().unwrap().len(), 2);
    assert_eq!(daemon.reload(&config("2", false, 1)).unwrap(), [""; 0]);
}

#[test]
fn counters_and_health_outlive_a_change() {
    let (alive, dead) = (Server::start(echo), Port::reserve());
    let config = |framer: &str, rise| {
        listener("a", "127.0.0.1:0", &(framer.to_owned() + &forward("pool")))
            + &format!("[upstream.pool]\nservers = ['{}', '{}']\n", dead.address(), alive.address())
            + &format!("health = {{ interval = '1h', timeout = '1m', fall = 1, rise = {rise} }}\n")
    };
    let daemon = Daemon::start(&config("", 2));
    let state = || daemon.upstream("pool").servers[0].state;
    daemon.connect("a").round_trip("12345\n");
    wait_until("the ejection", || state() == ServerState::Down);

    daemon.reload(&config("'line', ", 3)).unwrap();
    assert_eq!(state(), ServerState::Down);
    daemon.connect("a").round_trip("123\n");
    daemon.wait_for_closed("a", "client_closed", 2);
    assert_eq!(daemon.listener("a").bytes_in, 10);
    assert_eq!(daemon.upstream("pool").servers[1].bytes_sent, 10);
    assert_eq!(daemon.log_lines(&["server is down"]).len(), 1);
}

#[test]
fn limit_keeps_counting_the_connections_from_before() {
    for key in ["accept_pipeline = [LIMIT]\npipeline = ['echo']", "pipeline = [LIMIT, 'echo']"] {
        let config = |per_ip: u32| {
            let limit = format!("{{ type = 'limit', per_ip = {per_ip} }}");
            format!("[listener.a]\nbind = '127.0.0.1:0'\n{}\n", key.replace("LIMIT", &limit))
        };
        let daemon = Daemon::start(&config(1));
        let first = daemon.connect("a");
        first.round_trip("1");
        daemon.reload(&config(2)).unwrap();
        let second = daemon.connect("a");
        second.round_trip("2");
        assert_eq!(daemon.connect("a").drain().0, b"");
        assert_eq!(count(&daemon.listener("a").connections_refused, "per_ip"), 1);

        drop(first);
        daemon.wait_for_closed("a", "client_closed", 1);
        daemon.connect("a").round_trip("3");
    }
}

#[test]
fn a_limit_stays_with_its_route_when_another_goes_before_it() {
    let config = |prefixes: &[char]| {
        let route = |prefix| {
            format!(
                "{{ prefix = '{prefix}', pipeline = [{{ type = 'limit', per_ip = 1 }}, 'echo'] }}"
            )
        };
        let routes = Vec::from_iter(prefixes.iter().map(route)).join(", ");
        listener("a", "127.0.0.1:0", &format!("{{ type = 'route', routes = [{routes}] }}"))
    };
    let daemon = Daemon::start(&config(&['o']));
    let old = daemon.connect("a");
    old.round_trip("o");
    daemon.reload(&config(&['n', 'o'])).unwrap();
    daemon.connect("a").round_trip("n");
    let second = daemon.connect("a");
    second.put("o");
    assert_eq!(second.drain().0, b"");
}

#[test]
fn a_per_frame_client_follows_the_server_list_with_its_queue() {
    let (dead, first, second) = (Port::reserve(), Server::tcp(), Server::tcp());
    let config = |server: &str| {
        listener("a", "127.0.0.1:0", "'line', { type = 'forward', to = 'pool', per = 'frame' }")
            + &format!("[upstream.pool]\nservers = '{server}'\n")
    };
    let daemon = Daemon::start(&config(&dead.address()));
    let client = daemon.connect("a");
    client.put("held\n");
    wait_until("the frame to be read", || daemon.listener("a").frames_in == 1);

    daemon.reload(&config(first.address())).unwrap();
    let at_first = first.accept();
    at_first.expect("held\n");
    daemon.reload(&config(second.address())).unwrap();
    client.put("moved\n");
    second.accept().expect("moved\n");
    assert_eq!(at_first.rest(), b"");
}

#[test]
fn a_removed_upstream_is_checked_only_while_it_has_clients() {
    let (removed, clock) = (Server::start(echo), Server::start(echo));
    let config = |name: &str, server: &Server| {
        let forward = format!("'line', {{ type = 'forward', to = '{name}', per = 'frame' }}");
        listener("a", "127.0.0.1:0", &forward)
            + &format!("[upstream.{name}]\nservers = '{}'\n", server.address())
            + "health = { interval = '20ms', timeout = '20ms', fall = 100 }\n"
    };
    let daemon = Daemon::start(&config("removed", &removed));
    let client = daemon.connect("a");
    client.put("frame\n");
    wait_until("the frame to be written", || daemon.upstream("removed").frames_written == 1);
    daemon.reload(&config("clock", &clock)).unwrap();
    drop(client);
    wait_until("its checks to stop", || {
        let (checks, ticks) = (removed.accepted(), clock.accepted());
        wait_until("ten checks of the other", || clock.accepted() >= ticks + 10);
        removed.accepted() == checks
    });
}
