//! The PROXY protocol header that `send_proxy` opens a connection with.

use std::net::{IpAddr, SocketAddr};

use ppp::{v1, v2};

use crate::engine::Addresses;
use crate::upstream::options::ProxyVersion;

/// Whom a connection is made for.
#[derive(Clone, Copy)]
pub struct Client {
    pub addresses: Addresses,
    pub is_datagram: bool,
}

pub fn for_client(version: ProxyVersion, client: Client) -> Vec<u8> {
    let pair = client.addresses.peer.zip(client.addresses.local).map(in_one_family);
    let protocol = match pair {
        None => v2::Protocol::Unspecified,
        Some(_) if client.is_datagram => v2::Protocol::Datagram,
        Some(_) => v2::Protocol::Stream,
    };
    match version {
        ProxyVersion::V1 => line(pair),
        ProxyVersion::V2 => block(v2::Command::Proxy, protocol, pair),
    }
}

/// For a connection of the daemon's own, such as a health check, whose socket has the addresses
/// `own`. Version 1 has no LOCAL, and a server may refuse UNKNOWN, so the daemon names itself.
pub fn for_daemon(version: ProxyVersion, own: Option<Addresses>) -> Vec<u8> {
    match version {
        ProxyVersion::V1 => line(own.and_then(|own| own.local.zip(own.peer)).map(in_one_family)),
        ProxyVersion::V2 => block(v2::Command::Local, v2::Protocol::Unspecified, None),
    }
}

/// The source and the destination.
type Pair = (SocketAddr, SocketAddr);

fn line(pair: Option<Pair>) -> Vec<u8> {
    pair.map_or(v1::Addresses::Unknown, Into::into).to_string().into_bytes()
}

fn block(command: v2::Command, protocol: v2::Protocol, pair: Option<Pair>) -> Vec<u8> {
    let addresses = pair.map_or(v2::Addresses::Unspecified, Into::into);
    // Only a payload past 64 KiB can fail, and this has none.
    v2::Builder::with_addresses(v2::Version::Two | command, protocol, addresses)
        .build()
        .unwrap_or_default()
}

/// A header has one family for both addresses, so a mixed pair is written as IPv6.
fn in_one_family((peer, local): Pair) -> Pair {
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if peer.is_ipv6() || local.is_ipv6() => {
            SocketAddr::new(ip.to_ipv6_mapped().into(), address.port())
        }
        _ => address,
    };
    (widen(peer), widen(local))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client(peer: &str, local: &str) -> Client {
        let addresses = Addresses { peer: peer.parse().ok(), local: local.parse().ok() };
        Client { addresses, is_datagram: false }
    }

    #[test]
    fn version_1_is_a_line_of_one_family() {
        for (client, line) in [
            (client("192.0.2.1:5", "192.0.2.2:6"), "PROXY TCP4 192.0.2.1 192.0.2.2 5 6\r\n"),
            (client("192.0.2.1:5", "[::1]:6"), "PROXY TCP6 ::ffff:192.0.2.1 ::1 5 6\r\n"),
            (client("unix", "unix"), "PROXY UNKNOWN\r\n"),
        ] {
            assert_eq!(for_client(ProxyVersion::V1, client), line.as_bytes());
        }
    }

    #[test]
    fn version_2_says_local_for_the_daemon_itself() {
        let after_signature = |client| for_client(ProxyVersion::V2, client).split_off(12);
        assert_eq!(for_daemon(ProxyVersion::V2, None)[12..], [0x20, 0, 0, 0]);
        assert_eq!(after_signature(client("unix", "unix")), [0x21, 0, 0, 0]);
        let tcp = after_signature(client("1.2.3.4:5", "6.7.8.9:10"));
        assert_eq!(tcp, [0x21, 0x11, 0, 12, 1, 2, 3, 4, 6, 7, 8, 9, 0, 5, 0, 10]);
    }
}
