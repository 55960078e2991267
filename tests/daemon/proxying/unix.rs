//! Unix sockets, and `local:` addresses.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use nix::unistd::{Gid, Group};
use tempfile::TempDir;

use super::helpers::{
    connect_from, expect_closed_without_data, expect_spliced_echo, forward, listener, listener_on,
    own_address, proxy_v1, wait_for_refused,
};
use crate::support::{Daemon, Launch, Server, connect, echo, wait_until};

fn echo_on(path: &std::path::Path, more: &str) -> String {
    listener_on(&format!("unix:{}", path.display()), "'echo'", more)
}

#[test]
fn paths_and_abstract_names_serve_on_both_sides() {
    let dir = TempDir::new().unwrap();
    let by_path = Server::at(&format!("unix:{}/server", dir.path().display()));
    let name = format!("unix:@pipewright-test-{:x}", fastrand::u64(..));
    for (bind, server) in [("unix:${DIR}/in", Server::unix()), (&name, by_path)] {
        let server = server.serving(echo);
        let daemon = Daemon::start(&listener_on(bind, &forward(server.address()), ""));
        expect_spliced_echo(&daemon, &daemon.connect("in"));
    }
}

#[test]
fn a_full_unix_backlog_is_waited_out() {
    let server = Server::unix();
    server.socket().listen(1).unwrap();
    let daemon = Daemon::start(&listener(&forward(server.address()), ""));
    let clients: Vec<_> = (0..8).map(|_| daemon.connect("in")).collect();
    wait_until("all to be accepted", || daemon.listener("in").connections_open == 8);
    let _server = server.serving(echo);
    clients.iter().for_each(|client| client.round_trip("served"));
}

#[test]
fn the_file_gets_its_mode_and_group_and_goes_at_the_end() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("socket");
    // Root can give a file to any group, and others to their own.
    let others = nix::unistd::getgroups().unwrap().pop();
    let gid = if nix::unistd::geteuid().is_root() { Some(Gid::from_raw(1)) } else { others };
    let gid = gid.unwrap_or_else(Gid::effective);
    let name = Group::from_gid(gid).unwrap().map_or(gid.to_string(), |group| group.name);
    for (mode, group) in [(0o660, name), (0o606, gid.to_string())] {
        let socket = format!("socket = {{ mode = '0{mode:o}', group = '{group}' }}");
        let mut daemon = Daemon::start(&echo_on(&path, &socket));
        let file = fs::metadata(&path).unwrap();
        assert_eq!((file.mode() & 0o7777, file.gid()), (mode, gid.as_raw()));
        daemon.stop();
        assert!(!path.exists());
    }
}

#[test]
fn an_unknown_group_fails_the_start_and_leaves_no_file() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("socket");
    let mut daemon = Launch::new(&echo_on(&path, "socket = { group = 'no-such-group' }")).spawn();
    assert_eq!(daemon.wait_for_exit().code(), Some(1));
    daemon.wait_for_log(&["`in`", "no-such-group"]);
    assert!(!path.exists());
}

#[test]
fn a_stale_file_is_replaced_and_a_live_one_left_alone() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("socket");
    let config = echo_on(&path, "");
    let mut killed = Daemon::start(&config);
    killed.signal(Signal::SIGKILL);
    killed.wait_for_exit();
    assert!(path.exists());

    let first = Daemon::start(&config);
    let mut second = Launch::new(&config).spawn();
    assert_eq!(second.wait_for_exit().code(), Some(1));
    second.wait_for_log(&["`in`", path.to_str().unwrap(), "in use"]);
    first.connect("in").round_trip("still there");
}

#[test]
fn a_file_that_is_not_a_socket_is_never_removed() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("data");
    fs::write(&path, "precious").unwrap();
    assert_eq!(Launch::new(&echo_on(&path, "")).spawn().wait_for_exit().code(), Some(1));
    assert_eq!(fs::read(&path).unwrap(), b"precious");
}

#[test]
fn a_stop_leaves_the_socket_that_has_taken_its_path() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("socket");
    let mut old = Daemon::start(&echo_on(&path, ""));
    fs::remove_file(&path).unwrap();
    let new = Daemon::start(&echo_on(&path, ""));
    old.stop();
    new.connect("in").round_trip("still there");
}

fn through_local(inner: &str) -> Daemon {
    let more = format!("[listener.inner]\nbind = 'local:inner'\n{inner}");
    Daemon::start(&listener(&forward("local:inner"), &more))
}

#[test]
fn a_local_listener_carries_bulk_and_many_clients_at_once() {
    let daemon = through_local("pipeline = 'echo'");
    expect_spliced_echo(&daemon, &daemon.connect("in"));
    let address = daemon.address("in");
    let clients: Vec<_> = (0..600).map(|_| connect(&address)).collect();
    clients.iter().enumerate().for_each(|(index, client)| client.round_trip(index.to_string()));
    drop(clients);
    daemon.wait_for_closed("inner", "client_closed", 601);
}

#[test]
fn a_local_listener_sees_the_original_client() {
    let server = Server::tcp();
    let daemon = through_local(&format!(
        "pipeline = [{{ type = 'ip_filter', allow = '127.0.0.2' }}, {}]\n\
         [upstream.pool]\nservers = '{}'\nsend_proxy = 'v1'",
        forward("pool"),
        server.address()
    ));
    let address = daemon.address("in");
    expect_closed_without_data(&connect(&address));
    let client = connect_from("127.0.0.2", &address);
    server.accept().expect(proxy_v1(&own_address(&client).to_string(), &address));
}

#[test]
fn clients_wait_for_a_local_listener_at_its_cap() {
    let daemon = through_local("pipeline = 'echo'\nmax_connections = 1");
    let first = daemon.connect("in");
    first.round_trip("first");
    let second = daemon.connect("in");
    second.put("second");
    wait_until("the second to be sent on", || daemon.listener("in").bytes_in == 11);
    assert_eq!(daemon.listener("inner").connections_total, 1);
    drop(first);
    second.expect("second");
}

#[test]
fn an_allow_list_keeps_unix_peers_out_and_a_deny_list_does_not() {
    let start = |rule: &str| {
        let pipeline = format!("{{ type = 'ip_filter', {rule} = ['0.0.0.0/0', '::/0'] }}, 'echo'");
        Daemon::start(&listener_on("unix:${DIR}/in", &pipeline, ""))
    };
    let daemon = start("allow");
    expect_closed_without_data(&daemon.connect("in"));
    wait_for_refused(&daemon, "ip_filter", 1);
    start("deny").connect("in").round_trip("admitted");
}
