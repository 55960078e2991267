//! Choosing which UDP session makes room for a new one.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::Transport;
use super::sessions::{is_live, table};
use crate::engine::channel::ChannelId;
use crate::engine::channel::state::CloseMode;
use crate::engine::channel::table::Channels;
use crate::engine::event_loop::EventLoop;
use crate::engine::group::LoopHandle;
use crate::stats::CloseReason;

/// The session tables that share one cap. They may be on different loops.
#[derive(Default)]
pub(in crate::engine) struct Tables(Mutex<Vec<Weak<Share>>>);

/// What the other tables know of one.
pub(super) struct Share {
    event_loop: LoopHandle,
    id: ChannelId,
    pub sessions: AtomicUsize,
    /// Evictions that it has been asked for, and has yet to make.
    owed: AtomicUsize,
}

impl Share {
    fn size(&self) -> usize {
        self.sessions.load(Relaxed).saturating_sub(self.owed.load(Relaxed))
    }
}

impl Tables {
    pub(super) fn join(&self, event_loop: LoopHandle, id: ChannelId) -> Arc<Share> {
        let share = Arc::new(Share { event_loop, id, sessions: 0.into(), owed: 0.into() });
        let mut shares = self.lock();
        shares.retain(|share| share.strong_count() > 0);
        shares.push(Arc::downgrade(&share));
        share
    }

    fn largest(&self) -> Option<Arc<Share>> {
        self.lock().iter().filter_map(Weak::upgrade).max_by_key(|share| share.size())
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Weak<Share>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Where the room for a new session comes from.
pub(super) enum Eviction {
    Own(ChannelId),
    /// Another table gives up a session.
    From(Arc<Share>),
    /// No table has one to give: the cap is taken by sessions that are ending anyway.
    Needless,
}

impl Eviction {
    pub fn carry_out(self, event_loop: &mut EventLoop) {
        match self {
            Self::Own(session) => {
                event_loop.close(session, CloseReason::Finished, CloseMode::Graceful)
            }
            Self::From(share) => {
                share.owed.fetch_add(1, Relaxed);
                share.event_loop.clone().execute(move |event_loop| {
                    if let Some(session) = least_recent(&mut event_loop.channels, share.id) {
                        Self::Own(session).carry_out(event_loop);
                    }
                    share.owed.fetch_sub(1, Relaxed);
                });
            }
            Self::Needless => {}
        }
    }
}

/// How listener `id` makes room, if it evicts sessions. The table that has the most gives one up, so
/// that a flood on one address cannot starve another.
pub(super) fn choose(channels: &mut Channels, id: ChannelId) -> Option<Eviction> {
    let own = table(channels, id).filter(|table| table.bootstrap.evicts_sessions)?;
    let (size, largest) = (own.share.as_ref()?.size(), own.bootstrap.tables.largest()?);
    if largest.size() > size + usize::from(size > 0) {
        return Some(Eviction::From(largest));
    }
    Some(least_recent(channels, id).map_or(Eviction::Needless, Eviction::Own))
}

fn least_recent(channels: &mut Channels, id: ChannelId) -> Option<ChannelId> {
    loop {
        let Some(&(last_read, session)) = table(channels, id)?.least_recent.last() else {
            rank(channels, id)?;
            continue;
        };
        if is_live(channels, session) && channels[session].last_read == last_read {
            return Some(session);
        }
        table(channels, id)?.least_recent.pop();
    }
}

/// Lists the least recently used eighth of the sessions, which spreads the cost of ranking over as
/// many evictions. Returns `None` if no session is open.
fn rank(channels: &mut Channels, id: ChannelId) -> Option<()> {
    let Transport::Sessions(listener) = &channels.get(id)?.transport else { return None };
    let live = listener.sessions.values().filter(|&&session| is_live(channels, session));
    let mut ranked: Vec<_> = live.map(|&session| (channels[session].last_read, session)).collect();
    let last = ranked.len().checked_sub(1)? / 8;
    ranked.select_nth_unstable_by_key(last, |&(last_read, _)| last_read);
    let mut least_recent = ranked[..=last].to_vec();
    least_recent.sort_unstable_by_key(|&(last_read, _)| Reverse(last_read));
    table(channels, id)?.least_recent = least_recent;
    Some(())
}
