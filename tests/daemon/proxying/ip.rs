//! IPv4, IPv6, wildcard binds and shared ports.

use std::io::ErrorKind;
use std::net::SocketAddr;

use super::helpers::{
    Udp, connect_from, expect_closed_without_data, forward, in_namespace, listener_on, own_address,
    proxy_v1, run, wait_for_refused,
};
use crate::support::{Daemon, Launch, Server, connect, random_bytes, try_connect, wait_until};

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_wildcard_udp_bind_replies_from_the_address_that_was_asked() {
    in_namespace(|| {
        run("ip", &["address", "add", "fd00::2/128", "dev", "lo", "nodad"]);
        let (v4, v6) = (["127.0.0.2:53", "127.0.0.3:53"], ["[fd00::2]:53", "[::1]:53"]);
        let both = [v4, v6].concat();
        for (bind, asked) in [("0.0.0.0", &v4[..]), ("[::]", &both), ("", &both)] {
            let _daemon = Daemon::start(&listener_on(&format!("udp://{bind}:53"), "'echo'", ""));
            // One client port sends to several addresses, and each reply must come from the right
            // one.
            let clients = [Udp::on("127.0.0.1:0"), Udp::on("[::1]:0")];
            for address in asked.iter().chain(asked) {
                let client = &clients[usize::from(at(address).is_ipv6())];
                client.send_to(address.as_bytes(), address).unwrap();
                assert_eq!(client.expect(address), at(address), "bound to {bind}");
            }
        }
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_broadcast_is_answered_from_an_address_of_the_host() {
    in_namespace(|| {
        for bind in ["udp://0.0.0.0:67", "udp://:67"] {
            let _daemon = Daemon::start(&listener_on(bind, "'echo'", ""));
            let client = Udp::loopback();
            client.set_broadcast(true).unwrap();
            client.send_to(b"anyone", "127.255.255.255:67").unwrap();
            assert_eq!(client.expect("anyone"), at("127.0.0.1:67"));
        }
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn ipv6_carries_its_own_largest_datagram() {
    in_namespace(|| {
        let server = Udp::on("[::1]:0");
        let daemon = Daemon::start(&listener_on("udp://[::1]:0", &forward(&server.address()), ""));
        let client = Udp::client_of(daemon.socket_address("in"));
        client.round_trip_with(&server, random_bytes(1, 65_527));
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn an_empty_host_takes_both_families_and_shows_ipv4_clients_as_such() {
    in_namespace(|| {
        let server = Server::at("[::1]:81");
        let more = "accept_pipeline = { type = 'ip_filter', deny = '127.0.0.2/32' }\n\
                    [upstream.pool]\nservers = '[::1]:81'\nsend_proxy = 'v1'";
        let daemon = Daemon::start(&listener_on(":80", &forward("pool"), more));
        for address in ["127.0.0.3:80", "[::1]:80"] {
            let client = connect(address);
            server.accept().expect(proxy_v1(&own_address(&client).to_string(), address));
        }
        expect_closed_without_data(&connect_from("127.0.0.2", "127.0.0.1:80"));
        wait_for_refused(&daemon, "ip_filter", 1);
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn v6_only_leaves_ipv4_to_others() {
    in_namespace(|| {
        let v6 = "[listener.in]\nbind = ['[::]:80', 'udp://[::]:80']\npipeline = 'echo'\n\
                  socket = { v6_only = true }\n";
        let daemon = Daemon::start(v6);
        connect("[::1]:80").round_trip("stream");
        Udp::client_of(at("[::1]:80")).round_trip("datagram");
        assert_eq!(try_connect("127.0.0.1:80").unwrap_err().kind(), ErrorKind::ConnectionRefused);

        let v4 = "[listener.v4]\nbind = ['0.0.0.0:80', 'udp://0.0.0.0:80']\npipeline = 'echo'";
        daemon.reload(&format!("{v6}{v4}")).unwrap();
        connect("127.0.0.1:80").round_trip("stream");
        Udp::client_of(at("127.0.0.1:80")).round_trip("datagram");
        assert_eq!(daemon.listener("v4").connections_total, 2);
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn an_empty_host_works_with_ipv6_turned_off() {
    in_namespace(|| {
        std::fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1").unwrap();
        let _daemon =
            Daemon::start("[listener.in]\nbind = [':80', 'udp://:80']\npipeline = 'echo'");
        connect("127.0.0.1:80").round_trip("stream");
        Udp::client_of(at("127.0.0.2:80")).round_trip("datagram");
    });
}

#[test]
fn only_reuse_port_lets_two_daemons_share_a_port() {
    // Use a random address, so that a shared port is never shared with another test.
    let host = format!("127.2.{}.{}", fastrand::u8(1..255), fastrand::u8(1..255));
    for scheme in ["tcp", "udp"] {
        let config = |port: u16, reuse: bool| {
            let more = format!("socket = {{ reuse_port = {reuse} }}");
            listener_on(&format!("{scheme}://{host}:{port}"), "'echo'", &more)
        };
        let alone = Daemon::start(&config(0, false));
        let mut refused = Launch::new(&config(alone.socket_address("in").port(), false)).spawn();
        assert_eq!(refused.wait_for_exit().code(), Some(1));

        let first = Daemon::start(&config(0, true));
        let address = first.socket_address("in");
        let second = Daemon::start(&config(address.port(), true));
        wait_until("both to have served", || {
            match scheme {
                "tcp" => connect(&address.to_string()).round_trip("x"),
                _ => Udp::client_of(address).round_trip("x"),
            }
            [&first, &second].iter().all(|daemon| daemon.listener("in").connections_total > 0)
        });
    }
}

/// The ICMP message with which a router asks `sender` for packets of at most 1280 bytes.
fn fragmentation_needed(sender: SocketAddr, receiver: SocketAddr) -> Vec<u8> {
    let mut message = vec![3, 4, 0, 0, 0, 0, 5, 0];
    message.extend([0x45, 0, 6, 0, 0, 0, 0x40, 0, 64, 17, 0, 0, 127, 0, 0, 1, 127, 0, 0, 1]);
    message
        .extend([sender.port(), receiver.port(), 1516, 0].into_iter().flat_map(u16::to_be_bytes));
    let sum: u32 = message.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    message[2..4].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    message
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_routers_request_for_smaller_packets_does_not_end_a_session() {
    use socket2::{Domain, Protocol, Socket, Type};
    in_namespace(|| {
        let server = Udp::loopback();
        let (daemon, client) = super::udp::start(&forward(&server.address()), "");
        let session = client.round_trip_with(&server, "before");
        let router = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4)).unwrap();
        let notice = fragmentation_needed(session, server.local_addr().unwrap());
        router.send_to(&notice, &at("127.0.0.1:0").into()).unwrap();
        wait_until("the kernel to take note", || {
            run("ip", &["route", "get", "127.0.0.1"]).contains("mtu 1280")
        });
        assert_eq!(client.round_trip_with(&server, [0; 1500]), session);
        assert_eq!(daemon.listener("in").connections_total, 1);
    });
}
