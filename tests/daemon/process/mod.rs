//! The process: how it starts and stops, and its threads, descriptors, sockets and log.

mod backlog;
mod blocked_log;
mod capacity;
mod descriptors;
mod log_filter;
mod many_listeners;
mod shared_sessions;
mod shutdown;
mod signals;
mod socket_options;
mod start;

use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::support::{Server, wait_until};

const ECHO: &str = "[listener.front]\nbind = '127.0.0.1:0'\npipeline = ['echo']\n";

fn forward_to(server: &Server) -> String {
    ECHO.replace("'echo'", &format!("{{ type = 'forward', to = '{}' }}", server.address()))
}

fn per_frame(bind: &str, to: &str) -> String {
    let pipeline = format!("'line', {{ type = 'forward', to = '{to}', per = 'frame' }}");
    ECHO.replace("127.0.0.1:0", bind).replace("'echo'", &pipeline)
}

/// A server that counts the lines of all its connections.
struct LineCounter {
    server: Server,
    count: Arc<AtomicUsize>,
}

impl LineCounter {
    fn start() -> Self {
        let count = Arc::<AtomicUsize>::default();
        let counted = count.clone();
        let server = Server::start(move |stream| {
            for _ in BufReader::new(stream).lines().map_while(Result::ok) {
                counted.fetch_add(1, SeqCst);
            }
        });
        Self { server, count }
    }

    #[track_caller]
    fn wait_for(&self, lines: usize) {
        wait_until(&format!("{lines} lines"), || self.count.load(SeqCst) >= lines);
        assert_eq!(self.count.load(SeqCst), lines);
    }
}
