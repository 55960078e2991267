//! Bounds the memory of replies that grow with the config or with the number of connections.
//!
//! One thread builds them in turn. While those that are still being sent take too much, it closes
//! the client that has had its reply for longest.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::server::{MAX_CLIENTS, Peer};

/// The replies that are held may exceed this by one reply.
const MAX_HELD: usize = 16 << 20;
/// A client has at least this long to read its reply.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

struct Order {
    peer: Weak<Peer>,
    build: Box<dyn FnOnce() -> Vec<u8> + Send>,
    deliver: SyncSender<Arc<Vec<u8>>>,
}

struct Held {
    peer: Weak<Peer>,
    reply: Weak<Vec<u8>>,
    since: Instant,
}

/// The thread ends with the last clone of this.
#[derive(Clone)]
pub(super) struct Replies(SyncSender<Order>);

impl Replies {
    pub fn start(name: &'static str) -> io::Result<Self> {
        let (orders, waiting) = sync_channel(MAX_CLIENTS);
        thread::Builder::new().name(format!("{name}-replies")).spawn(move || run(name, waiting))?;
        Ok(Self(orders))
    }

    /// Waits for the client's turn, and gives up if the client is evicted meanwhile.
    pub fn build(
        &self,
        peer: &Arc<Peer>,
        build: impl FnOnce() -> Vec<u8> + Send + 'static,
    ) -> io::Result<Arc<Vec<u8>>> {
        let (deliver, built) = sync_channel(1);
        let mut unsent =
            Some(Order { peer: Arc::downgrade(peer), build: Box::new(build), deliver });
        while !peer.is_claimed() {
            if let Some(Err(TrySendError::Full(order))) =
                unsent.take().map(|order| self.0.try_send(order))
            {
                unsent = Some(order);
            }
            match built.recv_timeout(POLL_INTERVAL) {
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        Err(ErrorKind::ConnectionAborted.into())
    }
}

fn run(name: &str, orders: Receiver<Order>) {
    let mut held = VecDeque::new();
    for Order { peer, build, deliver } in orders {
        if peer.upgrade().is_none_or(|peer| peer.has_disconnected()) {
            continue;
        }
        make_room(name, &mut held);
        let mut reply = build();
        reply.shrink_to_fit();
        let reply = Arc::new(reply);
        held.push_back(Held { peer, reply: Arc::downgrade(&reply), since: Instant::now() });
        // The send fails if the client has been evicted.
        let _ = deliver.try_send(reply);
    }
}

fn make_room(name: &str, held: &mut VecDeque<Held>) {
    loop {
        held.retain(|held| held.reply.strong_count() > 0);
        let replies = held.iter().filter_map(|held| held.reply.upgrade());
        if replies.map(|reply| reply.len()).sum::<usize>() < MAX_HELD {
            return;
        }
        let overdue = held.pop_front_if(|oldest| oldest.since.elapsed() >= GRACE_PERIOD);
        match overdue.and_then(|oldest| oldest.peer.upgrade()) {
            Some(peer) => {
                tracing::warn!(socket = name, "closed a client that is slow to read its reply");
                let _ = peer.socket.shutdown(Shutdown::Both);
            }
            None => thread::sleep(POLL_INTERVAL),
        }
    }
}
