//! Stream sockets of either family, and ports that no other test can take.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr};
use std::ops::Deref;
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use super::TIMEOUT;

/// A blocking TCP or Unix connection with timeouts. Two threads can share one by reference.
#[derive(Debug)]
pub struct Stream(pub(super) Socket);

#[track_caller]
pub fn connect(address: &str) -> Stream {
    connect_with(address, |_| Ok(()))
}

/// `prepare` sees the socket before it connects.
#[track_caller]
pub fn connect_with(address: &str, prepare: impl FnOnce(&Socket) -> io::Result<()>) -> Stream {
    dial(address, prepare).unwrap()
}

pub fn try_connect(address: &str) -> io::Result<Stream> {
    dial(address, |_| Ok(()))
}

fn dial(address: &str, prepare: impl FnOnce(&Socket) -> io::Result<()>) -> io::Result<Stream> {
    let address = parse(address);
    let stream = Stream::new(Socket::new(address.domain(), Type::STREAM, None)?)?;
    prepare(&stream)?;
    stream.connect(&address)?;
    Ok(stream)
}

/// Reads an address as a config spells it.
pub(super) fn parse(address: &str) -> SockAddr {
    match address.strip_prefix("unix:") {
        Some(path) => match path.strip_prefix('@') {
            Some(name) => SockAddr::unix(format!("\0{name}")).unwrap(),
            None => SockAddr::unix(path).unwrap(),
        },
        None => socket_address(address).into(),
    }
}

pub(super) fn socket_address(address: &str) -> SocketAddr {
    let bare = address.split_once("://").map_or(address, |(_, bare)| bare);
    let host = if bare.starts_with(':') { "127.0.0.1" } else { "" };
    format!("{host}{bare}").parse().unwrap()
}

impl Stream {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self(socket))
    }

    #[track_caller]
    pub fn put(&self, bytes: impl AsRef<[u8]>) {
        (&self.0).write_all(bytes.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn get(&self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Reads exactly these bytes.
    #[track_caller]
    pub fn expect(&self, expected: impl AsRef<[u8]>) {
        let (got, expected) = (self.get(expected.as_ref().len()), expected.as_ref());
        if got != expected {
            let at = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
            let near =
                |bytes: &[u8]| bytes[at..bytes.len().min(at + 60)].escape_ascii().to_string();
            panic!("from offset {at}, got \"{}\" and not \"{}\"", near(&got), near(expected));
        }
    }

    /// Sends a short message, and expects it back.
    #[track_caller]
    pub fn round_trip(&self, message: impl AsRef<[u8]>) {
        self.put(&message);
        self.expect(&message);
    }

    /// Reads up to a clean end.
    #[track_caller]
    pub fn rest(&self) -> Vec<u8> {
        let (bytes, error) = self.drain();
        assert_eq!(error, None, "no clean end, after {} bytes", bytes.len());
        bytes
    }

    /// Reads up to any end, and returns the error too if it was not clean.
    #[track_caller]
    pub fn drain(&self) -> (Vec<u8>, Option<ErrorKind>) {
        let mut bytes = Vec::new();
        let error = (&self.0).read_to_end(&mut bytes).err().map(|error| error.kind());
        assert_ne!(error, Some(ErrorKind::WouldBlock), "no end, after {} bytes", bytes.len());
        (bytes, error)
    }

    /// Sends FIN.
    #[track_caller]
    pub fn finish(&self) {
        self.shutdown(Shutdown::Write).unwrap();
    }

    /// Closes the connection, with a reset if it is TCP.
    pub fn reset(self) {
        self.set_linger(Some(Duration::ZERO)).unwrap();
    }
}

impl Deref for Stream {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(buffer)
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A TCP port that the kernel gives to nobody else while this lives. It refuses connections, until
/// a server or a daemon that names it listens there.
pub struct Port(Socket);

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_on(Ipv4Addr::LOCALHOST.into())
    }

    pub fn reserve_on(ip: IpAddr) -> Self {
        let address = SockAddr::from(SocketAddr::new(ip, 0));
        let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
        socket.bind(&address).unwrap();
        // Set after the bind, so that the kernel does not choose a port that another test has
        // reserved.
        socket.set_reuse_address(true).unwrap();
        Self(socket)
    }

    pub fn number(&self) -> u16 {
        socket_address(&self.address()).port()
    }

    pub fn address(&self) -> String {
        self.0.local_addr().unwrap().as_socket().unwrap().to_string()
    }
}

/// Makes a socket drop every packet that comes, as a host does that has lost its power or its network.
pub fn set_dark(socket: &Socket, is_dark: bool) {
    if is_dark {
        let drop_all = socket2::SockFilter::new(libc::BPF_RET as u16, 0, 0, 0);
        socket.attach_filter(&[drop_all]).unwrap();
    } else {
        // It fails only for a socket that was not dark.
        let _ = socket.detach_filter();
    }
}
