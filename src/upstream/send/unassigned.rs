//! A sender's frames that no link has: those of a lost link or a closed client, and those that came
//! while every server was down. They go before any new ones.

use std::sync::Arc;

use super::accounting::{DroppedBy, Tally, count_dropped, count_received};
use super::batch::{Batch, Content, FRAME_OVERHEAD};
use super::distributor::Distributor;
use super::frame_queue::FrameQueue;
use super::io::Io;
use super::link::Link;
use super::link_set::LinkSet;
use super::overflow::{self, Action, NoRoom, WhenFull};
use crate::engine::{Frames, Span};
use crate::upstream::hashing::Slot;
use crate::upstream::pool::Pool;

pub struct Unassigned {
    pool: Arc<Pool>,
    queue: FrameQueue,
}

impl Unassigned {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { pool: pool.clone(), queue: FrameQueue::charged_to(&pool.unassigned) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[cfg(test)]
    pub fn queue(&self) -> &FrameQueue {
        &self.queue
    }

    pub fn queue_mut(&mut self) -> &mut FrameQueue {
        &mut self.queue
    }

    /// How much more may wait here, on all workers together.
    pub fn room(&self, io: &impl Io, when_full: WhenFull) -> usize {
        let is_short = match when_full {
            WhenFull::DropNewest | WhenFull::DropOldest => !io.is_within_half_budget(),
            _ => io.is_over_budget(),
        };
        overflow::unassigned_limit(when_full, self.pool.capacity(), is_short)
            .saturating_sub(self.pool.unassigned.bytes())
    }

    /// Keeps, drops or refuses frames that went into no server's queue, and says how many it took.
    /// `no_room` is told whether the frames in question would fit here.
    pub fn offer(
        &mut self,
        io: &mut impl Io,
        frames: Frames<'_>,
        origin: Slot,
        when_full: WhenFull,
        no_room: impl Fn(bool) -> NoRoom,
    ) -> usize {
        // The last frame to be kept may exceed the room, so that a frame of any size can wait.
        let mut room = self.room(io, when_full);
        let fits = |span: &&Span| {
            let fits = room > 0;
            room = room.saturating_sub(span.wire().len() + FRAME_OVERHEAD);
            fits
        };
        if overflow::decide(when_full, no_room(true)) == Action::Refuse {
            return 0;
        }
        let (first, rest) = frames.spans.split_at(frames.spans.iter().take_while(fits).count());
        let mut taken = 0;
        for (spans, can_keep) in [(first, true), (rest, false)] {
            let action = overflow::decide(when_full, no_room(can_keep));
            if spans.is_empty() || action == Action::Refuse {
                continue;
            }
            taken += spans.len();
            count_received(&self.pool, spans.len());
            match action {
                Action::Drop(reason) => {
                    count_dropped(&self.pool, DroppedBy::Sender, reason, spans.len())
                }
                _ => self.queue.push_frames(Frames { spans, ..frames }, origin),
            }
        }
        self.queue.publish(io);
        taken
    }

    /// Takes the frames that any server may have out of a link's queue. They go to the front, since the
    /// link was given them before any that wait here. The caller publishes both.
    pub fn take_from(&mut self, link: &mut Link) {
        let is_movable = |batch: &Batch| !matches!(batch.content(), Content::Copies(_));
        link.queue()
            .extract(is_movable)
            .into_iter()
            .rev()
            .for_each(|batch| self.queue.push_front(batch));
    }

    /// Gives the links as many as they can take now.
    pub fn assign(
        &mut self,
        io: &mut impl Io,
        distributor: &mut Distributor,
        links: &mut LinkSet,
        when_full: WhenFull,
    ) {
        let mut tally = Tally::default();
        self.queue.offer(|batch| {
            let origin = |index| batch.origin(index);
            links.with_lease(batch.lease(), |links| {
                distributor.assign(io, links, batch.frames(), origin, when_full, &mut tally)
            })
        });
        tally.commit(&self.pool);
        self.queue.publish(io);
    }

    /// Drops the oldest while there are too many, and says how many they were.
    #[must_use]
    pub fn evict(&mut self, io: &mut impl Io, may_grow: bool) -> usize {
        self.queue.evict(io, self.pool.capacity(), may_grow)
    }

    /// Discards them all, and says how many they were.
    #[must_use]
    pub fn clear(&mut self, io: &mut impl Io) -> usize {
        let frames = self.queue.clear();
        self.queue.publish(io);
        frames
    }

    pub fn publish(&mut self, io: &mut impl Io) {
        self.queue.publish(io);
    }
}
