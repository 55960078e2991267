//! UDP peers.

use std::net::{SocketAddr, UdpSocket};
use std::ops::Deref;

use socket2::SockRef;

use crate::support::{KIB, MIB, TIMEOUT};

/// A blocking UDP socket with a timeout, for either end.
pub struct Udp(UdpSocket);

impl Udp {
    pub fn loopback() -> Self {
        Self::on("127.0.0.1:0")
    }

    pub fn on(address: &str) -> Self {
        let socket = UdpSocket::bind(address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        SockRef::from(&socket).set_recv_buffer_size(MIB).unwrap();
        Self(socket)
    }

    /// Talks to `server` only.
    pub fn client_of(server: SocketAddr) -> Self {
        Self::client_from(if server.is_ipv6() { "[::1]" } else { "127.0.0.1" }, server)
    }

    pub fn client_from(source: &str, server: SocketAddr) -> Self {
        let client = Self::on(&format!("{source}:0"));
        client.connect(server).unwrap();
        client
    }

    /// A socket that reserves its port, and makes the kernel refuse every datagram sent to it.
    pub fn refusing() -> Self {
        let socket = Self::loopback();
        socket.connect(socket.local_addr().unwrap()).unwrap();
        socket
    }

    /// Spelled as in a config.
    pub fn address(&self) -> String {
        format!("udp://{}", self.local_addr().unwrap())
    }

    #[track_caller]
    pub fn put(&self, payload: impl AsRef<[u8]>) {
        self.send(payload.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn get(&self) -> (Vec<u8>, SocketAddr) {
        let mut payload = vec![0; 64 * KIB];
        let (length, sender) = self.recv_from(&mut payload).expect("no datagram came");
        payload.truncate(length);
        (payload, sender)
    }

    /// Returns who sent it.
    #[track_caller]
    pub fn expect(&self, expected: impl AsRef<[u8]>) -> SocketAddr {
        let ((payload, sender), expected) = (self.get(), expected.as_ref());
        let start = payload[..payload.len().min(60)].escape_ascii();
        assert!(payload == expected, "got {} bytes, starting \"{start}\"", payload.len());
        sender
    }

    #[track_caller]
    pub fn round_trip(&self, payload: impl AsRef<[u8]>) {
        self.put(&payload);
        self.expect(&payload);
    }

    /// Sends `payload` to `server` and back. Returns the sender that the server saw.
    #[track_caller]
    pub fn round_trip_with(&self, server: &Self, payload: impl AsRef<[u8]>) -> SocketAddr {
        self.put(&payload);
        let sender = server.expect(&payload);
        server.send_to(payload.as_ref(), sender).unwrap();
        self.expect(&payload);
        sender
    }
}

impl Deref for Udp {
    type Target = UdpSocket;

    fn deref(&self) -> &UdpSocket {
        &self.0
    }
}
