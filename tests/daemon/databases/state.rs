//! The state file.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::*;

const VERSION_1: &str = include_str!("../../compatibility/state-1/servers.json");

fn launch(config: &str, state_dir: &Path) -> Launch {
    Launch::new(config).env("STATE_DIRECTORY", state_dir.to_str().unwrap())
}

#[test]
fn a_failover_and_a_drain_outlive_a_crash_until_they_are_undone() {
    let (nodes, dir) =
        (['a', 'b', 'c'].map(|name| Node::new(name, Some(200))), tempfile::tempdir().unwrap());
    let config =
        pool(&format!("{}{CHECKS}\nbalance = 'first'\nfailback = 'never'", servers(&nodes)));
    let (start, file) = (|| launch(&config, dir.path()).start(), dir.path().join("servers.json"));
    let daemon = start();
    assert_eq!((servers_reached(&daemon.address("in"), 1), file.exists()), ("a".into(), false));
    operate(&daemon, "server drain pool/b");
    nodes[0].set(503);
    wait_until("the failover to be saved", || {
        fs::read_to_string(&file).unwrap().contains(nodes[2].server.address())
    });
    drop(daemon);

    nodes[0].set(200);
    let daemon = start();
    assert_eq!(servers_reached(&daemon.address("in"), 2), "cc");
    assert_eq!(server_status(&daemon, 1).mode.name(), "draining");
    wait_for_states(&daemon, "UUU");
    operate(&daemon, "failback pool");
    operate(&daemon, "server enable pool/b");
    drop(daemon);

    let daemon = start();
    assert_eq!(servers_reached(&daemon.address("in"), 2), "aa");
    assert_eq!(server_status(&daemon, 1).mode.name(), "enabled");
}

#[test]
fn version_1_is_taken_up_and_a_damaged_or_later_file_stops_the_start() {
    let servers = "[{ name = 'a', address = '127.0.0.1:1' }, { name = 'b', address = '127.0.0.1:2' }, '127.0.0.1:3']";
    let config = listener(
        &forward("db"),
        &format!("[upstream.db]\nservers = {servers}\nbalance = 'first'\nfailback = 'never'"),
    );
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("servers.json");
    fs::write(&file, VERSION_1).unwrap();
    let upstream = launch(&config, dir.path()).start().upstream("db");
    assert_eq!(
        Vec::from_iter(upstream.servers.iter().map(|it| it.mode.name())),
        ["draining", "disabled", "enabled"]
    );
    assert_eq!(upstream.failed_over_to, ["127.0.0.1:3"]);
    for (text, reason) in [
        (String::new(), "is damaged"),
        (VERSION_1.replace("db", "dc"), "checksum"),
        (VERSION_1.replace("\"version\": 1", "\"version\": 2"), "has version 2"),
    ] {
        fs::write(&file, &text).unwrap();
        let mut daemon = launch(&config, dir.path()).spawn();
        assert_eq!(daemon.wait_for_exit().code(), Some(1));
        daemon.wait_for_log(&["servers.json", reason]);
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
}

#[test]
fn a_command_says_when_its_state_cannot_be_saved_and_the_daemon_keeps_trying() {
    let dir = tempfile::tempdir().unwrap();
    let state_dir = dir.path().join("state");
    fs::write(&state_dir, "in the way").unwrap();
    let daemon = launch(&listener(&forward("127.0.0.1:1"), ""), &state_dir).start();
    let (code, text) = outcome(&daemon, "server disable 127.0.0.1:1");
    assert!(code == 1 && text.contains("a restart would undo it"), "{text}");
    fs::remove_file(&state_dir).unwrap();
    wait_until("the file", || state_dir.join("servers.json").exists());
}

#[test]
#[ignore = "needs user namespaces"]
fn a_folder_that_cannot_be_entered_stops_only_a_config_that_never_fails_back() {
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(&dir, fs::Permissions::from_mode(0o000)).unwrap();
    let config = |failback| {
        pool(&format!(
            "servers = ['127.0.0.1:1', '127.0.0.1:2']\nbalance = 'first'\nfailback = '{failback}'"
        ))
    };
    // Without the capabilities that let root enter any folder.
    let launch = |failback| launch(&config(failback), dir.path()).prefix(&["unshare", "--user"]);
    launch("auto").start().wait_for_log(&["cannot look for the state file"]);
    assert_eq!(launch("never").spawn().wait_for_exit().code(), Some(1));
    fs::set_permissions(&dir, fs::Permissions::from_mode(0o700)).unwrap();
}

#[test]
fn a_stop_serves_a_client_that_waits_for_a_check_and_keeps_the_failover_that_this_causes() {
    let (a, b, dir) =
        (Node::new('a', None), Node::new('b', Some(200)), tempfile::tempdir().unwrap());
    let config =
        pool(&format!("{}{CHECKS}\nbalance = 'first'\nfailback = 'never'", servers([&a, &b])));
    let config = config.replace("[runtime]", "[runtime]\nshutdown_timeout = '10m'");
    let mut daemon = launch(&config, dir.path()).start();
    let client = waiting_client(&daemon);
    daemon.signal(nix::sys::signal::SIGTERM);
    wait_until("the stop to begin", || daemon.status().stopping);
    a.set(503);
    assert_eq!(server_name(&client), Some('b'));
    drop(client);
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
    a.set(200);
    let daemon = launch(&config, dir.path()).start();
    assert_eq!(servers_reached(&daemon.address("in"), 1), "b");
}
