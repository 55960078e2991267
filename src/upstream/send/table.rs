//! A dealer's state, and which links frames may go to.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::link::{Link, LinkId};
use super::queue::{Queue, Segment};
use crate::engine::{ChannelGroup, ChannelId, Encoder, EventLoop, FramingId, Span};
use crate::stats::Dropped;
use crate::upstream::balance::schedule;
use crate::upstream::options::{Balance, Unavailable, UpstreamOptions};
use crate::upstream::pool::Pool;
use crate::upstream::server_list::{HealthSnapshot, ServerList, ServerProtocol};

/// The user event that tells a waiting client to deal again.
pub struct Room;

pub struct Dealer {
    pub(super) pool: Arc<Pool>,
    pub(super) is_awake: Cell<bool>,
    table: RefCell<Table>,
}

pub(super) struct Table {
    pub pool: Arc<Pool>,
    pub snapshot: Arc<HealthSnapshot>,
    pub inherited: ServerProtocol,
    /// `None` toward UDP servers that get bare payloads.
    pub encoder: Option<Arc<dyn Encoder>>,
    /// One for each member of the snapshot, in its order.
    pub links: Vec<Link>,
    /// Links to former members, which only finish what they were writing.
    pub leaving: Vec<Link>,
    next_link: LinkId,
    /// The pool's count when the links were last gone through.
    renewals: usize,
    /// The links that frames are dealt to, and their turns.
    pub targets: Vec<usize>,
    pub schedule: Vec<usize>,
    pub turn: usize,
    /// The target of each hash slot, filled in as keys are seen.
    pub owners: Vec<u32>,
    pub needs_review: bool,
    /// Frames that no link has: a lost server's, or a departed client's. They go before any new ones.
    pub unassigned: Queue,
    published_unassigned: usize,
    pub waiters: VecDeque<ChannelId>,
    /// Since the end of the last turn, which is when waiters are told.
    pub has_made_room: bool,
    pub seats: usize,
    /// Of the client that took the last seat.
    pub listener: Option<Arc<ChannelGroup>>,
    /// False while only mirrors have used it.
    pub has_originals: bool,
    pub closes_when_idle: bool,
    pub is_finished: bool,
    pub has_alarm: bool,
    /// Scratch for encoding, and for packing datagrams.
    pub encoded: Segment,
    pub packed: Vec<Span>,
}

impl Dealer {
    pub(super) fn new(pool: &Arc<Pool>, inherited: &ServerProtocol) -> Rc<Self> {
        let table = Table {
            pool: pool.clone(),
            snapshot: pool.snapshot.load_full(),
            inherited: inherited.clone(),
            encoder: None,
            links: Vec::new(),
            leaving: Vec::new(),
            next_link: 0,
            renewals: 0,
            targets: Vec::new(),
            schedule: Vec::new(),
            turn: 0,
            owners: Vec::new(),
            needs_review: true,
            unassigned: Queue::new(FramingId::BARE),
            published_unassigned: 0,
            waiters: VecDeque::new(),
            has_made_room: false,
            seats: 0,
            listener: None,
            has_originals: false,
            closes_when_idle: false,
            is_finished: false,
            has_alarm: false,
            encoded: Segment::new(FramingId::BARE),
            packed: Vec::new(),
        };
        Rc::new(Self { pool: pool.clone(), is_awake: false.into(), table: table.into() })
    }

    /// Never held across a call that can reach an inbound handler.
    #[inline]
    pub(super) fn table(&self) -> RefMut<'_, Table> {
        self.table.borrow_mut()
    }
}

/// Whether a connection made under one server_list is as good as one made under the other.
fn speaks_alike(before: &ServerList, after: &ServerList) -> bool {
    let same_wire = match (&before.protocol, &after.protocol) {
        (Some(before), Some(after)) => Arc::ptr_eq(&before.handlers, &after.handlers),
        (before, after) => before.is_none() && after.is_none(),
    };
    let (before, after) = (&before.options, &after.options);
    same_wire
        && (&before.via, &before.socket, before.max_datagram)
            == (&after.via, &after.socket, after.max_datagram)
}

impl Table {
    #[inline]
    pub fn options(&self) -> &UpstreamOptions {
        &self.snapshot.server_list.options
    }

    pub fn wire(&self) -> &ServerProtocol {
        self.snapshot.server_list.protocol.as_ref().unwrap_or(&self.inherited)
    }

    /// The framing of what the links hold.
    #[inline]
    pub fn framing(&self) -> FramingId {
        self.encoder.as_ref().map_or(FramingId::BARE, |encoder| encoder.id())
    }

    pub fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.iter_mut().chain(&mut self.leaving).find(|link| link.id == id)
    }

    /// Catches up with the pool, and with links that were lost or regained.
    #[inline]
    pub fn review(&mut self, event_loop: &mut EventLoop) {
        let snapshot = self.pool.snapshot.load();
        if !self.is_finished && (self.needs_review || !Arc::ptr_eq(&snapshot, &self.snapshot)) {
            let before = std::mem::replace(&mut self.snapshot, Arc::clone(&snapshot));
            if self.links.is_empty() || !Arc::ptr_eq(&before.server_list, &snapshot.server_list) {
                self.follow_roster(event_loop, &before.server_list);
            }
            self.choose_targets(event_loop);
        }
    }

    fn follow_roster(&mut self, event_loop: &mut EventLoop, before: &ServerList) {
        let server_list = self.snapshot.server_list.clone();
        let is_bare =
            server_list.options.is_datagram() && server_list.options.max_datagram.is_none();
        self.encoder = self.wire().encoder.clone().filter(|_| !is_bare);
        let mut old: HashMap<_, _> =
            self.links.drain(..).map(|link| (Arc::as_ptr(&link.member.server), link)).collect();
        let renewals = self.pool.renewals.load(Relaxed);
        let may_stay = std::mem::replace(&mut self.renewals, renewals) == renewals
            && speaks_alike(before, &server_list);
        for member in &server_list.members {
            let kept = may_stay.then(|| old.remove(&Arc::as_ptr(&member.server))).flatten();
            self.next_link += 1;
            let mut link = kept.unwrap_or_else(|| {
                Link::new(self.next_link, member.clone(), self.framing(), event_loop.now())
            });
            link.member = member.clone();
            // A new connection to the same server takes over the queue, which keeps its order.
            if let Some(replaced) = old.get_mut(&Arc::as_ptr(&member.server))
                && replaced.queue.open.framing == self.framing()
                && before.options.max_datagram == server_list.options.max_datagram
            {
                std::mem::swap(&mut link.queue, &mut replaced.queue);
            }
            self.links.push(link);
        }
        for mut link in old.into_values() {
            link.last_progress = event_loop.now();
            self.leaving.push(link);
        }
        self.owners.clear();
    }

    fn choose_targets(&mut self, event_loop: &mut EventLoop) {
        let snapshot = self.snapshot.clone();
        let options = &snapshot.server_list.options;
        for (link, &serves) in self.links.iter_mut().zip(&snapshot.serves) {
            // Others' failed connects do not make a connection that works here useless.
            let works_regardless =
                snapshot.is_all_down() && options.health.is_none() && link.channel().is_some();
            link.serves = (serves || works_regardless) && !link.is_lost;
        }
        let keeps_queues =
            options.balance == Balance::All || options.unavailable == Unavailable::Queue;
        let is_target = |link: &Link| {
            link.serves || (keeps_queues && link.member.backup == snapshot.on_backups)
        };
        let targets: Vec<usize> =
            (0..self.links.len()).filter(|&index| is_target(&self.links[index])).collect();
        if targets != self.targets {
            self.owners.clear();
        }
        self.schedule =
            schedule(targets.iter().map(|&index| (index, self.links[index].member.weight)));
        self.turn %= self.schedule.len().max(1);
        self.targets = targets;
        self.needs_review = false;

        // Under `all`, a server's copies wait for it, and the others have their own.
        let redeals = options.balance != Balance::All;
        let displaced = self.links.iter_mut().filter(|link| redeals && !is_target(link));
        let mut orphaned = 0;
        for link in displaced.chain(&mut self.leaving) {
            self.unassigned.seal();
            while let Some(segment) = link.queue.pop() {
                if redeals {
                    self.unassigned.push_back(segment)
                } else {
                    orphaned += segment.count()
                }
            }
            link.publish(event_loop);
        }
        self.count_dropped(Dropped::NoServer, orphaned);
        self.publish_unassigned(event_loop);
    }

    pub fn publish_unassigned(&mut self, event_loop: &mut EventLoop) {
        let (now, before) = (self.unassigned.size(), self.published_unassigned);
        if now != before {
            self.published_unassigned = now;
            self.pool.unassigned_bytes.fetch_add(now.wrapping_sub(before), Relaxed);
            event_loop.charge(before, now);
        }
    }

    pub fn count_dropped(&self, reason: Dropped, frames: usize) {
        if frames > 0 {
            self.pool.counters.add(reason, frames);
            tracing::warn!(upstream = self.pool.name, frames, %reason, "frames dropped");
        }
    }
}
