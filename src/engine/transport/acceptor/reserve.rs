//! Descriptors that are set aside for a client's servers until its pipeline starts. Without them,
//! clients could take every descriptor, and none of them could be forwarded.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{RwLock, TryLockError, TryLockResult};
use std::time::Duration;

use socket2::Socket;

/// Descriptors count as scarce once an accepted one is this near the limit, since the kernel
/// assigns the lowest free number.
const SCARCE_WITHIN: u64 = 1024;

/// It is never cleared, because a low descriptor afterwards only means that some connection has
/// just closed.
static ARE_SCARCE: AtomicBool = AtomicBool::new(false);

/// Keeps an accept from taking descriptors between their release and their use. It is used only
/// while descriptors are scarce. No loop waits for it: one that finds it taken sets a timer.
static HANDOVER: RwLock<()> = RwLock::new(());

/// The outer `None` says that the lock is taken, and the inner one that it is not needed.
fn try_if<G>(is_needed: bool, lock: impl FnOnce() -> TryLockResult<G>) -> Option<Option<G>> {
    match is_needed.then(lock) {
        None => Some(None),
        Some(Ok(guard)) => Some(Some(guard)),
        Some(Err(TryLockError::Poisoned(error))) => Some(Some(error.into_inner())),
        Some(Err(TryLockError::WouldBlock)) => None,
    }
}

#[derive(Default)]
pub(in crate::engine) struct ReservedFd(Vec<Socket>);

impl ReservedFd {
    /// When to try again after finding a handover or an accept under way.
    pub const RETRY: Duration = Duration::from_millis(1);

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

    /// Runs `accept`, unless descriptors are being handed over.
    pub(super) fn between_handovers<T>(accept: impl FnOnce() -> T) -> Option<T> {
        let _guard = try_if(ARE_SCARCE.load(Relaxed), || HANDOVER.try_read())?;
        Some(accept())
    }

    pub(super) fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// Returns a guard to hold from dropping these descriptors until the client's pipeline has started,
    /// or `None` if the caller must try again. A client that needs only one takes no lock: that is the
    /// common case, and its dial waits if it loses the race. A chain of `local:` hops would run the
    /// race at each hop, and lose often.
    pub fn begin_handover(&self, is_local: bool) -> Option<impl Sized + use<>> {
        try_if(self.0.len() > usize::from(!is_local), || HANDOVER.try_write())
    }
}
