//! `status`, `connections`, `kill` and `health`, through the real command line.

use std::io::{BufRead, BufReader, ErrorKind};
use std::process::Stdio;

use nix::sys::signal::Signal;
use pipewright::daemon::admin::report::Stalled;
use serde_json::{Value, json};

use super::tools::*;
use crate::support::*;

fn proxy(framer: &str, server: &Server) -> Daemon {
    Daemon::start(&listener("a", "127.0.0.1:0", &(framer.to_owned() + &forward(server.address()))))
}

#[test]
fn status_shows_listeners_servers_and_losses() {
    let (server, dead) = (Server::start(echo), Port::reserve());
    let pipeline = format!("'line', {{ type = 'filter', drop = 'x' }}, {}", forward("pool"));
    let daemon = Daemon::start(&format!(
        "{}[upstream.pool]\nhealth = {{ fall = 1 }}\n\
         servers = [{{ address = '{}', name = 'good' }}, {{ address = '{}', name = 'bad' }}]\n",
        listener("web", "127.0.0.1:0", &pipeline),
        server.address(),
        dead.address(),
    ));
    daemon.wait_for_log(&["server is down"]);
    let (address, client) = (daemon.address("web"), daemon.connect("web"));
    client.put("x\nhello\n");
    client.expect("hello\n");

    let output = run(&daemon, &["status"]);
    assert!(output.code == 0 && !output.out.contains('\x1b'), "{output:?}");
    assert_eq!(output.row("web"), format!("web {address} 1 1 0 8 B 6 B 0 B 0 B 0"));
    output.row(&format!("pool good ({}) up 1 1 0", server.address()));
    assert!(output.row(&format!("pool bad ({}) down", dead.address())).contains("refused"));
    output.row("listener web frames dropped filtered 1");

    let status = run(&daemon, &["status", "--json"]).json();
    assert_eq!(status["listeners"][0]["addresses"], json!([address]));
    assert_eq!(status["listeners"][0]["frames_in"], 2);
    assert_eq!(status["upstreams"][0]["servers"][1]["state"], "down");
}

#[test]
fn status_watch_goes_on_until_its_reader_leaves() {
    let daemon = Daemon::start(ECHO);
    let mut watch = command(&daemon, &["status", "--watch", "--json"]);
    let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut readings = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(readings.next().unwrap()["listeners"][0]["connections_total"], 0);
    daemon.connect("echo").round_trip("hello\n");
    assert!(readings.take(60).any(|status| status["listeners"][0]["connections_total"] == 1));
    assert_eq!(String::from_utf8(watch.wait_with_output().unwrap().stderr).unwrap(), "");
}

#[test]
fn connections_shows_both_ends_and_the_totals() {
    let server = Server::start(echo);
    let daemon = proxy("'line', ", &server);
    assert_eq!(run(&daemon, &["connections", "--json"]).json(), json!([]));
    let client = daemon.connect("a");
    client.round_trip("one\ntwo\n");
    let peer = client.local_addr().unwrap().as_socket().unwrap();

    let row = run(&daemon, &["connections"]).row(&format!("1 a {peer} {}", server.address()));
    assert!(row.ends_with("s 8 B 8 B 2 2 0 B 0 B -"), "{row}");
    let listed = &run(&daemon, &["connections", "--json"]).json()[0];
    assert_eq!((&listed["peer"], &listed["frames_out"]), (&json!(peer.to_string()), &json!(2)));
}

#[test]
fn connections_names_the_side_that_does_not_read() {
    for framer in ["", "'line', "] {
        let server = Server::tcp();
        let daemon = proxy(framer, &server);
        let client = daemon.connect("a");
        let served = server.accept();
        write_until_stalled(&daemon, &served, Stalled::Client);
        assert!(run(&daemon, &["connections"]).row("1 a").ends_with(" client"));
        write_until_stalled(&daemon, &client, Stalled::Both);
        let both = &daemon.connections()[0];
        assert!(both.bytes_queued_to_client > 0 && both.bytes_queued_to_server > 0);
    }
}

#[test]
fn connections_names_the_upstream_that_a_per_frame_client_waits_for() {
    let server = Server::tcp();
    let pipeline = "'line', { type = 'forward', to = 'pool', per = 'frame' }";
    let upstream = format!("[upstream.pool]\nservers = '{}'\n", server.address());
    let daemon = Daemon::start(&(listener("a", "127.0.0.1:0", pipeline) + &upstream));
    let client = daemon.connect("a");
    write_until_stalled(&daemon, &client, Stalled::Server);
    assert_eq!(daemon.connections()[0].server.as_deref(), Some("pool"));
}

#[test]
fn kill_resets_both_sides_of_one_connection() {
    let server = Server::tcp();
    let daemon = proxy("", &server);
    let [(victim, served), (other, other_served)] = [(); 2].map(|()| {
        let pair = (daemon.connect("a"), server.accept());
        pair.0.put("half of an upload");
        pair.1.expect("half of an upload");
        pair
    });
    assert_eq!(run(&daemon, &["kill", "1"]).out, "closed connection 1\n");
    assert_eq!([victim, served].map(|end| end.drain().1), [Some(ErrorKind::ConnectionReset); 2]);
    daemon.wait_for_closed("a", "killed", 1);
    other.put("alive");
    other_served.expect("alive");

    for id in ["1", "0"] {
        let output = run(&daemon, &["kill", id]);
        assert!(
            output.code == 1 && output.err.contains("no open connection has the id"),
            "{output:?}"
        );
    }
    assert_eq!(run(&daemon, &["kill", "2", "--json"]).json(), json!({ "ok": true, "id": 2 }));
}

#[test]
fn a_killed_udp_session_is_replaced_by_a_new_one() {
    let daemon = Daemon::start(&listener("udp", "udp://127.0.0.1:0", "'echo'"));
    let client = udp_client(&daemon, "udp");
    assert_eq!(ask_udp(&client, "one"), "one");
    assert_eq!(run(&daemon, &["kill", "1"]).code, 0);
    assert_eq!(ask_udp(&client, "two"), "two");
    assert_eq!(daemon.connections().iter().map(|session| session.id).collect::<Vec<_>>(), [2]);
}

#[test]
fn a_stopping_daemon_is_unhealthy_refuses_reloads_and_still_accepts_kill() {
    let mut daemon = Daemon::start(&format!("{ECHO}{METRICS}[runtime]\nshutdown_timeout = '1h'\n"));
    let metrics = metrics_address(&daemon);
    assert_eq!(run(&daemon, &["health"]).out, "healthy\n");
    assert_eq!(run(&daemon, &["health", "--json"]).json(), json!({ "ok": true }));
    let client = daemon.connect("echo");
    client.round_trip("open\n");

    daemon.signal(Signal::SIGTERM);
    daemon.wait_for_log(&["stopping"]);
    for word in ["health", "reload"] {
        let output = run(&daemon, &[word]);
        assert!(output.code == 1 && output.err.contains("stopping"), "{output:?}");
    }
    assert_eq!(http_get(&metrics, "/healthz").0, 503);
    daemon.signal(Signal::SIGHUP);
    client.round_trip("still open\n");
    assert_eq!(run(&daemon, &["kill", "1"]).code, 0);
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
    assert!(!daemon.control_path().exists());
}

#[test]
fn with_no_daemon_each_command_says_what_to_set() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("control.sock");
    for words in ["status", "connections", "kill 1", "tap a", "reload", "health"] {
        let output =
            CommandOutput::of(program().args(words.split(' ')).arg("--control").arg(&socket));
        assert_eq!((output.code, &*output.out), (1, ""));
        assert!(output.err.contains(socket.to_str().unwrap()) && output.err.contains("[admin]"));
    }
}
