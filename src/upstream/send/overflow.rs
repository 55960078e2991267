//! The only place that decides what happens to frames that find no room.

use super::io::Io;
use crate::stats::Dropped;
use crate::upstream::options::{Balance, QueuePolicy, UpstreamOptions};

/// Enough for all that a paused client holds, however small the queue.
const LEAST_EXCESS: usize = 4 << 20;

/// What the source of some frames allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    /// The caller can handle frames that are not taken, usually by pausing its client.
    Refuse,
    /// Nothing can be paused: the frames are datagrams, or a mirror's copies.
    Drop,
    /// The daemon has accepted the frames, and has no client to give them back to.
    Keep,
    /// The upstream's `when_full` has overruled the source.
    DropNewest,
    DropOldest,
}

impl WhenFull {
    /// What holds for new frames, given the upstream's `when_full`.
    #[inline]
    pub fn under(self, policy: QueuePolicy) -> Self {
        match (self, policy) {
            (Self::Keep, _) | (_, QueuePolicy::Pause) => self,
            (_, QueuePolicy::DropNewest) => Self::DropNewest,
            (_, QueuePolicy::DropOldest) => Self::DropOldest,
        }
    }
}

/// Why frames cannot go into a server's queue.
#[derive(Clone, Copy, Debug)]
pub enum NoRoom {
    /// The queue that the frame belongs in is full, or a mirror has used its share of memory.
    QueueFull,
    /// Under `all`, the queue of a server that is down is full, and another server can take the frame.
    CopyForDownServer,
    /// Older frames are still waiting for room in the queues.
    Backlog { can_keep: bool },
    /// No server takes frames now.
    NoServer { can_keep: bool },
    /// The sender has closed its links for good.
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The frame, and all that follow it, stay with the caller.
    Refuse,
    /// The frame, and all that follow it, wait among the sender's unassigned frames.
    Keep,
    Drop(Dropped),
    /// The frame is queued even so, and the oldest ones are dropped afterwards.
    Evict,
}

impl Action {
    pub fn is_wait(self) -> bool {
        matches!(self, Self::Refuse | Self::Keep)
    }
}

#[inline]
pub fn decide(when_full: WhenFull, no_room: NoRoom) -> Action {
    match (when_full, no_room) {
        (_, NoRoom::Stopped) => Action::Drop(Dropped::Shutdown),
        (WhenFull::DropOldest, _) => Action::Evict,
        // The servers that are up must not wait for it.
        (_, NoRoom::CopyForDownServer) => Action::Drop(Dropped::QueueFull),
        (WhenFull::Keep, _) | (_, NoRoom::NoServer { can_keep: true }) => Action::Keep,
        (WhenFull::Refuse, _) => Action::Refuse,
        (_, NoRoom::Backlog { can_keep: true }) => Action::Keep,
        (WhenFull::Drop, NoRoom::NoServer { .. }) => Action::Drop(Dropped::NoServer),
        (WhenFull::Drop | WhenFull::DropNewest, _) => Action::Drop(Dropped::QueueFull),
    }
}

/// Whether frames that cannot be written now may take more memory. Those of an upstream that drops
/// leave half of `buffer_limit` alone, since reaching the limit would pause clients after all.
#[inline]
pub fn may_grow(io: &impl Io, policy: QueuePolicy) -> bool {
    policy == QueuePolicy::Pause || io.is_within_half_budget()
}

/// The size at which the frames that wait for any server are too many. `capacity` is that of all queues.
pub fn unassigned_limit(when_full: WhenFull, capacity: usize, is_over_budget: bool) -> usize {
    match when_full {
        _ if is_over_budget => 0,
        // A client is paused because these frames have reached the capacity, and may then be closed.
        WhenFull::Keep => capacity.saturating_mul(2),
        _ => capacity,
    }
}

/// The size at which a server's queue is full for these frames.
pub fn queue_limit(when_full: WhenFull, options: &UpstreamOptions, is_over_budget: bool) -> usize {
    let queue = options.queue.0;
    match (when_full, options.balance) {
        _ if is_over_budget => 0,
        // Only one server may take such a frame. Among the unassigned frames it would hold up the
        // keys of all the others, so it may exceed that server's limit, unless the excess would be evicted.
        (WhenFull::Keep, Balance::Hash) if options.when_full != QueuePolicy::DropOldest => {
            queue + queue.max(LEAST_EXCESS)
        }
        _ => queue,
    }
}
