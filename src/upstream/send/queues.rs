//! The frames that a sender holds in memory: places them in links, writes them, and moves them when
//! the links change.

use std::sync::Arc;

use super::accounting::{DroppedBy, Tally, count_dropped};
use super::batch::Batch;
use super::distributor::Distributor;
use super::full_links::TURN_TIMEOUT;
use super::io::{ConnectRequest, Io, SenderKey};
use super::link_set::LinkSet;
use super::overflow::{self, NoRoom, WhenFull};
use super::unassigned::Unassigned;
use crate::engine::Frames;
use crate::stats::{CloseReason, Dropped};
use crate::upstream::hashing::Slot;
use crate::upstream::options::{Balance, QueuePolicy};
use crate::upstream::pool::Pool;
use crate::upstream::server_list::ServerProtocol;

pub struct Queues {
    pub pool: Arc<Pool>,
    pub inherited: ServerProtocol,
    pub links: LinkSet,
    pub distributor: Distributor,
    pub unassigned: Unassigned,
    /// With a spool, the copies of servers that were removed, until they go there.
    pub orphans: Vec<(Arc<str>, Vec<Batch>)>,
    key: SenderKey,
    has_made_room: bool,
    is_closed: bool,
}

impl Queues {
    pub fn new(pool: &Arc<Pool>, inherited: &ServerProtocol) -> Self {
        Self {
            pool: pool.clone(),
            inherited: inherited.clone(),
            links: LinkSet::new(pool),
            distributor: Distributor::new(pool, inherited),
            unassigned: Unassigned::new(pool),
            orphans: Vec::new(),
            key: SenderKey::new(pool, inherited),
            has_made_room: false,
            is_closed: false,
        }
    }

    /// Whether a write has made room since the last call.
    pub fn take_has_made_room(&mut self) -> bool {
        std::mem::take(&mut self.has_made_room)
    }

    /// Catches up with the pool and the links. True if a poll is due again.
    #[must_use]
    pub fn refresh(&mut self, io: &mut impl Io) -> bool {
        self.links.refresh(io, &self.pool);
        self.distributor.refresh(&mut self.links, &self.inherited);
        let is_poll_due = self.finish_draining(io);
        // Under `all` there is no better place for any frame than where it is.
        let rebalances = self.links.server_list().options.balance != Balance::All;
        for index in (0..self.links.active().len()).filter(|_| rebalances) {
            if !self.links.is_target(index) {
                let link = &mut self.links.active()[index];
                self.unassigned.take_from(link);
                link.publish(io);
            }
        }
        self.unassigned.publish(io);
        is_poll_due
    }

    /// Gives the links the unassigned frames. Says whether that has made room.
    pub fn send_unassigned(&mut self, io: &mut impl Io) -> bool {
        if self.unassigned.is_empty() || !self.links.has_server() {
            return false;
        }
        self.unassigned.assign(io, &mut self.distributor, &mut self.links, WhenFull::Keep);
        self.write(io)
    }

    /// Drops all that it has not begun to write.
    pub fn drop_unwritten(&mut self, io: &mut impl Io) {
        let mut dropped = self.unassigned.clear(io);
        for link in self.links.all_mut() {
            dropped += link.queue().clear();
            link.publish(io);
        }
        count_dropped(&self.pool, DroppedBy::Sender, Dropped::QueueFull, dropped);
    }

    /// Closes every link, and drops what has not been written.
    pub fn close(&mut self, io: &mut impl Io, reason: Dropped) {
        let mut left = self.unassigned.clear(io);
        for mut link in self.links.take_all() {
            // Nothing will send them again.
            link.set_resends(false);
            link.close(io, &self.pool, CloseReason::ShutdownTimeout);
            left += link.queue().clear();
            link.publish(io);
        }
        count_dropped(&self.pool, DroppedBy::ClosingSender, reason, left);
        self.is_closed = true;
    }

    /// Queues, drops or refuses new frames, as `when_full` says. Says how many it took.
    #[inline]
    pub fn offer(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        when_full: WhenFull,
    ) -> usize {
        let (mut taken, can_pause) = (0, when_full == WhenFull::Refuse);
        let when_full = when_full.under(self.links.policy());
        if matches!(when_full, WhenFull::DropNewest | WhenFull::DropOldest) {
            taken = self.make_room(io, frames, origin, when_full);
            // A burst must not be dropped just because it came before the first connection.
            let since = io.now().checked_sub(TURN_TIMEOUT);
            if taken < frames.len()
                && can_pause
                && self.links.all().any(|link| link.is_starting(since))
            {
                self.evict(io);
                return taken;
            }
        }
        taken += self.assign(io, frames.starting_at(taken), origin, when_full);
        if taken < frames.len() {
            let (has_server, is_closed) = (self.links.has_server(), self.is_closed);
            let no_room = |can_keep| match has_server {
                _ if is_closed => NoRoom::Stopped,
                true => NoRoom::Backlog { can_keep },
                false => NoRoom::NoServer { can_keep },
            };
            taken +=
                self.unassigned.offer(io, frames.starting_at(taken), origin, when_full, no_room);
        }
        self.evict(io);
        taken
    }

    #[inline]
    pub fn evict(&mut self, io: &mut impl Io) {
        if self.links.policy() == QueuePolicy::DropOldest {
            let (limit, may_grow) = (
                self.links.server_list().options.queue.0,
                overflow::may_grow(io, self.links.policy()),
            );
            let mut frames = self.unassigned.evict(io, may_grow);
            for link in self.links.active() {
                let may_grow = may_grow || link.can_write();
                frames += link.queue().evict(io, limit, may_grow);
            }
            count_dropped(&self.pool, DroppedBy::Sender, Dropped::Evicted, frames);
        }
    }

    pub fn end_trials(&mut self, io: &mut impl Io) {
        let mut has_regained = false;
        for link in self.links.active() {
            if link.end_trial_if_due(io.now()) {
                self.pool.note_connected(link.server());
                has_regained = true;
            }
        }
        if has_regained {
            self.links.mark_stale();
        }
    }

    pub fn connect(&mut self, io: &mut impl Io) {
        let (sender, pool, server_list) = (self.key, &self.pool, &self.links.server_list().clone());
        let handlers = &server_list.protocol_or(&self.inherited).handlers;
        for (member, link) in self.links.active().iter_mut().enumerate() {
            link.connect_if_due(io.now(), |link| {
                io.connect(ConnectRequest { sender, link, pool, server_list, member, handlers })
            });
        }
    }

    /// Says whether any link has made room.
    pub fn write(&mut self, io: &mut impl Io) -> bool {
        let (key, mut has_made_room) = (self.key, false);
        let (links, serves) = self.links.with_serves();
        for (link, &serves) in links.iter_mut().zip(serves) {
            let before = link.held();
            link.confirm_written(io, &self.pool);
            // A backup still gets the copies that it was given while it served.
            if (serves || link.server().is_up())
                && let Some(channel) = link.write(io, &self.pool)
            {
                io.poll_when_flushed(key, channel);
            }
            has_made_room |= link.held() < before;
            link.publish(io);
        }
        self.has_made_room |= has_made_room;
        has_made_room
    }

    /// Like [`Self::write`], but it begins no write.
    pub fn confirm_written(&mut self, io: &mut impl Io) {
        for link in self.links.all_mut() {
            link.confirm_written(io, &self.pool);
            link.publish(io);
        }
    }

    /// A replaced link's frames go to its successor, in order. A removed link's frames go to the other
    /// servers, except for copies, which those have already: the link writes these itself if it can,
    /// and otherwise leaves them to a new server of the same name. True if a poll is due again.
    #[must_use]
    pub fn finish_draining(&mut self, io: &mut impl Io) -> bool {
        if !self.links.is_draining() {
            return false;
        }
        let (mut tally, mut orphaned, mut has_transferred) = (Tally::default(), 0, false);
        let (key, has_spool) = (self.key, self.links.has_spool());
        let has_owners = self.links.server_list().options.has_owners();
        self.links.finish_draining(io, &self.pool, key, |link, successor| {
            // No other server can take these, so a server that is being drained gets them first.
            if has_owners
                && !link.is_closed()
                && successor.as_ref().is_some_and(|it| it.is_suspended())
            {
                return;
            }
            let is_replaced =
                successor.as_ref().is_some_and(|it| Arc::ptr_eq(it.server(), link.server()));
            if !is_replaced {
                self.unassigned.take_from(link);
            }
            match successor {
                _ if !is_replaced && !link.is_closed() => {}
                Some(successor) => {
                    self.distributor.transfer(
                        link.queue().extract(|_| true),
                        successor,
                        &mut tally,
                    );
                    has_transferred = true;
                }
                None if has_spool => self
                    .orphans
                    .push((link.server().group.name().clone(), link.queue().extract(|_| true))),
                None => orphaned += link.queue().clear(),
            }
        });
        tally.commit(&self.pool);
        count_dropped(&self.pool, DroppedBy::Sender, Dropped::NoServer, orphaned);
        self.unassigned.publish(io);
        if has_transferred {
            // The successor may not be a target, and then the frames must move on.
            self.links.mark_stale();
        }
        has_transferred
    }

    /// Gives new frames to the links, unless older ones wait. Says how many it took.
    #[inline]
    fn assign(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        when_full: WhenFull,
    ) -> usize {
        if frames.is_empty() || !self.links.has_server() || !self.unassigned.is_empty() {
            return 0;
        }
        let (links, mut tally) = (&mut self.links, Tally::default());
        let taken = self.distributor.assign(io, links, frames, |_| origin, when_full, &mut tally);
        tally.add_received(taken);
        tally.commit(&self.pool);
        taken
    }

    /// Writes for as long as that makes room for the frames, so that `when_full` drops none that a
    /// server would take at once. Says how many it took.
    fn make_room(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        when_full: WhenFull,
    ) -> usize {
        let mut taken = 0;
        while self.links.has_server() {
            if !self.unassigned.is_empty() {
                // Dropping from a full backlog would cost the frames of servers that have room.
                let has_owners = matches!(
                    self.links.server_list().options.balance,
                    Balance::Hash | Balance::All
                );
                let is_forced = has_owners && self.unassigned.room(io, when_full) == 0;
                let when_full = if is_forced { WhenFull::Refuse } else { WhenFull::Keep };
                self.unassigned.assign(io, &mut self.distributor, &mut self.links, when_full);
            }
            taken += self.assign(io, frames.starting_at(taken), origin, WhenFull::Refuse);
            if taken == frames.len() || !self.write(io) {
                break;
            }
        }
        taken
    }
}
