//! Choosing which UDP session makes room for a new one.

use std::cmp::Reverse;

use super::Transport;
use crate::engine::channel::ChannelId;
use crate::engine::event_loop::EventLoop;

impl EventLoop {
    /// The session to end for a new one, if the table evicts.
    pub(super) fn least_recent_session(&mut self, id: ChannelId) -> Option<ChannelId> {
        if !self.table(id)?.bootstrap.evicts_sessions {
            return None;
        }
        loop {
            let table = self.table(id)?;
            let Some(&(last_read, session)) = table.least_recent.last() else {
                self.rank_sessions(id)?;
                continue;
            };
            if self.is_live(session) && self.channels[session].last_read == last_read {
                return Some(session);
            }
            self.table(id)?.least_recent.pop();
        }
    }

    /// Notes the quietest eighth, which spreads the cost over as many datagrams. `None` if no session lives.
    fn rank_sessions(&mut self, id: ChannelId) -> Option<()> {
        let Transport::Sessions(table) = &self.channel(id)?.transport else { return None };
        let live = table.sessions.values().filter(|&&session| self.is_live(session));
        let mut ranked: Vec<_> =
            live.map(|&session| (self.channels[session].last_read, session)).collect();
        let last = ranked.len().checked_sub(1)? / 8;
        ranked.select_nth_unstable_by_key(last, |&(last_read, _)| last_read);
        let mut least_recent = ranked[..=last].to_vec();
        least_recent.sort_unstable_by_key(|&(last_read, _)| Reverse(last_read));
        self.table(id)?.least_recent = least_recent;
        Some(())
    }
}
