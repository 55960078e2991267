//! Decides which of a sender's frames go to the spool, and brings them back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlogs::Backlogs;
use super::departure::{Departure, Stage};
use super::disk::Disk;
use super::placing::{Placing, Queues, Terms};
use super::route::{Route, has_owners, route};
use crate::engine::{Frames, Span};
use crate::stats::{CloseReason, Dropped};
use crate::upstream::hashing::Slot;
use crate::upstream::options::QueuePolicy;
use crate::upstream::pool::Pool;
use crate::upstream::send::accounting::{DroppedBy, Tally, count_dropped, count_received};
use crate::upstream::send::batch::{Batch, Content, FRAME_OVERHEAD};
use crate::upstream::send::distributor::Distributor;
use crate::upstream::send::frame_queue::FrameQueue;
use crate::upstream::send::io::{Io, SenderKey};
use crate::upstream::send::link::Link;
use crate::upstream::send::link_set::LinkSet;
use crate::upstream::send::overflow::WhenFull;
use crate::upstream::server_list::ServerProtocol;
use crate::upstream::spool::{Destination, Lane, Spool};

/// A link can come to have room with no event, as when it is given up on for being stuck.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub struct Spooler {
    backlogs: Backlogs,
    /// Whether its sender has clients, or expects some.
    is_live: bool,
    is_stopping: bool,
    departure: Option<Departure>,
    /// The spool's progress when it was last looked at.
    progress: u64,
}

impl Spooler {
    pub fn new(
        io: &impl Io,
        spool: Arc<Spool>,
        pool: &Arc<Pool>,
        inherited: &ServerProtocol,
    ) -> Self {
        let disk = Disk::new(spool, pool, inherited, io.waker(SenderKey::new(pool, inherited)));
        let backlogs = Backlogs::new(disk);
        Self { backlogs, is_live: false, is_stopping: false, departure: None, progress: 0 }
    }

    pub fn spool(&self) -> &Arc<Spool> {
        &self.backlogs.disk.spool
    }

    #[inline]
    pub fn set_life(&mut self, is_live: bool, is_stopping: bool) {
        (self.is_live, self.is_stopping) = (is_live, is_stopping);
    }

    /// Whether it has no frames, and there are none that it should send.
    pub fn is_idle(&self, queues: &Queues<'_>) -> bool {
        let disk = &self.backlogs.disk;
        !self.backlogs.has_own()
            && !self
                .backlogs
                .unclaimed()
                .any(|lane| can_send(lane, &disk.pool, &disk.inherited, queues))
    }

    /// Gives new frames to the links, unless older ones wait. Says how many it took. With `overflows`,
    /// it spools the rest.
    #[inline]
    pub fn send(
        &mut self,
        io: &mut impl Io,
        mut queues: Queues<'_>,
        (frames, origin): (Frames<'_>, Slot),
        source: WhenFull,
        overflows: bool,
    ) -> usize {
        if self.backlogs.is_outdated() {
            self.follow(&queues);
        }
        let Queues { links, distributor, unassigned } = &mut queues;
        let options = &links.server_list().options;
        let (has_owners, drops) = (has_owners(options), options.when_full != QueuePolicy::Pause);
        let terms = Terms { source, drops, uses_reserve: self.is_stopping };
        // Frames that were dealt to servers that turn out to be down would lose their order.
        let is_direct = links.has_server()
            && (has_owners || links.serving().any(|link| link.channel().is_some()))
            && unassigned.is_empty()
            && (self.backlogs.is_empty() || !self.backlogs.holds(&Destination::Any, links));
        let taken = if is_direct && (has_owners || !overflows) {
            let mut tally = Tally::default();
            let placing =
                Placing { frames, origin: &|_| origin, lease: None, terms, own: None, overflows };
            let taken = placing.run(io, &mut self.backlogs, links, distributor, &mut tally);
            tally.add_received(taken);
            tally.commit(&self.backlogs.disk.pool);
            taken
        } else if overflows {
            self.gather(io, frames, origin, terms)
        } else {
            0
        };
        if overflows && taken < frames.len() {
            self.spool().await_progress();
        }
        taken
    }

    /// Moves frames between memory and the spool. Says whether it has given frames to the links, or there may be new room.
    pub fn poll(&mut self, io: &mut impl Io, mut queues: Queues<'_>) -> bool {
        let progress = self.spool().progress();
        let mut has_moved = std::mem::replace(&mut self.progress, progress) != progress;
        if !self.backlogs.is_empty() || self.backlogs.is_outdated() {
            self.follow(&queues);
            let (links, is_removed) = (&*queues.links, self.backlogs.disk.pool.is_removed());
            self.backlogs.leave(io, |backlog| match &backlog.lane.destination {
                Destination::Only(server) if links.position(server).is_none() => true,
                _ => is_removed && backlog.is_leftover,
            });
            self.backlogs.for_each(|backlog, disk| backlog.receive(io, disk));
        }
        self.save_orphaned(io, &mut queues);
        if !queues.unassigned.is_empty() {
            let Queues { links, distributor, unassigned } = &mut queues;
            let mut waiting = std::mem::take(unassigned.queue_mut());
            has_moved |= self.balance(io, &mut waiting, None, (links, distributor));
            *unassigned.queue_mut() = waiting;
        }
        for destination in self.backlogs.destinations() {
            has_moved |= self.drain(io, &mut queues, &destination);
        }
        has_moved
    }

    /// Sends the gathered frames that are due to the disk.
    pub fn append(&mut self, io: &mut impl Io, links: &LinkSet) {
        self.backlogs.for_each(|backlog, disk| {
            let has_server = route(&backlog.lane.destination, links, io.now()) != Route::Down;
            backlog.append_if_due(io, disk, has_server);
        });
    }

    pub fn deadline(&self, now: Instant, is_serving: bool) -> Option<Instant> {
        let gathered = self.backlogs.all().filter_map(|it| it.deadline(&self.backlogs.disk));
        let retry = (is_serving && self.backlogs.has_own()).then(|| now + RETRY_INTERVAL);
        gathered.chain(retry).chain(self.departure.as_ref().map(|it| it.deadline(now))).min()
    }

    /// How far its sender has got with leaving, if that `has_no_clients` and will get none.
    pub fn stage(&mut self, now: Instant, queues: &Queues<'_>, has_no_clients: bool) -> Stage {
        let pool = &self.backlogs.disk.pool;
        if !has_no_clients || !(self.is_stopping || pool.is_removed()) {
            self.departure = None;
            return Stage::Sending;
        }
        let stage = self.departure.get_or_insert(Departure(now)).stage(now);
        let links = &queues.links;
        let held = links.all().map(Link::size).sum::<usize>() + pool.unassigned.bytes();
        let is_settled = links.all().all(|link| link.delivery().is_empty());
        match stage {
            // Only the servers can save them then, as without a spool.
            _ if !self.spool().can_take(held) => Stage::Sending,
            _ if is_settled && (stage == Stage::Settling || !links.is_serving()) => Stage::Over,
            stage => stage,
        }
    }

    /// Closes the links, and puts all that the sender holds into the spool.
    pub fn close(mut self, io: &mut impl Io, mut queues: Queues<'_>) {
        self.save_unassigned(io, &mut queues);
        // Draining links come last, and hold the older frames.
        for mut link in queues.links.take_all() {
            link.close(io, &self.backlogs.disk.pool, CloseReason::Shutdown);
            self.save_queue(io, &mut link);
        }
        self.backlogs.leave(io, |_| true);
    }

    /// A sender without clients claims only once it can send, so that one with clients may come first.
    /// The new frames then follow the old on one connection.
    fn follow(&mut self, queues: &Queues<'_>) {
        let claims = self.is_live || queues.links.serving().any(|link| link.channel().is_some());
        let (pool, inherited) =
            (self.backlogs.disk.pool.clone(), self.backlogs.disk.inherited.clone());
        self.backlogs.follow(|lane| claims && can_send(lane, &pool, &inherited, queues));
    }

    /// Appends new frames to the lane for any server. Says how many it took.
    fn gather(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        terms: Terms,
    ) -> usize {
        let Some(mut room) = terms.room(self.spool()) else { return 0 };
        let fits = |span: &&Span| {
            let rest = room.checked_sub(span.wire().len() + FRAME_OVERHEAD);
            rest.inspect(|&rest| room = rest).is_some()
        };
        let (fitting, rest) = frames.spans.split_at(frames.spans.iter().take_while(fits).count());
        let dropped = if terms.is_lossy() { rest.len() } else { 0 };
        count_received(&self.backlogs.disk.pool, fitting.len() + dropped);
        if !fitting.is_empty() {
            let (backlog, _) = self.backlogs.filling(Destination::Any);
            let frames = Frames { spans: fitting, ..frames };
            backlog.gathered.iter_mut().for_each(|gathered| gathered.push_frames(frames, origin));
            backlog.note_gathered(io);
        }
        if !rest.is_empty() {
            self.spool().note_full();
            count_dropped(&self.backlogs.disk.pool, DroppedBy::Sender, Dropped::QueueFull, dropped);
        }
        fitting.len() + dropped
    }

    /// Spools the frames in memory that have no server that is up.
    fn save_orphaned(&mut self, io: &mut impl Io, queues: &mut Queues<'_>) {
        for at in 0..queues.links.len() {
            if !queues.links.is_usable(at) && !queues.links.active()[at].queue().is_empty() {
                self.save_queue(io, &mut queues.links.active()[at]);
            }
        }
        if !queues.links.has_server() {
            self.save_unassigned(io, queues);
        }
    }

    fn save_queue(&mut self, io: &mut impl Io, link: &mut Link) {
        let is_copy = |batch: &Batch| matches!(batch.content(), Content::Copies(_));
        let (copies, others) = link.queue().extract(|_| true).into_iter().partition(is_copy);
        link.publish(io);
        let server = link.server().group.name();
        self.prepend(io, Destination::Only(server.clone()), copies);
        self.prepend(io, Destination::Chosen(server.clone()), others);
    }

    fn save_unassigned(&mut self, io: &mut impl Io, queues: &mut Queues<'_>) {
        if !queues.unassigned.is_empty() {
            let batches = queues.unassigned.queue_mut().extract(|_| true);
            queues.unassigned.publish(io);
            self.prepend(io, self.backlogs.first_unplaced(queues.links), batches);
        }
    }

    fn prepend(&mut self, io: &mut impl Io, destination: Destination, batches: Vec<Batch>) {
        if !batches.is_empty() {
            let (backlog, disk) = self.backlogs.first(destination);
            backlog.prepend(io, disk, batches);
        }
    }

    /// Gives the links the next frames of a destination, and asks for more. Says whether any have moved.
    fn drain(
        &mut self,
        io: &mut impl Io,
        queues: &mut Queues<'_>,
        destination: &Destination,
    ) -> bool {
        let Queues { links, distributor, unassigned } = queues;
        let route = route(destination, links, io.now());
        // Unassigned frames are older than those that are balanced as they are.
        let is_blocked = route == Route::Balanced { own: None } && !unassigned.is_empty();
        let Some((backlog, disk)) = self.backlogs.next(destination, links) else { return false };
        let has_moved = match route {
            Route::Down => {
                backlog.prepend(io, disk, Vec::new());
                false
            }
            Route::Wait => false,
            Route::Balanced { .. } if is_blocked => false,
            Route::Direct(at) => {
                backlog.refill(io, disk);
                let (batches, mut tally) = (backlog.ready.extract(|_| true), Tally::default());
                let (link, has_moved) = (&mut links.active()[at], !batches.is_empty());
                distributor.append(batches, link, &mut tally);
                tally.commit(&disk.pool);
                link.publish(io);
                backlog.ready.publish(io);
                has_moved
            }
            Route::Balanced { own } => {
                backlog.refill(io, disk);
                // Placing may add to other lanes, but never to this one.
                let mut ready = std::mem::take(&mut backlog.ready);
                let has_moved = self.balance(io, &mut ready, own, (links, distributor));
                self.backlogs.first(destination.clone()).0.ready = ready;
                has_moved
            }
        };
        self.backlogs.remove_empty(destination) || has_moved
    }

    /// Gives the links as many of the frames as they and the spool can take. Says whether that was any.
    fn balance(
        &mut self,
        io: &mut impl Io,
        queue: &mut FrameQueue,
        own: Option<usize>,
        (links, distributor): (&mut LinkSet, &mut Distributor),
    ) -> bool {
        let (before, mut tally) = (queue.count(), Tally::default());
        queue.offer(|batch| {
            let (frames, origin, lease) =
                (batch.frames(), &|index| batch.origin(index), batch.lease());
            let placing =
                Placing { frames, origin, lease, terms: Terms::MOVE, own, overflows: true };
            placing.run(io, &mut self.backlogs, links, distributor, &mut tally)
        });
        tally.commit(&self.backlogs.disk.pool);
        queue.publish(io);
        if !queue.is_empty() {
            self.spool().await_progress();
        }
        queue.count() < before
    }
}

/// Whether a leftover is one for this sender. Frames that inherited no framer can take any.
fn can_send(lane: &Lane, pool: &Pool, inherited: &ServerProtocol, queues: &Queues<'_>) -> bool {
    let has_server = match &lane.destination {
        Destination::Only(server) => queues.links.position(server).is_some(),
        _ => true,
    };
    has_server
        && (lane.inherited == inherited.framer || lane.inherited.is_empty())
        && queues.distributor.carries_frames()
        && !pool.is_removed()
}
