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

/// A dual-stack socket shows IPv4 peers as mapped IPv6 addresses; nothing above the engine should see those.
pub(in crate::engine) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}
