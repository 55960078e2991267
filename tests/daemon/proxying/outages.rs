//! Dark peers, moved names, and failures that are this machine's own.

use std::fs;
use std::io::{ErrorKind, Write};
use std::sync::mpsc::channel;

use pipewright::daemon::admin::report::ServerState;

use super::helpers::*;
use crate::support::*;

const PER_FRAME: &str = "'line', { type = 'forward', to = 'pool', per = 'frame' }";

fn set_local_ports(first: u16, last: u16) {
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", format!("{first} {last}")).unwrap();
}

#[test]
fn a_client_that_uploads_to_a_refusing_server_gets_a_reset() {
    let port = Port::reserve();
    let daemon = Daemon::start(&listener(&forward(&port.address()), ""));
    // The reset may come at any of these steps, and is reported only once.
    let error = try_connect(&daemon.address("in")).map(|client| {
        (&client).write_all(&vec![0; 5 * MIB]).err().map(|error| error.kind()).or(client.drain().1)
    });
    assert_eq!(error.unwrap_or_else(|error| Some(error.kind())), Some(ErrorKind::ConnectionReset));
}

#[test]
fn a_dark_server_ends_its_connection_at_ack_timeout_and_is_ejected() {
    let (a, b) = (named_server('a'), named_server('b'));
    let keys = format!("servers = {:?}\nsocket.ack_timeout = '500ms'", [a.address(), b.address()]);
    let daemon = Daemon::start(&pool(&keys));
    let (first, second) = (daemon.connect("in"), daemon.connect("in"));
    let names = [&first, &second].map(server_name);
    let (to_a, to_b) = if names[0] == Some('a') { (first, second) } else { (second, first) };
    a.set_dark(true);
    to_a.put("hello");
    assert_eq!(to_a.drain(), (vec![], Some(ErrorKind::ConnectionReset)));
    daemon.wait_for_closed("in", "ack_timeout", 1);
    wait_for_state(&daemon, 0, ServerState::Down);
    assert_eq!(daemon.listener("in").bytes_lost, 5);
    to_b.round_trip("still here");
}

#[test]
fn a_dark_client_is_closed_at_ack_timeout_and_does_not_count_against_its_server() {
    let server = Server::tcp();
    let more = format!(
        "socket.ack_timeout = '500ms'\n[upstream.pool]\nservers = '{}'\nsocket.ack_timeout = '500ms'",
        server.address()
    );
    let daemon = Daemon::start(&listener(&forward("pool"), &more));
    let (client, stream) = (daemon.connect("in"), server.accept());
    set_dark(&client, true);
    stream.put("anybody there?");
    daemon.wait_for_closed("in", "ack_timeout", 1);
    assert_eq!(stream.drain().1, Some(ErrorKind::ConnectionReset));
    assert_eq!(server_status(&daemon, 0).state, ServerState::Up);
}

#[test]
fn a_check_that_fails_after_health_was_removed_ejects_nothing() {
    let (sender, checks) = channel();
    let server = Server::start(move |stream| {
        stream.drain();
        let _ = sender.send(());
    });
    let servers = format!("servers = '{}'\n", server.address());
    let health = "health = { interval = '1h', timeout = '1s', fall = 1, expect = 'ok' }";
    let daemon = Daemon::start(&pool(&(servers.clone() + health)));
    wait_until("the check to begin", || server.open() == 1);
    daemon.reload(&pool(&servers)).unwrap();
    checks.recv_timeout(TIMEOUT).unwrap();
    daemon.control().health().unwrap();
    assert_eq!(server_status(&daemon, 0).state, ServerState::Up);
}

#[test]
fn failing_udp_checks_are_logged_once() {
    let (closed, open) = (Udp::refusing(), Udp::loopback());
    let keys = format!(
        "[upstream.pool]\nservers = {:?}\n\
         health = {{ interval = '20ms', timeout = '10s', send = 'ping', expect = 'pong' }}",
        [closed.address(), open.address()]
    );
    let daemon = Daemon::start(&listener_on("udp://127.0.0.1:0", &forward("pool"), &keys));
    for _ in 0..20 {
        open.send_to(b"pong", open.expect("ping")).unwrap();
    }
    daemon.wait_for_log(&["server is down"]);
    assert_eq!(daemon.log_lines(&["WARN"]).len(), 1, "{}", daemon.log());
}

#[test]
fn reloads_of_a_large_upstream_with_rare_checks_leave_no_memory_behind() {
    let port = Port::reserve();
    let server = |name| format!("{{ name = 's{name}', address = '{}' }}", port.address());
    let servers = Vec::from_iter((0..300).map(server)).join(",");
    let config = |round| {
        pool(&format!("servers = [{servers}]\nhealth = {{ interval = '1h', rise = {round} }}"))
    };
    let daemon = Launch::new(&config(1)).env("MALLOC_TRIM_THRESHOLD_", "131072").start();
    (2..20).for_each(|round| drop(daemon.reload(&config(round)).unwrap()));
    let before = daemon.rss();
    (20..150).for_each(|round| drop(daemon.reload(&config(round)).unwrap()));
    // Keeping each reload's options would take 6 MiB.
    wait_until("the memory to return", || daemon.rss() < before + 2 * MIB);
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn datagrams_follow_a_name_whose_old_address_stays_silent() {
    in_namespace(|| {
        let hosts = Hosts::new("127.0.0.2 stats.test\n");
        let [old, new] = ["127.0.0.2:8125", "127.0.0.3:8125"].map(Udp::on);
        let keys = "[upstream.pool]\nservers = 'udp://stats.test:8125'\ndns_refresh = '50ms'";
        let daemons = [PER_FRAME.into(), forward("pool")].map(|pipeline: String| {
            Daemon::start(&listener_on("udp://127.0.0.1:0", &pipeline, keys))
        });
        let clients = daemons.each_ref().map(|daemon| Udp::client_of(daemon.socket_address("in")));
        for client in &clients {
            client.put("before");
            old.expect("before");
        }
        hosts.set("127.0.0.3 stats.test\n");
        daemons.iter().for_each(|daemon| drop(daemon.wait_for_log(&["resolved", "127.0.0.3"])));
        wait_until("the new link", || server_status(&daemons[0], 0).connections_total == 2);
        daemons[1].wait_for_closed("in", "server_down", 1);
        for client in &clients {
            client.put("after");
            new.expect("after");
        }
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_udp_server_that_nobody_answers_arp_for_is_ejected() {
    in_namespace(|| {
        for command in [
            "link add lan type veth peer name other",
            "address add 192.0.2.1/24 dev lan",
            "link set lan up",
            "link set other up",
        ] {
            run("ip", &Vec::from_iter(command.split(' ')));
        }
        fs::write("/proc/sys/net/ipv4/neigh/lan/retrans_time_ms", "100").unwrap();
        let good = Udp::loopback();
        let keys =
            format!("[upstream.pool]\nservers = ['udp://192.0.2.2:8125', '{}']", good.address());
        let daemon = Daemon::start(&listener(PER_FRAME, &keys));
        let (client, mut sent) = (daemon.connect("in"), 0);
        wait_until("the ejection", || {
            client.put("a\nb\n");
            sent += 2;
            server_status(&daemon, 0).state == ServerState::Down
        });
        assert!(server_status(&daemon, 0).last_error.unwrap().contains("No route to host"));
        // Once it has failed, it is tried with single datagrams, which are not lost.
        let lost = server_status(&daemon, 0).frames_written;
        client.put("c\nd\n");
        (0..sent + 2 - lost).for_each(|_| drop(good.get()));
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn running_out_of_local_ports_fails_only_the_extra_clients() {
    in_namespace(|| {
        let _servers = [('a', 1), ('b', 2)]
            .map(|(name, port)| greeting(Server::at(&format!("127.0.0.1:{port}")), name));
        let keys = "[upstream.pool]\non_down = 'close'\n\
                    servers = ['127.0.0.1:1', { address = '127.0.0.1:2', backup = true }]";
        let daemon = Daemon::start(&listener_on("unix:${DIR}/in", &forward("pool"), keys));
        set_local_ports(40_000, 40_049);
        let connect_one =
            |_| Some(daemon.connect("in")).filter(|client| server_name(client) == Some('a'));
        let served: Vec<_> = (0..56).filter_map(connect_one).collect();
        assert_eq!(served.len(), 50);
        served.iter().for_each(|client| client.round_trip("undisturbed"));
        let primary = server_status(&daemon, 0);
        assert_eq!((primary.state, primary.connect_failures), (ServerState::Up, 0));
        daemon.wait_for_log(&["no local port is free"]);
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_socket_that_would_connect_to_itself_is_a_failed_connect() {
    in_namespace(|| {
        set_local_ports(40_000, 40_000);
        for server in ["127.0.0.1:40000", "udp://127.0.0.1:40000"] {
            let keys = format!("[upstream.pool]\nservers = '{server}'");
            let daemon = Daemon::start(&listener_on("unix:${DIR}/in", PER_FRAME, &keys));
            daemon.connect("in").put("kept\n");
            wait_for_state(&daemon, 0, ServerState::Down);
            let status = daemon.upstream("pool");
            assert_eq!((status.frames_written, status.frames_queued), (0, 1), "{server}");
        }
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn checks_get_past_a_names_dark_address() {
    in_namespace(|| {
        let _hosts = Hosts::new("127.0.0.2 db.test\n127.0.0.3 db.test\n");
        let [dark, good] = [('a', 2), ('b', 3)]
            .map(|(name, host)| greeting(Server::at(&format!("127.0.0.{host}:5432")), name));
        dark.set_dark(true);
        let keys =
            "servers = 'db.test:5432'\nconnect_timeout = '1h'\nhealth = { interval = '50ms' }";
        let daemon = Daemon::start(&pool(keys));
        wait_until("several checks", || good.accepted() >= 5);
        assert_eq!(servers_reached(&daemon.address("in"), 2), "bb");
        assert_eq!(daemon.log_lines(&["server is down"]), [""; 0]);
    });
}
