//! Servers that record the frames they receive, or send datagrams back.

use std::io::Read;
use std::net::{SocketAddr, UdpSocket};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use fastrand::Rng;

use super::payload::{Framing, random_length, random_pause};
use super::route::{Route, Transport, serve_stream};
use crate::support::*;

/// The frames received on one connection, or in one datagram.
#[derive(Default)]
pub struct Received {
    pub payloads: Vec<Vec<u8>>,
    pub is_truncated: bool,
}

type AllReceived = Mutex<Vec<Arc<Mutex<Received>>>>;

pub struct Collector {
    pub address: String,
    all_received: Arc<AllReceived>,
    server: Option<Mutex<Server>>,
    _datagrams: Option<DatagramServer>,
}

impl Collector {
    /// `path` is for a Unix socket.
    pub fn start(route: Route, path: &Path) -> Self {
        let all_received = Arc::<AllReceived>::default();
        let shared = all_received.clone();
        let server = match route.back {
            Transport::Udp => {
                let server = DatagramServer::start(move |_, datagram, _| {
                    let received =
                        Received { payloads: vec![datagram.into()], is_truncated: false };
                    shared.lock().unwrap().push(Arc::new(received.into()));
                });
                let address = server.address();
                return Self { address, all_received, server: None, _datagrams: Some(server) };
            }
            Transport::Unix => Server::at(&format!("unix:{}", path.display())),
            _ => Server::tcp(),
        };
        let server = server.serving(move |stream| {
            serve_stream(route, stream, |stream| collect(stream, route.server_framing(), &shared))
        });
        Self {
            address: server.address().into(),
            all_received,
            server: Some(server.into()),
            _datagrams: None,
        }
    }

    pub fn count(&self) -> u64 {
        let all_received = self.all_received.lock().unwrap();
        all_received.iter().map(|received| received.lock().unwrap().payloads.len() as u64).sum()
    }

    /// Everything since the last call.
    pub fn take(&self) -> Vec<Received> {
        let mut all_received = self.all_received.lock().unwrap();
        let taken = all_received
            .iter()
            .map(|received| std::mem::take(&mut *received.lock().unwrap()))
            .collect();
        all_received.retain(|received| Arc::strong_count(received) > 1);
        taken
    }

    /// Answers nothing while `meanwhile` runs.
    pub fn go_dark(&self, meanwhile: impl FnOnce()) {
        let server = self.server();
        server.set_dark(true);
        meanwhile();
        server.set_dark(false);
    }

    /// Closes its connections, and refuses new ones while `meanwhile` runs.
    pub fn kill(&self, meanwhile: impl FnOnce()) {
        self.stop();
        meanwhile();
        self.restart();
    }

    pub fn stop(&self) {
        let mut server = self.server();
        server.stop();
        wait_until("the killed server's last reads", || server.open() == 0);
    }

    pub fn restart(&self) {
        if let Some(path) = self.address.strip_prefix("unix:") {
            fs::remove_file(path).unwrap();
        }
        self.server().restart();
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        self.server.as_ref().expect("a stream server").lock().unwrap()
    }
}

fn collect(stream: &mut dyn Read, framing: Framing, all_received: &AllReceived) {
    let received = Arc::<Mutex<Received>>::default();
    all_received.lock().unwrap().push(received.clone());
    let (mut rng, mut buffer, mut held) = (Rng::with_seed(0), vec![0; 512 * KIB], Vec::new());
    while let Ok(length @ 1..) = stream.read(&mut buffer[..random_length(&mut rng)]) {
        held.extend_from_slice(&buffer[..length]);
        let mut rest = &held[..];
        while let Some((payload, after)) = framing.decode(rest) {
            received.lock().unwrap().payloads.push(payload.into());
            rest = after;
        }
        held.drain(..held.len() - rest.len());
        thread::sleep(random_pause(&mut rng));
    }
    received.lock().unwrap().is_truncated = !held.is_empty();
}

/// Runs a closure for each datagram, until it is dropped.
pub struct DatagramServer(Arc<UdpSocket>);

impl DatagramServer {
    pub fn start(serve: impl Fn(&UdpSocket, &[u8], SocketAddr) + Send + 'static) -> Self {
        Self::on(UdpSocket::bind("127.0.0.1:0").unwrap(), serve)
    }

    pub fn on(
        socket: UdpSocket,
        serve: impl Fn(&UdpSocket, &[u8], SocketAddr) + Send + 'static,
    ) -> Self {
        let socket = Arc::new(socket);
        let shared = socket.clone();
        thread::spawn(move || {
            let mut buffer = vec![0; 64 * KIB];
            while let Ok((length, from)) = shared.recv_from(&mut buffer)
                && from != shared.local_addr().unwrap()
            {
                serve(&shared, &buffer[..length], from);
            }
        });
        Self(socket)
    }

    pub fn address(&self) -> String {
        format!("udp://{}", self.0.local_addr().unwrap())
    }
}

impl Drop for DatagramServer {
    fn drop(&mut self) {
        let _ = self.0.send_to(b"stop", self.0.local_addr().unwrap());
    }
}

pub fn datagram_client(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(address.trim_start_matches("udp://")).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}
