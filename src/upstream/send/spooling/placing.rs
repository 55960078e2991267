//! Gives frames to the links, and diverts those of some servers to their lanes.

use std::sync::Arc;

use super::backlogs::Backlogs;
use super::route::destination_of;
use crate::engine::Frames;
use crate::upstream::hashing::Slot;
use crate::upstream::send::accounting::Tally;
use crate::upstream::send::batch::size_of_frames;
use crate::upstream::send::io::Io;
use crate::upstream::send::overflow::WhenFull;
use crate::upstream::send::queues::Queues;
use crate::upstream::spool::{Lease, Room, Spool};

/// So much is gathered before the spool is asked for room again, however many copies a frame has.
const STEP: usize = 2 << 20;

/// How some frames may use the spool.
#[derive(Clone, Copy)]
pub struct Terms {
    /// What their source allows if it has no room.
    pub source: WhenFull,
    /// Whether the upstream's `when_full` drops them even if the source could wait.
    pub drops: bool,
    pub uses_reserve: bool,
    /// What the upstream holds in memory besides.
    pub held: usize,
}

impl Terms {
    /// For frames that are in the spool, or in the sender's queues, already.
    pub const MOVE: Self =
        Self { source: WhenFull::Refuse, drops: false, uses_reserve: true, held: 0 };

    /// The spool's room for them. `None` if they must wait for the disk.
    pub fn room(self, spool: &Spool) -> Option<usize> {
        match (self.source, spool.room(self.uses_reserve, self.held)) {
            (WhenFull::Keep, _) => Some(usize::MAX / 2),
            (_, Room::Free(room)) => Some(room),
            (WhenFull::Refuse, Room::Busy) => None,
            (_, Room::Busy) => Some(0),
        }
    }

    /// Whether frames that find no room are dropped.
    pub fn is_lossy(self) -> bool {
        self.drops || self.source == WhenFull::Drop
    }
}

pub struct Placing<'a> {
    pub frames: Frames<'a>,
    pub origin: &'a dyn Fn(usize) -> Slot,
    pub lease: Option<&'a Arc<Lease>>,
    pub terms: Terms,
    /// This link gets its frames even though it has a lane, since they come from there.
    pub own: Option<usize>,
    /// Whether a link that is full begins to divert.
    pub overflows: bool,
}

impl Placing<'_> {
    /// Says how many frames it has taken, those that it dropped included.
    pub fn run(
        &self,
        io: &mut impl Io,
        backlogs: &mut Backlogs,
        queues: &mut Queues,
        tally: &mut Tally,
    ) -> usize {
        let Queues { links, distributor, .. } = queues;
        let options = links.server_list().options.clone();
        let mut diverted = Vec::new();
        if options.has_owners() {
            let diverts = |&at: &usize| {
                let is_held = || backlogs.holds(&destination_of(links.get(at), &options), links);
                Some(at) != self.own
                    && links.is_target(at)
                    && (!links.is_usable(at) || (!backlogs.is_empty() && is_held()))
            };
            diverted.extend((0..links.len()).filter(diverts));
        }
        let (mut taken, mut when_full) = (0, WhenFull::Refuse);
        loop {
            let mut rest = self.frames.starting_at(taken);
            let mut room = usize::MAX;
            if !diverted.is_empty() {
                let Some(all) = self.terms.room(&backlogs.disk.spool) else { return taken };
                room = all / diverted.len();
                let copies = if options.makes_copies() { diverted.len() } else { 1 };
                while rest.len() > 1 && size_of_frames(rest) * copies > STEP {
                    rest.spans = &rest.spans[..rest.len() / 2];
                }
            }
            for &at in &diverted {
                let (backlog, _) = backlogs.filling(destination_of(links.get(at), &options));
                links.active()[at].divert(backlog.gathered.take(), distributor.content(), room);
            }
            let dropped = tally.queue_full();
            let origin = |index| (self.origin)(taken + index);
            let placed = links.with_lease(self.lease, |links| {
                distributor.assign(io, links, rest, origin, when_full, tally)
            });
            for &at in &diverted {
                let destination = destination_of(links.get(at), &options);
                let (backlog, _) = backlogs.filling(destination.clone());
                backlog.gathered = links.active()[at].end_diversion();
                backlog.note_gathered(io);
                backlogs.remove_empty(&destination);
            }
            taken += placed;
            if tally.queue_full() > dropped {
                backlogs.disk.spool.note_full();
            }
            if placed == rest.len() && taken < self.frames.len() {
                continue;
            }
            if taken == self.frames.len() || !self.overflows || !options.has_owners() {
                return taken;
            }
            let is_new = |at: &usize| Some(*at) != self.own && !diverted.contains(at);
            let full: Vec<_> = distributor.full_owners(links).filter(is_new).collect();
            // The room is shared out again, so that only a spool that is full stops them.
            if full.is_empty() && placed == 0 {
                if room < size_of_frames(rest) {
                    backlogs.disk.spool.note_full();
                }
                if when_full != WhenFull::Refuse || !self.terms.is_lossy() {
                    return taken;
                }
                when_full = WhenFull::DropNewest;
            }
            diverted.extend(full);
        }
    }
}
