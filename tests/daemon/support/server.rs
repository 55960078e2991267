//! Servers for the daemon to connect to.

use std::collections::HashMap;
use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use socket2::{Socket, Type};

use super::net::parse;
use super::{Port, Stream, TIMEOUT, set_dark};

type Serve = Arc<dyn Fn(&Stream) + Send + Sync>;
type Open = Arc<Mutex<HashMap<usize, Arc<Stream>>>>;

/// Sends back all that it reads.
pub fn echo(stream: &Stream) {
    let _ = io::copy(&mut { stream }, &mut { stream });
}

/// Either runs a closure for each connection, or leaves the test to [`accept`](Self::accept).
///
/// A panic in the closure does not fail the test, so report to the test's thread and assert there.
pub struct Server {
    address: String,
    _reserved: Option<Port>,
    serve: Option<Serve>,
    listener: Option<Arc<Socket>>,
    acceptor: Option<JoinHandle<()>>,
    open: Open,
    accepted: Arc<AtomicUsize>,
}

impl Server {
    /// Listens on a loopback TCP port, which stays its own while it is stopped.
    pub fn tcp() -> Self {
        Self::on(Port::reserve())
    }

    pub fn on(port: Port) -> Self {
        Self::listen(port.address(), Some(port))
    }

    /// Listens on an abstract Unix socket.
    pub fn unix() -> Self {
        Self::at(&format!("unix:@pipewright-test-{:x}", fastrand::u64(..)))
    }

    /// Listens on `address`. The caller must make sure that no other test uses it.
    pub fn at(address: &str) -> Self {
        Self::listen(address.into(), None)
    }

    /// A TCP server that runs `serve`.
    pub fn start(serve: impl Fn(&Stream) + Send + Sync + 'static) -> Self {
        Self::tcp().serving(serve)
    }

    fn listen(address: String, _reserved: Option<Port>) -> Self {
        let (open, accepted) = Default::default();
        let mut server = Self {
            address,
            _reserved,
            serve: None,
            listener: None,
            acceptor: None,
            open,
            accepted,
        };
        server.restart();
        server
    }

    /// Runs `serve` on a thread for each connection, and closes the connection when it returns.
    pub fn serving(mut self, serve: impl Fn(&Stream) + Send + Sync + 'static) -> Self {
        self.serve = Some(Arc::new(serve));
        self.spawn_acceptor();
        self
    }

    /// Spelled as in a config.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The listening socket, for options that connections inherit.
    pub fn socket(&self) -> &Socket {
        self.listener.as_ref().expect("the server is stopped")
    }

    /// Accepts the next connection. Only for a server with no closure.
    #[track_caller]
    pub fn accept(&self) -> Stream {
        self.socket().set_read_timeout(Some(TIMEOUT)).unwrap();
        let (socket, _) = self.socket().accept().expect("no connection came");
        self.accepted.fetch_add(1, SeqCst);
        Stream::new(socket).unwrap()
    }

    /// Connections so far, across restarts.
    pub fn accepted(&self) -> usize {
        self.accepted.load(SeqCst)
    }

    /// Connections whose closure still runs.
    pub fn open(&self) -> usize {
        self.open.lock().unwrap().len()
    }

    /// While it is dark, neither connects nor the connections of its closure get any answer.
    pub fn set_dark(&self, is_dark: bool) {
        set_dark(self.socket(), is_dark);
        self.open.lock().unwrap().values().for_each(|stream| set_dark(stream, is_dark));
    }

    /// Refuses new connections, and keeps the open ones.
    pub fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            // Unlike closing, this wakes the acceptor, and works even while a forked child holds
            // the descriptor.
            listener.shutdown(Shutdown::Both).unwrap();
        }
        if let Some(acceptor) = self.acceptor.take() {
            acceptor.join().unwrap();
        }
    }

    /// Also shuts the open connections down: their closures read what has arrived, then the end.
    pub fn stop(&mut self) {
        self.stop_listening();
        for stream in self.open.lock().unwrap().values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Listens again on the same address.
    pub fn restart(&mut self) {
        self.stop_listening();
        let address = parse(&self.address);
        let listener = Socket::new(address.domain(), Type::STREAM, None).unwrap();
        listener.set_reuse_address(true).unwrap();
        listener.bind(&address).unwrap();
        listener.listen(4096).unwrap();
        self.listener = Some(Arc::new(listener));
        self.spawn_acceptor();
    }

    fn spawn_acceptor(&mut self) {
        let (Some(listener), Some(serve)) = (self.listener.clone(), self.serve.clone()) else {
            return;
        };
        let (open, accepted) = (self.open.clone(), self.accepted.clone());
        self.acceptor = Some(thread::spawn(move || {
            while let Ok((socket, _)) = listener.accept() {
                let stream = Arc::new(Stream::new(socket).unwrap());
                let id = accepted.fetch_add(1, SeqCst);
                open.lock().unwrap().insert(id, stream.clone());
                let (serve, entry) = (serve.clone(), OpenEntry(open.clone(), id));
                thread::spawn(move || {
                    let _entry = entry;
                    serve(&stream);
                });
            }
        }));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Lets a connection close even if its closure panics.
struct OpenEntry(Open, usize);

impl Drop for OpenEntry {
    fn drop(&mut self) {
        self.0.lock().unwrap().remove(&self.1);
    }
}
