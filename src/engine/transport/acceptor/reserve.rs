//! Descriptors that are set aside for a client's servers until its pipeline starts. Without them,
//! clients could take every descriptor, and none of them could be forwarded.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{RwLock, TryLockError, TryLockResult};
use std::time::Duration;

use socket2::Socket;

/// Descriptors count as scarce once an accepted one is this near the limit, since the kernel
/// assigns the lowest free number.
const SCARCE_WITHIN: u64 = 1024;

/// It is never cleared, because a low descriptor afterwards only means that some connection has
/// just closed.
static ARE_SCARCE: AtomicBool = AtomicBool::new(false);

/// What the clients that were accepted before the scarcity will need once their pipelines start.
static OWED: AtomicUsize = AtomicUsize::new(0);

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
pub(in crate::engine) struct ReservedFd {
    held: Vec<Socket>,
    /// Its part of [`OWED`].
    owed: usize,
}

impl ReservedFd {
    /// When to try again after finding a handover or an accept under way.
    pub const RETRY: Duration = Duration::from_millis(1);

    /// These are for `socket`, a new client that needs `needed`. Its worker may be slow to start it.
    pub(super) fn note_accepted(&mut self, socket: &Socket, needed: usize, limit: u64) {
        if self.held.is_empty() {
            self.owed = needed;
            let owed = OWED.fetch_add(needed, Relaxed) + needed;
            if socket.as_raw_fd() as u64 + owed as u64 + SCARCE_WITHIN >= limit {
                ARE_SCARCE.store(true, Relaxed);
            }
        }
    }

    /// Reserves `count` descriptors, as copies of any socket, if descriptors are scarce.
    pub fn take(count: usize, any: &Socket) -> io::Result<Self> {
        let count = if ARE_SCARCE.load(Relaxed) { count } else { 0 };
        let held = (0..count).map(|_| any.try_clone()).collect::<io::Result<_>>()?;
        Ok(Self { held, owed: 0 })
    }

    /// Runs `accept`, unless descriptors are being handed over, or are scarce and still owed.
    pub(super) fn between_handovers<T>(accept: impl FnOnce() -> T) -> Option<T> {
        let are_scarce = ARE_SCARCE.load(Relaxed);
        let _guard = try_if(are_scarce, || HANDOVER.try_read())?;
        (!are_scarce || OWED.load(Relaxed) == 0).then(accept)
    }

    pub(super) fn add(&mut self, mut more: Self) {
        self.held.append(&mut more.held);
        self.owed += std::mem::take(&mut more.owed);
    }

    /// Returns a guard to hold from dropping these descriptors until the client's pipeline has started,
    /// or `None` if the caller must try again. A client that needs only one takes no lock: that is the
    /// common case, and its dial waits if it loses the race. A chain of `local:` hops would run the
    /// race at each hop, and lose often.
    pub fn begin_handover(&self, is_local: bool) -> Option<impl Sized + use<>> {
        let is_contested =
            self.held.len() > usize::from(!is_local) || (self.owed > 0 && ARE_SCARCE.load(Relaxed));
        try_if(is_contested, || HANDOVER.try_write())
    }
}

impl Drop for ReservedFd {
    fn drop(&mut self) {
        if self.owed > 0 {
            OWED.fetch_sub(self.owed, Relaxed);
        }
    }
}
