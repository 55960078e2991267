//! Who gets in, how many, and how fast: `ip_filter`, `limit`, `max_connections` and `throttle`.

use std::time::Instant;

use super::helpers::{
    connect_from, expect_closed_without_data, forward, listener, named_server, proxy_v1,
    server_name, servers_reached, wait_for_refused,
};
use super::proxy_protocol::TRUSTING;
use crate::support::{Daemon, KIB, Server, Stream, connect, random_bytes, wait_for, wait_until};

/// Runs `test` with `guard` in each of the two pipelines, in front of the server `a`.
fn in_either_pipeline(guard: &str, test: impl Fn(&Daemon, &str, &Server)) {
    for on_accept in [true, false] {
        let server = named_server('a');
        let forward = forward(server.address());
        let daemon = Daemon::start(&match on_accept {
            true => listener(&forward, &format!("accept_pipeline = {guard}")),
            false => listener(&format!("{guard}, {forward}"), ""),
        });
        test(&daemon, &daemon.address("in"), &server);
    }
}

fn admitted(client: Stream) -> Option<Stream> {
    server_name(&client).map(|_| client)
}

#[test]
fn deny_wins_over_allow_and_an_allow_list_denies_the_rest() {
    let filter = "{ type = 'ip_filter', allow = '127.0.1.0/24', deny = '127.0.1.128/25' }";
    in_either_pipeline(filter, |daemon, address, server| {
        expect_closed_without_data(&connect_from("127.0.1.128", address));
        expect_closed_without_data(&connect_from("127.0.2.1", address));
        assert_eq!(server_name(&connect_from("127.0.1.127", address)), Some('a'));
        wait_for_refused(daemon, "ip_filter", 2);
        assert_eq!(server.accepted(), 1);
    });
}

#[test]
fn per_ip_holds_across_workers_and_frees_its_slots() {
    in_either_pipeline("{ type = 'limit', per_ip = 3 }", |daemon, address, server| {
        let rush: Vec<_> = (0..20).map(|_| connect(address)).collect();
        let mut inside: Vec<_> = rush.into_iter().filter_map(admitted).collect();
        assert_eq!((inside.len(), server.accepted()), (3, 3));
        wait_for_refused(daemon, "per_ip", 17);
        assert_eq!(server_name(&connect_from("127.0.0.2", address)), Some('a'));

        inside.pop().unwrap().reset();
        let _next = wait_for("the place to be free", || admitted(connect(address)));
        expect_closed_without_data(&connect(address));
    });
}

#[test]
fn per_ip_remembers_open_connections_across_a_reload() {
    let server = named_server('a');
    let config = |per_ip: u32| {
        let limit = format!("{{ type = 'limit', per_ip = {per_ip} }}");
        listener(&format!("{limit}, {}", forward(server.address())), "")
    };
    let daemon = Daemon::start(&config(1));
    let _first = admitted(daemon.connect("in")).unwrap();
    daemon.reload(&config(2)).unwrap();
    let _second = admitted(daemon.connect("in")).unwrap();
    expect_closed_without_data(&daemon.connect("in"));
}

#[test]
fn rate_holds_across_workers_and_recovers() {
    in_either_pipeline("{ type = 'limit', rate = 10 }", |daemon, address, _| {
        let start = Instant::now();
        let served = servers_reached(address, 100).matches('a').count();
        let allowed = 11.0 + 10.0 * start.elapsed().as_secs_f64();
        assert!(served >= 10 && served as f64 <= allowed, "{served} served, {allowed} allowed");
        wait_for_refused(daemon, "rate", 100 - served as u64);
        wait_until("the rate to allow another", || servers_reached(address, 1) == "a");
    });
}

#[test]
fn behind_a_proxy_header_filters_and_limits_see_the_real_client() {
    let server = named_server('a');
    let guards = "{ type = 'ip_filter', allow = '192.0.2.0/24' }, { type = 'limit', per_ip = 1 }";
    let pipeline = format!("{TRUSTING}, {guards}, {}", forward(server.address()));
    let daemon = Daemon::start(&listener(&pipeline, ""));
    let claiming = |client: &str, service: &str| {
        let stream = daemon.connect("in");
        stream.put([&proxy_v1(client, service)[..], b"payload"].concat());
        admitted(stream)
    };
    let first = claiming("192.0.2.1:1", "10.0.0.1:1").unwrap();
    let _second = claiming("192.0.2.2:1", "10.0.0.1:1").unwrap();
    assert!(claiming("192.0.2.1:2", "10.0.0.1:1").is_none());
    assert!(claiming("[::ffff:192.0.2.1]:3", "[::1]:1").is_none());
    assert!(claiming("192.0.3.1:1", "10.0.0.1:1").is_none());
    wait_for_refused(&daemon, "per_ip", 2);
    wait_for_refused(&daemon, "ip_filter", 1);
    assert_eq!(server.accepted(), 2);
    drop(first);
    wait_for("the place to be free", || claiming("192.0.2.1:4", "10.0.0.1:1"));
}

#[test]
fn at_max_connections_clients_wait_their_turn() {
    let daemon = Daemon::start(&listener("'echo'", "max_connections = 2"));
    let clients: Vec<_> = (0..6).map(|_| daemon.connect("in")).collect();
    for (index, client) in clients.into_iter().enumerate() {
        client.round_trip("served");
        assert!(daemon.listener("in").connections_total <= index as u64 + 2);
    }
}

#[test]
fn throttle_holds_each_direction_to_its_rate_and_loses_nothing() {
    for direction in ["read", "write"] {
        let server = Server::start(crate::support::echo);
        let throttle = format!("{{ type = 'throttle', {direction} = '512KiB' }}");
        let daemon =
            Daemon::start(&listener(&format!("{throttle}, {}", forward(server.address())), ""));
        let (client, payload, start) =
            (daemon.connect("in"), random_bytes(1, 1024 * KIB), Instant::now());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                client.put(&payload);
                client.finish();
            });
            assert!(client.rest() == payload);
        });
        // The payload takes two seconds, less a burst of at most one. A busy machine only makes it
        // slower.
        assert!(start.elapsed().as_millis() >= 950, "{direction}");
    }
}
