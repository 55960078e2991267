//! Listeners inside the process. A connection is a socket pair, so it behaves like any other stream.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};

use socket2::{Domain, Socket, Type};

use crate::engine::channel::addresses::Addresses;

/// Signals a reset between the two ends of a local connection, because a socket pair cannot send
/// one.
#[derive(Clone, Default)]
pub struct ResetFlag(Arc<AtomicBool>);

impl ResetFlag {
    /// Call it before closing the socket, because the close is what wakes the other end.
    pub(super) fn raise(&self) {
        self.0.store(true, SeqCst);
    }

    pub(super) fn is_raised(&self) -> bool {
        self.0.load(SeqCst)
    }
}

type Waiting = (Socket, ResetFlag, Addresses);

pub struct LocalPort {
    backlog: SyncSender<Waiting>,
    /// Only the listening channel's loop takes this lock.
    waiting: Mutex<Receiver<Waiting>>,
    /// A byte written to `wake_sender` makes `wake_receiver` readable, which the listener's loop
    /// polls.
    wake_sender: Socket,
    wake_receiver: Socket,
}

fn socket_pair() -> io::Result<(Socket, Socket)> {
    Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

impl LocalPort {
    pub fn new(backlog: usize) -> io::Result<Arc<Self>> {
        let (backlog, waiting) = sync_channel(backlog.clamp(1, 4096));
        let (wake_sender, wake_receiver) = socket_pair()?;
        Ok(Arc::new(Self { backlog, waiting: Mutex::new(waiting), wake_sender, wake_receiver }))
    }

    /// Returns the client's end, which does not block.
    pub fn connect(&self, addresses: Addresses) -> io::Result<(Socket, ResetFlag)> {
        let ((client, server), flag) = (socket_pair()?, ResetFlag::default());
        let full = |_| {
            io::Error::new(io::ErrorKind::ConnectionRefused, "the local listener's backlog is full")
        };
        self.backlog.try_send((server, flag.clone(), addresses)).map_err(full)?;
        // The send fails only if the socket is full, and then a wake-up is pending already.
        let _ = self.wake_sender.send(&[0]);
        Ok((client, flag))
    }

    pub(super) fn wake_receiver(&self) -> &Socket {
        &self.wake_receiver
    }

    pub(super) fn accept(&self) -> io::Result<Waiting> {
        // Drain the wake-ups before checking the backlog, so that a later connection wakes the loop
        // again.
        let _ = (&self.wake_receiver).read(&mut [0; 512]);
        let waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.try_recv().map_err(|_| io::ErrorKind::WouldBlock.into())
    }
}
