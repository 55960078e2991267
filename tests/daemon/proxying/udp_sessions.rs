//! UDP sessions: their timeout, their limit, admission and shutdown.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, waitpid};

use super::helpers::{Udp, forward, in_namespace, server_status, wait_for_refused};
use super::udp::start;
use crate::support::{Daemon, MIB, Server, count, wait_until};

fn freeze(daemon: &Daemon) {
    daemon.signal(Signal::SIGSTOP);
    waitpid(daemon.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
}

#[test]
fn traffic_either_way_keeps_one_source_port_until_the_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(1500);
    let server = Udp::loopback();
    let (daemon, client) = start(&forward(&server.address()), "session_timeout = '1500ms'");
    let port = client.round_trip_with(&server, "first");
    // Any two gaps together exceed the timeout, so traffic in each direction must restart it.
    let mut last = Instant::now();
    for from_client in [true, false, true] {
        thread::sleep(TIMEOUT * 6 / 10);
        last = Instant::now();
        if from_client {
            client.put("request");
            assert_eq!(server.expect("request"), port);
        } else {
            server.send_to(b"push", port).unwrap();
            client.expect("push");
        }
    }
    daemon.wait_for_closed("in", "session_timeout", 1);
    assert!(last.elapsed() >= TIMEOUT * 9 / 10);
    client.round_trip_with(&server, "again");
    assert_eq!(daemon.listener("in").connections_total, 2);
}

#[test]
fn ten_times_the_cap_leaves_a_bounded_table_that_empties() {
    let server = Udp::loopback();
    let (daemon, _) =
        start(&forward(&server.address()), "max_connections = 20\nsession_timeout = '1s'");
    let (address, baseline) = (daemon.socket_address("in"), daemon.descriptors());
    let clients: Vec<_> = (0..200).map(|_| Udp::client_of(address)).collect();
    freeze(&daemon);
    clients.iter().for_each(|client| client.put("x"));
    daemon.signal(Signal::SIGCONT);
    wait_for_refused(&daemon, "session_limit", 180);
    daemon.wait_for_closed("in", "session_timeout", 20);
    assert_eq!(daemon.listener("in").connections_total, 20);
    assert_eq!(daemon.connections(), []);
    wait_until("the servers' sockets to close", || daemon.descriptors() <= baseline);
    (0..20).for_each(|_| _ = server.expect("x"));
    clients[199].round_trip_with(&server, "room again");
}

#[test]
fn a_flood_of_sources_disturbs_no_session_and_no_stream() {
    let config = "[listener.in]\nbind = ['udp://127.0.0.1:0', '127.0.0.1:0']\n\
                  pipeline = 'echo'\nmax_connections = 50";
    let daemon = Daemon::start(config);
    let (address, memory) = (daemon.socket_address("in"), daemon.rss());
    let regular = Udp::client_of(address);
    regular.round_trip("before");
    for round in 1..=100 {
        for host in 1..=100 {
            Udp::client_from(&format!("127.1.{round}.{host}"), address).put("flood");
        }
        regular.round_trip(format!("round {round}"));
    }
    wait_for_refused(&daemon, "session_limit", 10_000 - 49);
    assert_eq!(daemon.listener("in").connections_open, 50);
    crate::support::connect(&daemon.listener("in").addresses[1]).round_trip("a stream");
    assert!(daemon.rss() < memory + 8 * MIB);
    assert!(daemon.log().lines().count() < 200);
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_flood_that_takes_every_local_port_is_not_the_servers_fault() {
    in_namespace(|| {
        let server = Udp::on("127.0.0.1:53");
        let upstream = "[upstream.pool]\nservers = 'udp://127.0.0.1:53'\non_down = 'close'";
        let (daemon, regular) = start(&forward("pool"), upstream);
        let session = regular.round_trip_with(&server, "before");
        let address = daemon.socket_address("in");
        let flood: Vec<_> = (0..30).map(|_| Udp::client_of(address)).collect();
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "2000 2009").unwrap();
        flood.iter().for_each(|client| client.put("flood"));
        daemon.wait_for_closed("in", "connect_failed", 20);
        assert_eq!(server_status(&daemon, 0).connect_failures, 0);
        assert_eq!(count(&daemon.listener("in").frames_dropped, "closed"), 20);
        (0..10).for_each(|_| _ = server.expect("flood"));
        assert_eq!(regular.round_trip_with(&server, "after"), session);
    });
}

#[test]
fn what_the_kernel_drops_is_counted_and_logged() {
    let (daemon, client) = start("'discard'", "socket = { recv_buffer = '8KiB' }");
    freeze(&daemon);
    (0..500).for_each(|_| client.put([0; 100]));
    daemon.signal(Signal::SIGCONT);
    wait_until("every datagram to be accounted for", || {
        let status = daemon.listener("in");
        status.bytes_in / 100 + count(&status.frames_dropped, "kernel") == 500
    });
    daemon.wait_for_log(&["the kernel dropped datagrams"]);
}

#[test]
fn replies_that_the_kernel_drops_are_counted_too() {
    let server = Udp::loopback();
    let upstream = format!(
        "[upstream.pool]\nservers = '{}'\nsocket = {{ recv_buffer = '8KiB' }}",
        server.address()
    );
    let (daemon, client) = start(&forward("pool"), &upstream);
    let session = client.round_trip_with(&server, "");
    freeze(&daemon);
    (0..500).for_each(|_| _ = server.send_to(&[0; 100], session).unwrap());
    daemon.signal(Signal::SIGCONT);
    wait_until("every reply to be accounted for", || {
        let status = daemon.listener("in");
        status.bytes_out / 100 + count(&status.frames_dropped, "kernel") == 500
    });
    daemon.wait_for_log(&["the kernel dropped"]);
}

#[test]
fn filters_and_limits_guard_sessions_in_either_pipeline() {
    let guards = "{ type = 'ip_filter', deny = '127.0.0.2' }, { type = 'limit', per_ip = 1 }";
    for (pipeline, more) in [
        ("'echo'".to_owned(), format!("accept_pipeline = [{guards}]")),
        (format!("{guards}, 'echo'"), String::new()),
    ] {
        let (daemon, first) = start(&pipeline, &more);
        let address = daemon.socket_address("in");
        first.round_trip("admitted");
        let refused = ["127.0.0.2", "127.0.0.1"].map(|source| Udp::client_from(source, address));
        refused.iter().for_each(|client| client.put("refused"));
        wait_for_refused(&daemon, "ip_filter", 1);
        wait_for_refused(&daemon, "per_ip", 1);
        Udp::client_from("127.0.0.3", address).round_trip("admitted");
        assert_eq!(daemon.listener("in").bytes_out, 16);

        let session = daemon.connections().into_iter().find(|c| c.peer.starts_with("127.0.0.1:"));
        daemon.control().kill(session.unwrap().id).unwrap();
        daemon.wait_for_closed("in", "killed", 1);
        refused[1].round_trip("its place is free");
    }
}

#[test]
fn datagrams_received_before_a_stop_are_flushed() {
    for per in ["connection", "frame"] {
        let server = Server::tcp();
        let pipeline =
            format!("'line', {{ type = 'forward', to = '{}', per = '{per}' }}", server.address());
        let config = super::helpers::listener_on("udp://127.0.0.1:0", &pipeline, "");
        let mut daemon = Daemon::start(&config.replace("worker_threads = 2", "worker_threads = 1"));
        let client = Udp::client_of(daemon.socket_address("in"));
        let lines: Vec<_> = (0..150).map(|number| format!("{number}\n")).collect();
        freeze(&daemon);
        lines.iter().for_each(|line| client.put(line));
        daemon.signal(Signal::SIGTERM);
        daemon.signal(Signal::SIGCONT);
        assert_eq!(String::from_utf8(server.accept().rest()).unwrap(), lines.concat(), "{per}");
        assert_eq!(daemon.wait_for_exit().code(), Some(0));
        assert_eq!(daemon.log_lines(&["without waiting"]), [""; 0]);
    }
}

#[test]
fn an_open_session_does_not_hold_up_a_stop() {
    let server = Udp::loopback();
    let (mut daemon, client) = start(&forward(&server.address()), "");
    client.round_trip_with(&server, "open");
    daemon.stop();
    assert_eq!(daemon.log_lines(&["without waiting"]), [""; 0]);
}

#[test]
fn at_the_cap_a_new_per_frame_source_replaces_an_idle_session() {
    let server = Server::tcp();
    let pipeline = format!(
        "{{ type = 'ip_filter', deny = '127.0.0.2' }}, 'line', \
         {{ type = 'forward', to = '{}', per = 'frame' }}",
        server.address()
    );
    let config =
        super::helpers::listener_on("udp://127.0.0.1:0", &pipeline, "max_connections = 20");
    let daemon = Daemon::start(&config.replace("worker_threads = 2", "worker_threads = 1"));
    let address = daemon.socket_address("in");
    let regular = Udp::client_of(address);
    regular.put("regular");
    let collector = server.accept();
    collector.expect("regular\n");
    for round in 1..=20 {
        for host in 1..=10 {
            Udp::client_from(&format!("127.1.{round}.{host}"), address).put("once");
        }
        collector.expect("once\n".repeat(10));
        regular.put("regular");
        collector.expect("regular\n");
    }
    daemon.wait_for_closed("in", "finished", 181);
    // The regular sender kept its session.
    assert_eq!(daemon.listener("in").connections_total, 201);

    Udp::client_from("127.0.0.2", address).put("refused");
    daemon.wait_for_closed("in", "refused", 1);
    assert_eq!(daemon.listener("in").connections_open, 20);

    // Many more sources than the limit, within one turn of the loop.
    freeze(&daemon);
    (1..=100).for_each(|host| Udp::client_from(&format!("127.2.0.{host}"), address).put("burst"));
    daemon.signal(Signal::SIGCONT);
    collector.expect("burst\n".repeat(100));
    wait_until("the table to be at its cap", || daemon.listener("in").connections_open == 20);
}

#[test]
fn a_burst_past_the_kernels_default_buffer_is_kept() {
    let sysctl = |name| std::fs::read_to_string(format!("/proc/sys/net/core/{name}")).ok();
    let size = |name| sysctl(name).and_then(|text| text.trim().parse::<usize>().ok());
    let Some((usual, most)) = size("rmem_default").zip(size("rmem_max")) else {
        return eprintln!("skipped: the kernel's buffer sizes cannot be read");
    };
    // The kernel grants twice what it is asked for, and charges a large datagram a little extra.
    let datagrams = (usual * 5 / 4).min(most.min(4 * MIB) * 3 / 2) / 30_000 + 1;
    let (daemon, client) = start("'discard'", "");
    freeze(&daemon);
    (0..datagrams).for_each(|_| client.put([0; 30_000]));
    daemon.signal(Signal::SIGCONT);
    wait_until("every datagram", || daemon.listener("in").bytes_in == datagrams as u64 * 30_000);
}

#[test]
fn heartbeats_to_either_side_keep_no_session_alive() {
    const BEATS: &str = "{ type = 'idle', write = '50ms', heartbeat = 'beat' }";
    let server = Udp::loopback();
    let upstream = format!("[upstream.pool]\nservers = '{}'\npipeline = {BEATS}", server.address());
    let settings = format!("session_timeout = '500ms'\n{upstream}");
    let (daemon, client) = start(&format!("{BEATS}, {}", forward("pool")), &settings);
    client.put("request");
    client.expect("beat");
    server.expect("request");
    server.expect("beat");
    daemon.wait_for_closed("in", "session_timeout", 1);
}
