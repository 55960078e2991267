//! The addresses of a channel, as handlers and logs see them.

use std::fmt;
use std::net::SocketAddr;

/// The two ends of a connection, where they have IP addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub peer: Option<SocketAddr>,
    pub local: Option<SocketAddr>,
}

/// The other end of a channel, as logs show it.
#[derive(Clone, Copy, Debug)]
pub struct Peer(pub Option<SocketAddr>);
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(address) => address.fmt(f),
            None => f.write_str("unix"),
        }
    }
}

/// Converts a mapped IPv6 address to IPv4. A dual-stack socket reports IPv4 peers that way, and
/// code above the engine should not see it.
pub(in crate::engine) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}
