//! New servers wait for their checks, and where and how they are checked.

use std::fs;

use super::*;
use crate::frames::collector::Collector;
use crate::requests::line_from;

#[test]
fn clients_wait_for_the_first_pass_and_a_server_that_has_not_passed_gets_none() {
    let [a, b, c] = ['a', 'b', 'c'].map(|name| Node::new(name, None));
    let checks = CHECKS.replace("'10ms'", "'1h', rise = 100");
    let daemon = Daemon::start(&pool(&(servers([&a, &b]) + &checks)));
    let (address, client) = (daemon.address("in"), waiting_client(&daemon));
    wait_for_states(&daemon, "??");
    b.set(200);
    assert_eq!((server_name(&client), servers_reached(&address, 4)), (Some('b'), "bbbb".into()));

    daemon.reload(&pool(&(servers([&c, &b]) + &checks))).unwrap();
    assert_eq!(servers_reached(&address, 4), "bbbb");
    c.set(200);
    wait_for_states(&daemon, "UU");
    assert_eq!((servers_reached(&address, 4).matches('c').count(), a.server.accepted()), (2, 0));
}

#[test]
fn a_reload_that_removes_the_checks_releases_the_waiting_clients() {
    let a = Node::new('a', None);
    let daemon = Daemon::start(&pool(&(servers([&a]) + CHECKS)));
    let client = waiting_client(&daemon);
    daemon
        .reload(&pool(&format!("servers = {{ name = 'a', address = '{}' }}", a.server.address())))
        .unwrap();
    assert_eq!(server_name(&client), Some('a'));
}

#[test]
fn a_check_that_began_before_a_reload_does_not_pass_under_the_new_rules() {
    let a = Node::new('a', None);
    let checks = CHECKS.replace("'10ms'", "'1h'").replace("fall = 2", "fall = 1");
    let daemon = Daemon::start(&pool(&(servers([&a]) + &checks)));
    wait_until("the first check", || a.agent.accepted() == 1);
    daemon.reload(&pool(&(servers([&a]) + &checks.replace("fall", "status = 204, fall")))).unwrap();
    a.set(200);
    wait_for_states(&daemon, "D");
}

#[test]
fn the_wait_for_a_first_check_ends_at_connect_timeout() {
    let a = Node::new('a', None);
    let daemon = Daemon::start(&pool(
        &(servers([&a]) + &CHECKS.replace("connect_timeout = '1m'", "connect_timeout = '50ms'")),
    ));
    assert_eq!((servers_reached(&daemon.address("in"), 1), a.server.accepted()), ("-".into(), 0));
    daemon.wait_for_log(&["cannot connect to any server", "checks are not decided"]);
}

#[test]
fn with_all_down_a_protocol_refuses_unless_told_to_try() {
    let a = Node::new('a', Some(503));
    for (more, expected) in [("", "--"), ("all_down = 'try'", "aa")] {
        let daemon = Daemon::start(&pool(&format!("{}{CHECKS}\n{more}", servers([&a]))));
        assert_eq!(servers_reached(&daemon.address("in"), 2), expected);
        wait_for_states(&daemon, "D");
        assert_eq!(servers_reached(&daemon.address("in"), 2), expected);
        assert_eq!(server_status(&daemon, 0).last_check.unwrap(), "HTTP 503");
        let table = operate(&daemon, "status");
        assert!(
            table.contains("LAST CHECK")
                && table.lines().any(|it| it.contains("down") && it.contains("HTTP 503"))
        );
    }
}

#[test]
fn a_lone_server_that_refuses_its_clients_is_found_to_be_back_without_checks() {
    let mut a = named_server('a');
    a.stop();
    let daemon = Daemon::start(&pool(&format!("servers = '{}'\nall_down = 'refuse'", a.address())));
    assert_eq!(servers_reached(&daemon.address("in"), 6), "------");
    assert_eq!(server_status(&daemon, 0).connect_failures, 3);
    a.restart();
    wait_for_states(&daemon, "U");
}

#[test]
fn a_check_elsewhere_has_no_proxy_header_and_reads_its_bytes_again_at_a_reload() {
    let (traffic, agent, secrets) = (Server::tcp(), Server::tcp(), tempfile::tempdir().unwrap());
    let (port, file) = (port_of(agent.address()), secrets.path().join("send"));
    for place in [
        format!("port = {port}"),
        format!("address = '{}'", agent.address()),
        format!("address = 'localhost', port = {port}"),
    ] {
        fs::write(&file, "AUTH hunter2\r\n").unwrap();
        let config = pool(&format!(
            "servers = '{}'\nsend_proxy = 'v1'\nhealth = {{ {place}, interval = '1h', timeout = '1m', send = {{ file = {file:?} }} }}",
            traffic.address()
        ));
        let daemon = Daemon::start(&config);
        assert_eq!(agent.accept().rest(), b"AUTH hunter2\r\n");
        wait_for_states(&daemon, "U");
        fs::write(&file, "new").unwrap();
        daemon.reload(&config).unwrap();
        assert_eq!(agent.accept().rest(), b"new");
        fs::remove_file(&file).unwrap();
        assert!(daemon.reload(&config).unwrap_err().to_string().contains("cannot read"));
        assert!(!daemon.log().contains("hunter2"));
    }
}

#[test]
fn frames_wait_for_a_pass_and_no_key_moves_at_the_start() {
    let collectors: [Collector; 2] = Collector::several();
    let nodes = ['a', 'b'].map(|name| Node::new(name, None));
    let entries = [0, 1].map(|at| {
        nodes[at].entry("").replace(nodes[at].server.address(), collectors[at].address())
    });
    let keys = format!(
        "[upstream.pool]\nservers = [{}]\nbalance = 'hash'\nkey.until = ' '\n{CHECKS}",
        entries.join(", ")
    );
    let daemon =
        Daemon::start(&listener("'line', { type = 'forward', to = 'pool', per = 'frame' }", &keys));
    let (client, lines) =
        (waiting_client(&daemon), String::from_iter((0..100).map(|key| format!("{key} x\n"))));
    client.put(&lines);
    nodes[0].set(200);
    wait_for_states(&daemon, "U?");
    nodes[0].wait_for_checks(3);
    nodes[1].set(200);
    crate::frames::collector::wait_for_lines(&collectors, 100);
    let first = collectors.each_ref().map(Collector::bytes);
    client.put(&lines);
    collectors.iter().zip(first).for_each(|(collector, first)| collector.expect(first.repeat(2)));
}

#[test]
fn requests_wait_for_a_pass_and_fail_with_no_server_up() {
    for balance in
        ["", "balance = 'first'", "balance = 'hash'\nkey.until = ' '\nunavailable = 'queue'"]
    {
        let [a, b] = ['a', 'b'].map(|name| Node::beside(Server::start(echo), name, None));
        let keys = format!(
            "{}{CHECKS}\n{balance}\nrequests = {{ timeout = '1m', on_failure = 'failed' }}",
            servers([&a, &b])
        );
        let daemon = Daemon::start(
            &crate::requests::config("127.0.0.1:0", "'line'", &[], "")
                .replace("servers = []", &keys),
        );
        let (client, lines) =
            (daemon.connect("in"), String::from_iter((0..20).map(|key| format!("{key} x\n"))));
        client.put(&lines);
        let waiting = || {
            daemon
                .upstream("pool")
                .servers
                .iter()
                .map(|it| it.requests.as_ref().unwrap().waiting)
                .sum::<u64>()
        };
        wait_until("requests to wait", || waiting() > 0);
        assert_eq!(a.server.accepted() + b.server.accepted(), 0);
        [&a, &b].iter().for_each(|node| node.set(200));
        client.expect(&lines);
        [&a, &b].iter().for_each(|node| node.set(503));
        wait_for_states(&daemon, "DD");
        client.put("1 x\n");
        assert_eq!(line_from(&client), "failed\n");
    }
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn dns_adds_a_server_that_is_checked_at_once_and_removes_one_with_its_clients() {
    in_namespace(|| {
        let _servers = [('a', 2), ('b', 3)]
            .map(|(name, host)| greeting(Server::at(&format!("127.0.0.{host}:5432")), name));
        let hosts = Hosts::new("");
        for expand in [true, false] {
            hosts.set("127.0.0.2 db.test\n");
            let daemon = Daemon::start(&pool(&format!(
                "servers = {{ address = 'db.test:5432', expand = {expand} }}\ndns_refresh = '20ms'\n\
                 on_remove = 'close'\nhealth = {{ interval = '1h', timeout = '1m' }}"
            )));
            let old = daemon.connect("in");
            assert_eq!(server_name(&old), Some('a'));
            hosts.set("127.0.0.3 db.test\n");
            expect_closed_without_data(&old);
            assert_eq!(servers_reached(&daemon.address("in"), 2), "bb");
            daemon.wait_for_closed("in", "server_removed", 1);
        }
    });
}
