//! Startup, startup failures, and the daemon's threads.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use super::ECHO;
use crate::support::*;

#[test]
fn a_bad_config_exits_78_before_anything_is_bound() {
    // If the daemon bound before validating, this address would fail first, with another exit
    // status.
    let taken = Server::tcp();
    let mut daemon = Launch::new(&format!(
        "[listener.good]\nbind = ['unix:${{DIR}}/good.sock', '{}']\npipeline = ['echo']\n\
         [listener.bad]\nbind = '127.0.0.1:0'\npipeline = ['ecko']",
        taken.address()
    ))
    .spawn();
    assert_eq!(daemon.wait_for_exit().code(), Some(78));
    let log = daemon.log();
    assert!(log.contains("pipewright.toml:6:13") && log.contains("`echo`"));
    assert!(!log.contains("listening") && !daemon.dir().join("good.sock").exists());
}

#[test]
fn a_missing_config_exits_78_and_a_bad_argument_2() {
    let mut daemon = Launch::without_config().arg("-c").arg("absent.toml").spawn();
    assert_eq!(daemon.wait_for_exit().code(), Some(78));
    assert!(daemon.log().contains("absent.toml"));
    assert_eq!(Launch::new(ECHO).arg("--nonsense").spawn().wait_for_exit().code(), Some(2));
}

#[test]
fn a_taken_address_exits_1_names_it_and_leaves_nothing_behind() {
    for taken in [Server::tcp(), Server::unix()] {
        let mut daemon = Launch::new(&format!(
            "[listener.first]\nbind = 'unix:${{DIR}}/first.sock'\npipeline = ['echo']\n\
             [listener.late]\nbind = '{}'\npipeline = ['echo']",
            taken.address()
        ))
        .spawn();
        assert_eq!(daemon.wait_for_exit().code(), Some(1));
        assert_eq!(daemon.log_lines(&["`late`", taken.address(), "in use"]).len(), 1);
        assert!(!daemon.dir().join("first.sock").exists() && !daemon.control_path().exists());
    }
}

#[test]
fn it_logs_its_config_and_the_port_that_it_got() {
    let daemon = Daemon::start(ECHO);
    daemon.wait_for_log(&["ready"]);
    daemon.wait_for_log(&["starting with", daemon.config_path().to_str().unwrap()]);
    let address = daemon.socket_address("front");
    assert_ne!(address.port(), 0);
    daemon.wait_for_log(&["listening", "listener=front", &address.to_string()]);
}

#[test]
fn the_embedded_default_echoes_and_proxies() {
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    if !(is_free(8007) && is_free(8008)) || Path::new("/etc/pipewright/pipewright.toml").exists() {
        return eprintln!("skipped: this machine has a config, or uses port 8007 or 8008");
    }
    let launch = Launch::without_config();
    let dir = launch.dir().to_str().unwrap().to_owned();
    let mut daemon = launch.env("RUNTIME_DIRECTORY", &dir).start();
    daemon.wait_for_log(&["starting with", "default"]);
    connect("127.0.0.1:8007").round_trip("direct");
    connect("127.0.0.1:8008").round_trip("proxied");
    daemon.wait_for_log(&["traffic", "read", &hex::encode("proxied")]);
    daemon.stop();
}

fn loop_threads(daemon: &Daemon) -> Vec<String> {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
    let names = fs::read_dir(daemon.proc("task")).unwrap().flatten().filter_map(name);
    let mut names: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    names.retain(|name| name.starts_with("boss") || name.starts_with("worker"));
    names.sort();
    names
}

#[test]
fn any_number_of_bosses_spreads_clients_evenly_over_named_workers() {
    let workers = ["worker-1", "worker-2", "worker-3"];
    for bosses in [&[][..], &["boss-1"], &["boss-1", "boss-2", "boss-3"]] {
        let daemon = Daemon::start(&format!(
            "[runtime]\nboss_threads = {}\nworker_threads = 3\n\
             [listener.front]\nbind = ['127.0.0.1:0', '127.0.0.1:0', 'unix:${{DIR}}/front.sock']\n\
             pipeline = ['echo']",
            bosses.len()
        ));
        assert_eq!(loop_threads(&daemon), [bosses, &workers].concat());

        let (before, addresses) = (daemon.status().loops, daemon.listener("front").addresses);
        let clients: Vec<_> = addresses.iter().cycle().take(30).map(|to| connect(to)).collect();
        clients.iter().for_each(|client| client.round_trip("hello"));
        for (before, after) in before.iter().zip(daemon.status().loops) {
            let share = if after.name.starts_with("worker") { 10 } else { 0 };
            assert_eq!(after.channels - before.channels, share, "on {}", after.name);
        }
    }
}

#[test]
fn there_is_a_worker_for_each_cpu_by_default() {
    let cpus = std::thread::available_parallelism().unwrap().get();
    assert_eq!(loop_threads(&Daemon::start(ECHO)).len(), 1 + cpus);
}

#[test]
fn clients_and_tasks_both_make_progress_at_either_end_of_io_ratio() {
    for io_ratio in [1, 100] {
        let daemon = Daemon::start(&format!("{ECHO}[runtime]\nio_ratio = {io_ratio}"));
        let address = daemon.address("front");
        let clients: Vec<_> = (0..300).map(|_| connect(&address)).collect();
        clients.iter().for_each(|client| client.round_trip("hello"));
        assert_eq!(daemon.connections().len(), 300);
    }
}
