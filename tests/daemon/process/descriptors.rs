//! Configs that need more descriptors than two for each client.

use std::collections::VecDeque;
use std::fs;
use std::process::Command;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::{ECHO, per_frame};
use crate::support::*;

/// Four workers, which each connect to `count` servers. `server` stands for all of them.
fn with_servers(server: &Server, count: usize) -> String {
    let entry = |name| format!("{{ address = '{}', name = 's{name}' }}", server.address());
    let servers = (0..count).map(entry).collect::<Vec<_>>().join(", ");
    let (front, echo) = (per_frame("127.0.0.1:0", "out"), ECHO.replace("front", "echo"));
    format!("{front}{echo}[upstream.out]\nservers = [{servers}]\n[runtime]\nworker_threads = 4\n")
}

fn limited(config: &str) -> Launch {
    Launch::new(config).descriptor_limit(256, 256)
}

#[test]
fn persistent_connections_that_cannot_fit_are_refused() {
    let server = Server::start(echo);
    let parts = ["400 descriptors", "4 workers", "`out`", "256", "LimitNOFILE"];
    let daemon = limited(&with_servers(&server, 10)).start();
    let error = daemon.reload(&with_servers(&server, 100)).unwrap_err().to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    assert_eq!(daemon.upstream("out").servers.len(), 10);

    let as_mirror = with_servers(&server, 100)
        .replace("'forward'", "'mirror'")
        .replace("'frame' }", "'frame' }, 'discard'");
    for config in [with_servers(&server, 100), as_mirror] {
        let mut daemon = limited(&config).spawn();
        assert_eq!(daemon.wait_for_exit().code(), Some(1));
        assert_eq!(daemon.log_lines(&parts).len(), 1);
    }
}

#[test]
fn persistent_connections_lower_the_default_cap_of_every_listener() {
    let server = Server::start(echo);
    let daemon = limited(&with_servers(&server, 1)).start();
    daemon.reload(&with_servers(&server, 40)).unwrap();
    let address = daemon.address("echo");
    let clients: Vec<_> = (0..90).map(|_| connect(&address)).collect();
    clients[0].round_trip("served");

    let _senders = [(); 4].map(|()| daemon.connect("front"));
    wait_until("every link", || server.open() == 160);
    assert!(daemon.listener("echo").connections_open < 30);

    daemon.reload(&with_servers(&server, 1)).unwrap();
    clients.iter().for_each(|client| client.round_trip("served too"));
}

#[test]
fn clients_that_are_forwarded_through_local_wait_their_turn() {
    let server = Server::start(echo);
    let hop = |name: &str, bind: &str, to: &str| {
        let pipeline = format!("pipeline = {{ type = 'forward', to = '{to}' }}");
        format!("[listener.{name}]\nbind = '{bind}'\n{pipeline}\n")
    };
    let one_hop = hop("a", "local:a", server.address());
    let two_hops = hop("a", "local:a", "local:b") + &hop("b", "local:b", server.address());
    let too_high = "max_connections = 1000";
    for (inner, cap) in
        [(&one_hop, ""), (&two_hops, ""), (&one_hop, too_high), (&two_hops, too_high)]
    {
        let front = hop("front", "127.0.0.1:0", "local:a");
        let daemon =
            limited(&format!("{inner}{front}{cap}\n[runtime]\nworker_threads = 2")).start();
        let address = daemon.address("front");
        let mut clients: VecDeque<_> = (0..300).map(|_| connect(&address)).collect();
        clients.iter().for_each(|client| client.put("hello"));
        while let Some(client) = clients.pop_front() {
            client.expect("hello");
        }
        daemon.wait_for_closed("front", "client_closed", 300);
    }
}

#[test]
#[ignore = "needs root"]
fn later_clients_leave_descriptors_for_those_that_a_slow_worker_has_yet_to_start() {
    // A client takes four, so under one of these limits the burst would leave enough by chance.
    (256..260).for_each(serve_a_burst_with_slow_workers);
}

fn serve_a_burst_with_slow_workers(limit: u64) {
    let server = Server::start(echo);
    let config = format!(
        "[listener.inner]\nbind = 'local:a'\npipeline = {{ type = 'forward', to = '{}' }}
        [listener.front]\nbind = '127.0.0.1:0'\nmax_connections = 1000
        pipeline = {{ type = 'forward', to = 'local:a' }}\n[runtime]\nworker_threads = 2",
        server.address()
    );
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cpu = (0..CpuSet::count()).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap();
    let daemon = Launch::new(&config)
        .descriptor_limit(limit, limit)
        .prefix(&["taskset", "-c", &cpu.to_string()])
        .start();
    let schedule_workers = |policy| {
        for task in fs::read_dir(daemon.proc("task")).unwrap().map(Result::unwrap) {
            let name = fs::read_to_string(task.path().join("comm")).unwrap_or_default();
            let mut chrt = Command::new("chrt");
            chrt.args([policy, "-p", "0"]).arg(task.file_name());
            assert!(!name.starts_with("worker") || chrt.status().unwrap().success());
        }
    };
    // On one CPU, the boss then accepts a whole burst before any worker runs.
    schedule_workers("--idle");
    let address = daemon.address("front");
    daemon.signal(Signal::SIGSTOP);
    let clients: Vec<_> = (0..300).map(|_| connect(&address)).collect();
    daemon.signal(Signal::SIGCONT);
    daemon.wait_for_log(&["cannot accept"]);
    schedule_workers("--other");
    clients.into_iter().for_each(|client| client.round_trip("hello"));
}
