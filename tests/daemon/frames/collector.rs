//! A server that records all it receives, and can be told to stop reading.

use std::io::Read;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use crate::support::{KIB, Server, Stream, wait_until};

pub struct Collector {
    pub server: Server,
    shared: Arc<(Mutex<Collected>, Condvar)>,
}

#[derive(Default)]
struct Collected {
    streams: Vec<Vec<u8>>,
    newlines: usize,
    is_frozen: bool,
}

impl Collector {
    pub fn start() -> Self {
        let shared = Arc::<(Mutex<Collected>, Condvar)>::default();
        let (server, for_server) = (Server::tcp(), shared.clone());
        // Otherwise the kernel would buffer megabytes that a test expects the daemon to hold.
        server.socket().set_recv_buffer_size(128 * KIB).unwrap();
        Self { server: server.serving(move |stream| collect(stream, &for_server)), shared }
    }

    pub fn several<const N: usize>() -> [Self; N] {
        std::array::from_fn(|_| Self::start())
    }

    pub fn address(&self) -> &str {
        self.server.address()
    }

    fn collected(&self) -> MutexGuard<'_, Collected> {
        self.shared.0.lock().unwrap()
    }

    /// Stops reading, but keeps accepting connections.
    pub fn freeze(&self) {
        self.collected().is_frozen = true;
    }

    pub fn thaw(&self) {
        self.collected().is_frozen = false;
        self.shared.1.notify_all();
    }

    /// The bytes received on each connection.
    pub fn streams(&self) -> Vec<Vec<u8>> {
        self.collected().streams.clone()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.collected().streams.concat()
    }

    pub fn lines(&self) -> Vec<String> {
        String::from_utf8(self.bytes()).unwrap().lines().map(Into::into).collect()
    }

    pub fn line_count(&self) -> usize {
        self.collected().newlines
    }

    /// Waits for as many bytes as `expected` has, and compares them.
    #[track_caller]
    pub fn expect(&self, expected: impl AsRef<[u8]>) {
        let expected = expected.as_ref();
        let length = || self.collected().streams.iter().map(Vec::len).sum::<usize>();
        wait_until(&format!("{} bytes", expected.len()), || length() >= expected.len());
        let got = self.bytes();
        let start = |bytes: &[u8]| bytes[..bytes.len().min(200)].escape_ascii().to_string();
        assert!(got == expected, "got {}, and not {}", start(&got), start(expected));
    }

    #[track_caller]
    pub fn wait_until_closed(&self) {
        wait_until("the collector's connections to end", || {
            self.server.accepted() > 0 && self.server.open() == 0
        });
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.thaw();
    }
}

fn collect(mut stream: &Stream, (collected, thawed): &(Mutex<Collected>, Condvar)) {
    let index = {
        let streams = &mut collected.lock().unwrap().streams;
        streams.push(Vec::new());
        streams.len() - 1
    };
    let mut buffer = vec![0; 64 * KIB];
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        let newlines = memchr::memchr_iter(b'\n', &buffer[..length]).count();
        let mut all = thawed.wait_while(collected.lock().unwrap(), |all| all.is_frozen).unwrap();
        all.streams[index].extend_from_slice(&buffer[..length]);
        all.newlines += newlines;
    }
}

pub fn line_total<'a>(collectors: impl IntoIterator<Item = &'a Collector>) -> usize {
    collectors.into_iter().map(Collector::line_count).sum()
}

/// Waits until the collectors have exactly this many lines between them.
#[track_caller]
pub fn wait_for_lines<'a>(
    collectors: impl IntoIterator<Item = &'a Collector> + Copy,
    expected: usize,
) {
    wait_until(&format!("{expected} lines"), || line_total(collectors) >= expected);
    assert_eq!(line_total(collectors), expected);
}
