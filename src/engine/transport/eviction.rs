//! Choosing which UDP session makes room for a new one.

use std::cmp::Reverse;

use super::Transport;
use super::sessions::{is_live, table};
use crate::engine::channel::ChannelId;
use crate::engine::channel::table::Channels;

/// The session of listener `id` to close for a new one, if that listener evicts sessions.
pub(super) fn choose(channels: &mut Channels, id: ChannelId) -> Option<ChannelId> {
    if !table(channels, id)?.bootstrap.evicts_sessions {
        return None;
    }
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
