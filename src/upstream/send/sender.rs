//! Sends the frames of all clients on one loop to the servers of one pool.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::accounting::{DroppedBy, Tally, count_dropped};
use super::acks::{self, AckPolicy};
use super::distributor::Distributor;
use super::full_links::TURN_TIMEOUT;
use super::io::{ConnectRequest, Io, LinkId, Progress, SenderKey};
use super::link::Link;
use super::link_set::LinkSet;
use super::overflow::{self, NoRoom, WhenFull};
use super::reconnect::Loss;
use super::spooling::{Queues, Spooler, Stage};
use super::unassigned::Unassigned;
use super::waiters::Waiters;
use super::wakeup::Wakeup;
use crate::engine::{ChannelId, Frames};
use crate::stats::{CloseReason, Dropped};
use crate::upstream::connect::dial::is_shortage;
use crate::upstream::hashing::Slot;
use crate::upstream::options::{Balance, QueuePolicy};
use crate::upstream::pool::Pool;
use crate::upstream::server_list::ServerProtocol;

/// Room can come with no event on this loop: from another worker, from the buffer limit, or from a
/// turn that times out. So whatever waits is tried again this often.
const RETRY_INTERVAL: Duration = TURN_TIMEOUT.checked_div(2).unwrap();

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    /// Its links stay open for later clients.
    InUse,
    /// It closes once it has no producers, and has written what it holds.
    Retiring,
    Closed,
}

pub struct Sender {
    pool: Arc<Pool>,
    inherited: ServerProtocol,
    links: LinkSet,
    distributor: Distributor,
    unassigned: Unassigned,
    spooler: Option<Box<Spooler>>,
    waiters: Waiters,
    /// Whether a write has made room since the waiters were last told.
    has_made_room: bool,
    retry_at: Option<Instant>,
    wakeup: Wakeup,
    life: Life,
    /// Whether the daemon is shutting down.
    is_stopping: bool,
    producers: usize,
    /// Whether all that it holds, and all its producers, are mirrors'.
    has_only_copies: bool,
}

impl Sender {
    pub fn new(pool: &Arc<Pool>, inherited: &ServerProtocol) -> Self {
        Self {
            pool: pool.clone(),
            inherited: inherited.clone(),
            links: LinkSet::new(pool),
            distributor: Distributor::new(pool, inherited),
            unassigned: Unassigned::new(pool),
            spooler: None,
            waiters: Waiters::new(SenderKey::new(pool, inherited)),
            has_made_room: false,
            retry_at: None,
            wakeup: Wakeup::new(SenderKey::new(pool, inherited)),
            life: Life::InUse,
            is_stopping: false,
            producers: 0,
            has_only_copies: true,
        }
    }

    pub fn key(&self) -> SenderKey {
        self.wakeup.sender()
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn is_closed(&self) -> bool {
        self.life == Life::Closed
    }

    pub fn has_spool(&self) -> bool {
        self.spooler.is_some()
    }

    pub fn note_stopping(&mut self) {
        self.is_stopping = true;
    }

    pub fn add_producer(&mut self, is_mirror: bool) {
        // A sender outlives a reload that turns its listener's `forward` into a `mirror`.
        if is_mirror && !self.has_only_copies && self.producers == 0 {
            self.has_only_copies =
                self.unassigned.is_empty() && self.links.all().all(Link::is_empty);
        }
        self.has_only_copies &= is_mirror;
        self.producers += 1;
    }

    /// True if the sender must now be polled, because it may be able to close.
    #[must_use]
    pub fn remove_producer(&mut self) -> bool {
        self.producers -= 1;
        self.producers == 0 && self.life == Life::Retiring && !self.wakeup.is_due_soon()
    }

    pub fn set_retiring(&mut self, io: &mut impl Io, is_retiring: bool) {
        if !self.is_closed() {
            self.life = if is_retiring { Life::Retiring } else { Life::InUse };
            self.wake(io);
        }
    }

    #[inline]
    pub fn wake(&mut self, io: &mut impl Io) {
        self.wakeup.soon(io);
    }

    /// Says how many of the frames it took. Only [`WhenFull::Refuse`] leaves any.
    pub fn send(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        when_full: WhenFull,
    ) -> usize {
        self.wake(io);
        self.refresh(io);
        let taken = match self.has_spool() {
            true => self.queue_or_spool(io, frames, origin, when_full),
            false => self.queue(io, frames, origin, when_full),
        };
        // Written now, a full batch is still in the processor's cache.
        if self.links.active().iter().any(Link::has_full_batch_ready) {
            self.has_made_room |= self.write(io);
        }
        taken
    }

    #[inline]
    fn queue(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        when_full: WhenFull,
    ) -> usize {
        let (mut taken, can_pause) = (0, when_full == WhenFull::Refuse);
        let when_full = when_full.under(self.policy());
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
            let (has_server, is_closed) = (self.links.has_server(), self.is_closed());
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

    /// Writes for as long as that makes room, so that nothing is spooled that a server would take at once.
    #[inline]
    fn queue_or_spool(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        when_full: WhenFull,
    ) -> usize {
        let (mut taken, mut overflows) = (0, false);
        while let Some((spooler, queues)) = self.spooling() {
            taken +=
                spooler.send(io, queues, (frames.starting_at(taken), origin), when_full, overflows);
            if taken == frames.len() || overflows {
                break;
            }
            overflows = !self.write(io);
            self.has_made_room |= !overflows;
        }
        taken
    }

    /// For copies that must not take any more memory.
    pub fn reject_copies(&mut self, io: &mut impl Io, frames: Frames<'_>, origin: Slot) -> usize {
        self.unassigned.offer(io, frames, origin, WhenFull::Drop, |_| NoRoom::QueueFull)
    }

    /// Whether there is room for the frames of a client that has closed.
    pub fn can_keep(&self, io: &impl Io) -> bool {
        match &self.spooler {
            Some(spooler) => spooler.spool().can_keep(),
            None => self.unassigned.room(io, WhenFull::Keep) > 0,
        }
    }

    /// If only mirrors use it, drops all that it has not begun to write.
    pub fn drop_copies(&mut self, io: &mut impl Io) {
        if self.has_only_copies && !self.has_spool() {
            let mut dropped = self.unassigned.clear(io);
            for link in self.links.all_mut() {
                dropped += link.queue().clear();
                link.publish(io);
            }
            count_dropped(&self.pool, DroppedBy::Sender, Dropped::QueueFull, dropped);
            self.wake(io);
        }
    }

    /// Wakes `client` once it is worth sending again.
    pub fn wait(&mut self, client: ChannelId) {
        self.waiters.push(client);
    }

    /// Does all that is due: connects, writes, assigns, wakes clients, and in the end closes.
    pub fn poll(&mut self, io: &mut impl Io) {
        self.wakeup.note_polled(io.now());
        if self.is_closed() {
            return;
        }
        self.end_trials(io);
        let policy = self.ack_policy();
        acks::check(io, &self.pool, &mut self.links, policy);
        self.refresh(io);
        self.finish_draining(io);
        self.connect(io);
        let stage =
            self.spooling().map(|(it, queues)| it.stage(io.now(), &queues, policy.is_closing));
        let has_made_room = match stage {
            Some(Stage::Over) => return self.close(io, Dropped::Shutdown),
            Some(Stage::Settling) => self.confirm_written(io),
            Some(Stage::Sending) | None => self.write(io) | self.send_waiting(io),
        } | std::mem::take(&mut self.has_made_room);
        self.spooler.iter_mut().for_each(|spooler| spooler.append(io, &self.links));
        self.evict(io);
        // Clients that have closed stay in the list until they are woken, which must bound it.
        let is_retry_due = self.retry_at.take_if(|time| *time <= io.now()).is_some();
        if self.waiters.len() > 2 * self.producers {
            self.waiters.wake_all(io);
        } else if is_retry_due {
            self.waiters.wake_many(io, self.links.active().len());
        } else if has_made_room {
            self.waiters.wake_some(io);
        }
        if policy.is_closing && self.is_done(policy) {
            return self.close(io, Dropped::NoServer);
        }
        self.set_timer(io, policy);
    }

    pub fn link_opened(
        &mut self,
        io: &mut impl Io,
        id: LinkId,
        channel: ChannelId,
        peer: Option<IpAddr>,
    ) {
        let has_substitute =
            self.links.is_serving() && !self.links.server_list().options.waits_for_own_server();
        let Some(link) = self.links.find(id) else {
            return io.close(channel, CloseReason::Finished);
        };
        link.opened(channel, peer, has_substitute, io.now());
        self.pool.note_connected(link.server());
        self.links.mark_stale();
        self.wake(io);
    }

    /// A link's connect has failed, or its connection has ended.
    pub fn link_lost(&mut self, io: &mut impl Io, id: LinkId, end: Progress, loss: Loss<'_>) {
        let Some(link) = self.links.find(id) else { return };
        if link.channel().is_some() {
            let (upstream, server) = (&self.pool.name, link.server().identity());
            tracing::info!(upstream, server, "standing connection lost");
        }
        if let Loss::Error(error) = loss
            && !is_shortage(error)
            && !link.is_draining()
        {
            io.report_failure(&self.pool, link.server(), error);
        }
        let was_lost = link.is_lost();
        if let Some(lifetime) = link.lost(&self.pool, end, loss, io.now()) {
            let message = format!("it hung up with frames unread, {lifetime:.0?} after accepting");
            io.eject(&self.pool, link.server(), &std::io::Error::other(message));
        }
        link.publish(io);
        if !was_lost {
            self.links.mark_stale();
        }
        self.wake(io);
    }

    /// Closes every link, and drops what has not been written.
    pub fn close(&mut self, io: &mut impl Io, reason: Dropped) {
        if let Some(spooler) = self.spooler.take() {
            spooler.close(io, self.queues());
        }
        let mut left = self.unassigned.clear(io);
        for mut link in self.links.take_all() {
            // Nothing will send them again.
            link.set_resends(false);
            link.close(io, &self.pool, CloseReason::ShutdownTimeout);
            left += link.queue().clear();
            link.publish(io);
        }
        count_dropped(&self.pool, DroppedBy::ClosingSender, reason, left);
        self.life = Life::Closed;
    }

    #[cfg(test)]
    pub fn contents(&self) -> (impl Iterator<Item = &Link>, &super::FrameQueue) {
        (self.links.all(), self.unassigned.queue())
    }

    /// Plants a fault, to show that the simulation notices one.
    #[cfg(test)]
    pub fn lose_queued_frames(&mut self, io: &mut impl Io) -> usize {
        let Some(link) = self.links.active().first_mut() else { return 0 };
        let lost = link.queue().clear();
        link.publish(io);
        lost
    }

    #[inline]
    fn policy(&self) -> QueuePolicy {
        self.links.policy()
    }

    #[inline]
    fn queues(&mut self) -> Queues<'_> {
        let Self { links, distributor, unassigned, .. } = self;
        Queues { links, distributor, unassigned }
    }

    #[inline]
    fn spooling(&mut self) -> Option<(&mut Spooler, Queues<'_>)> {
        let Self { links, distributor, unassigned, spooler, .. } = self;
        let spooler = spooler.as_deref_mut()?;
        spooler.set_life(self.life == Life::InUse || self.producers > 0, self.is_stopping);
        Some((spooler, Queues { links, distributor, unassigned }))
    }

    /// Takes up the pool's spool. One that a reload has replaced is drained first, to keep the order.
    fn follow_spool(&mut self, io: &impl Io) {
        let wanted = self.pool.spool();
        let is_same = wanted.as_ref().map(Arc::as_ptr)
            == self.spooler.as_ref().map(|it| Arc::as_ptr(it.spool()));
        if !is_same && self.spooling().is_none_or(|(spooler, queues)| spooler.is_idle(&queues)) {
            self.spooler =
                wanted.map(|it| Spooler::new(io, it, &self.pool, &self.inherited).into());
            self.links.set_has_spool(self.has_spool());
        }
    }

    /// Gives the links the frames that are unassigned or spooled. Says whether that has made room.
    fn send_waiting(&mut self, io: &mut impl Io) -> bool {
        let has_moved = if let Some((spooler, queues)) = self.spooling() {
            let has_moved = spooler.poll(io, queues);
            self.follow_spool(io);
            has_moved
        } else if !self.unassigned.is_empty() && self.links.has_server() {
            self.unassigned.assign(io, &mut self.distributor, &mut self.links, WhenFull::Keep);
            true
        } else {
            false
        };
        let has_made_room = has_moved && (self.write(io) || self.has_spool());
        if has_made_room {
            self.wake(io);
        }
        has_made_room
    }

    /// Begins no write, and so makes no room.
    fn confirm_written(&mut self, io: &mut impl Io) -> bool {
        for link in self.links.all_mut() {
            link.confirm_written(io, &self.pool);
            link.publish(io);
        }
        false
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
            self.has_made_room = true;
        }
        taken
    }

    #[inline]
    fn evict(&mut self, io: &mut impl Io) {
        if self.policy() == QueuePolicy::DropOldest {
            let (limit, may_grow) =
                (self.links.server_list().options.queue.0, overflow::may_grow(io, self.policy()));
            let mut frames = self.unassigned.evict(io, may_grow);
            for link in self.links.active() {
                let may_grow = may_grow || link.can_write();
                frames += link.queue().evict(io, limit, may_grow);
            }
            count_dropped(&self.pool, DroppedBy::Sender, Dropped::Evicted, frames);
        }
    }

    fn end_trials(&mut self, io: &mut impl Io) {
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

    fn ack_policy(&self) -> AckPolicy {
        let is_closing = self.life == Life::Retiring && self.producers == 0;
        // Nobody will repair the servers of an upstream that has left the config, and copies are not
        // worth waiting for a server that is down.
        AckPolicy {
            has_heartbeats: self.links.server_list().protocol.is_some(),
            is_closing,
            gives_up: is_closing
                && !self.has_spool()
                && (self.pool.is_removed() || self.has_only_copies),
        }
    }

    #[inline]
    fn refresh(&mut self, io: &mut impl Io) {
        if !self.links.needs_refresh(&self.pool) || self.is_closed() {
            return;
        }
        let before = self.links.server_list().options.clone();
        self.follow_spool(io);
        self.links.refresh(io, &self.pool);
        self.distributor.refresh(&mut self.links, &self.inherited);
        self.finish_draining(io);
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
        // A reload may have enlarged `queue`, or changed `when_full`.
        if self.links.is_serving() || !Arc::ptr_eq(&before, &self.links.server_list().options) {
            self.waiters.wake_many(io, self.links.active().len());
        }
    }

    /// A replaced link's frames go to its successor, in order. A removed link's frames go to the other
    /// servers, except for copies, which those have already: the link writes these itself if it can,
    /// and otherwise leaves them to a new server of the same name.
    fn finish_draining(&mut self, io: &mut impl Io) {
        if !self.links.is_draining() {
            return;
        }
        let (mut tally, mut orphaned, mut has_transferred) = (Tally::default(), 0, false);
        let key = self.key();
        self.links.finish_draining(io, &self.pool, key, |link, successor| {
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
                None => orphaned += link.queue().clear(),
            }
        });
        tally.commit(&self.pool);
        count_dropped(&self.pool, DroppedBy::Sender, Dropped::NoServer, orphaned);
        self.unassigned.publish(io);
        if has_transferred {
            // The successor may not be a target, and then the frames must move on.
            self.links.mark_stale();
            self.wake(io);
        }
    }

    fn connect(&mut self, io: &mut impl Io) {
        let (sender, pool, server_list) =
            (self.key(), &self.pool, &self.links.server_list().clone());
        let handlers = &server_list.protocol_or(&self.inherited).handlers;
        for (member, link) in self.links.active().iter_mut().enumerate() {
            link.connect_if_due(io.now(), |link| {
                io.connect(ConnectRequest { sender, link, pool, server_list, member, handlers })
            });
        }
    }

    /// Says whether any link has made room.
    fn write(&mut self, io: &mut impl Io) -> bool {
        let (key, mut has_made_room) = (self.key(), false);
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
        has_made_room
    }

    /// Whether there is nothing left that is worth waiting for.
    fn is_done(&mut self, policy: AckPolicy) -> bool {
        if self.spooling().is_some_and(|(spooler, queues)| !spooler.is_idle(&queues)) {
            return false;
        }
        let is_flushed = |link: &Link| link.is_empty() && self.unassigned.is_empty();
        // Without checks, a connection that works is used even if its server has been ejected.
        let has_checks = self.links.server_list().options.health.is_some();
        let is_down = |link: &Link| {
            let is_unused = !link.server().is_up() && link.delivery().is_empty();
            link.is_lost() || (is_unused && has_checks)
        };
        !self.links.is_draining()
            && self.links.all().all(|link| is_flushed(link) || (policy.gives_up && is_down(link)))
    }

    fn set_timer(&mut self, io: &mut impl Io, policy: AckPolicy) {
        let is_waiting = !(self.waiters.is_empty() && self.unassigned.is_empty());
        let retries = match self.policy() {
            // While no server serves, only a refresh or a spool can bring room.
            QueuePolicy::Pause => is_waiting && (self.links.is_serving() || self.has_spool()),
            QueuePolicy::DropNewest => is_waiting,
            // Another worker's frames may push out this one's.
            QueuePolicy::DropOldest => is_waiting || !self.links.all().all(Link::is_written),
        };
        if retries {
            self.retry_at.get_or_insert(io.now() + RETRY_INTERVAL);
        }
        let deadlines =
            self.links.all().flat_map(|link| [link.deadline(), acks::next_check(link, policy)]);
        let spooler =
            self.spooler.as_ref().and_then(|it| it.deadline(io.now(), self.links.is_serving()));
        if let Some(next) = deadlines.chain([self.retry_at, spooler]).flatten().min() {
            self.wakeup.at(io, next);
        }
    }
}
