//! Descriptors that are set aside for a client's servers until its pipeline starts. Without them,
//! clients could take every descriptor, and none of them could be forwarded.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use socket2::Socket;

/// Descriptors count as scarce once an accepted one is this near the limit, since the kernel
/// assigns the lowest free number.
const SCARCE_WITHIN: u64 = 1024;

/// It is never cleared, because a low descriptor afterwards only means that some connection has
/// just closed.
static ARE_SCARCE: AtomicBool = AtomicBool::new(false);

/// Keeps an accept from taking descriptors between their release and their use. It is held only
/// while descriptors are scarce, and only for system calls that do not block.
static HANDOVER: RwLock<()> = RwLock::new(());

#[derive(Default)]
pub(in crate::engine) struct ReservedFd(Vec<Socket>);

impl ReservedFd {
    pub(super) fn note_accepted(socket: &Socket, limit: u64) {
        if !ARE_SCARCE.load(Relaxed) && socket.as_raw_fd() as u64 + SCARCE_WITHIN >= limit {
            ARE_SCARCE.store(true, Relaxed);
        }
    }

    /// Reserves `count` descriptors, as copies of any socket, if descriptors are scarce.
    pub fn take(count: usize, any: &Socket) -> io::Result<Self> {
        let count = if ARE_SCARCE.load(Relaxed) { count } else { 0 };
        (0..count).map(|_| any.try_clone()).collect::<io::Result<_>>().map(Self)
    }

    /// Runs `accept` while no descriptors are being handed over.
    pub(super) fn between_handovers<T>(accept: impl FnOnce() -> T) -> T {
        let _guard = ARE_SCARCE.load(Relaxed).then(|| HANDOVER.read());
        accept()
    }

    pub(super) fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// Frees the descriptors for `start` to use. A client that needs only one takes no lock: that
    /// is the common case, and its dial waits if it loses the race. A chain of `local:` hops would
    /// run the race at each hop, and lose often.
    pub fn hand_over(self, is_local: bool, start: impl FnOnce()) {
        let is_guarded = self.0.len() > usize::from(!is_local);
        let _guard = is_guarded.then(|| HANDOVER.write().unwrap_or_else(PoisonError::into_inner));
        drop(self);
        start();
    }
}
