//! Frames, or unframed bytes, that wait in order.

use std::collections::VecDeque;
use std::sync::Arc;

use super::accounting::Charge;
use super::batch::{Batch, Content, size_of_frames};
use super::eviction::Arrivals;
use super::io::Io;
use crate::engine::{Frames, Message};
use crate::upstream::gauge::Gauge;
use crate::upstream::hashing::Slot;
use crate::upstream::spool::Lease;

/// A batch grows to about this size. At most so much is held twice while a server is slow.
const BATCH_SIZE: usize = 256 << 10;

/// The default one has no charge: a handler that owns it reports [`Self::memory`] to its channel.
#[derive(Default)]
pub struct FrameQueue {
    /// Older than `open`, and no longer appended to.
    sealed: VecDeque<Batch>,
    sealed_size: usize,
    sealed_count: usize,
    open: Batch,
    charge: Option<Charge>,
    arrivals: Option<Box<Arrivals>>,
}

impl FrameQueue {
    /// A queue that [`Self::publish`] counts in `gauge`, and against `buffer_limit`.
    pub(super) fn charged_to(gauge: &Arc<Gauge>) -> Self {
        Self { charge: Some(Charge::new(gauge)), ..Self::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.sealed.is_empty()
    }

    /// The bytes, and a fixed overhead for each frame.
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.sealed_size + self.open.size()
    }

    /// The size and the bookkeeping, so that tiny batches are not free.
    pub fn memory(&self) -> usize {
        self.size() + self.sealed.len() * size_of::<Batch>()
    }

    pub(super) fn count(&self) -> usize {
        self.sealed_count + self.open.count()
    }

    pub(super) fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.sealed.iter().chain([&self.open]).filter(|batch| !batch.is_empty())
    }

    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        self.batches().map(Batch::message)
    }

    /// Appends a copy that takes no more memory than it needs.
    pub fn push_message(&mut self, message: Message<'_>) {
        self.push_back(Batch::copy_of(message));
    }

    /// Appends frames as they are, and remembers their client.
    pub(super) fn push_frames(&mut self, mut frames: Frames<'_>, origin: Slot) {
        self.expect(Content::Frames(frames.framing));
        // More such frames will follow, and a batch that grew in steps would be copied at each.
        let is_bulk = size_of_frames(frames) >= BATCH_SIZE / 4;
        // A large read is cut up, since batches of one size can use each other's memory.
        while let Some(first) = frames.spans.first() {
            if is_bulk && self.open.is_empty() {
                self.open.reserve(BATCH_SIZE);
            }
            let end = first.wire().start + BATCH_SIZE.saturating_sub(self.open.wire().len());
            let fitting = frames.spans.partition_point(|span| span.wire().end <= end);
            if fitting == 0 && !self.open.is_empty() {
                // Growing the batch for this frame would copy it, and leave capacity that no limit counts.
                self.seal();
                continue;
            }
            let count = fitting.max(1);
            self.open.extend_runs(Frames { spans: &frames.spans[..count], ..frames });
            self.open.set_origin(origin);
            self.seal_if_large();
            frames = frames.starting_at(count);
        }
    }

    /// Says what will be appended to [`Self::tail`] from now on.
    pub(super) fn expect(&mut self, content: Content) {
        if self.open.content() != content {
            self.seal();
            self.open = Batch::new(content);
        }
    }

    /// The batch that new frames are appended to.
    #[inline(always)]
    pub(super) fn tail(&mut self) -> &mut Batch {
        &mut self.open
    }

    pub(super) fn push_back(&mut self, batch: Batch) {
        self.seal();
        if !batch.is_empty() {
            self.add_to_totals(&batch);
            self.sealed.push_back(batch);
        }
    }

    /// Returns a place for [`Self::lease_from`]. No later frame joins a batch that lies before it.
    pub(super) fn mark(&mut self) -> usize {
        self.seal();
        self.sealed.len()
    }

    /// Gives `lease` to the frames that were added since `mark`.
    pub(super) fn lease_from(&mut self, mark: usize, lease: &Arc<Lease>) {
        self.seal();
        self.sealed.range_mut(mark..).for_each(|batch| batch.set_lease(Some(lease)));
    }

    pub(super) fn push_front(&mut self, batch: Batch) {
        self.add_to_totals(&batch);
        self.sealed.push_front(batch);
    }

    pub(super) fn pop(&mut self) -> Option<Batch> {
        if self.sealed.is_empty() {
            self.seal();
        }
        let batch = self.sealed.pop_front()?;
        self.sealed_size -= batch.size();
        self.sealed_count -= batch.count();
        Some(batch)
    }

    /// Offers the batches in order, until `take` leaves some frames. It says how many it took.
    pub(super) fn offer(&mut self, mut take: impl FnMut(&Batch) -> usize) {
        while let Some(mut batch) = self.pop() {
            batch.consume(take(&batch));
            if batch.count() > 0 {
                return self.push_front(batch);
            }
        }
    }

    /// Removes the batches that `is_wanted` picks, in order. The others stay in order too.
    pub(super) fn extract(&mut self, is_wanted: impl Fn(&Batch) -> bool) -> Vec<Batch> {
        let (wanted, kept): (Vec<_>, Vec<_>) =
            std::iter::from_fn(|| self.pop()).partition(is_wanted);
        kept.into_iter().for_each(|batch| self.push_back(batch));
        wanted
    }

    /// Removes its first frames, at most so many.
    pub(super) fn take_front(&mut self, mut frames: usize) -> Self {
        let mut front = Self::default();
        while frames > 0
            && let Some(mut batch) = self.pop()
        {
            if batch.count() > frames {
                front.push_back(batch.split_off_front(frames));
                self.push_front(batch);
                break;
            }
            frames -= batch.count();
            front.push_back(batch);
        }
        front
    }

    /// Puts back what is left of [`Self::take_front`].
    pub(super) fn restore_front(&mut self, mut front: Self) {
        front.extract(|_| true).into_iter().rev().for_each(|batch| self.push_front(batch));
    }

    /// Discards everything, and says how many frames that was.
    #[must_use]
    pub(super) fn clear(&mut self) -> usize {
        std::iter::from_fn(|| self.pop()).map(|batch| batch.count()).sum()
    }

    /// Drops the frames that `limit` bytes have come after, on any worker, while the queues of its
    /// gauge hold more than that. Unless it `may_grow`, what they held before is the limit. Says how
    /// many frames it dropped. Call it after each addition.
    #[must_use]
    pub(super) fn evict(&mut self, io: &mut impl Io, limit: usize, may_grow: bool) -> usize {
        let size = self.size();
        let (Some(charge), arrivals) = (&self.charge, &mut self.arrivals) else { return 0 };
        if size == 0 {
            *arrivals = None;
            return 0;
        }
        let mut excess =
            arrivals.get_or_insert_default().excess(charge.gauge(), size, limit, may_grow);
        let before = self.count();
        while excess > 0
            && let Some(mut batch) = self.pop()
        {
            let Some(rest) = excess.checked_sub(batch.size()) else {
                batch.shrink_by(excess);
                self.push_front(batch);
                break;
            };
            excess = rest;
            batch.recycle();
        }
        let size = self.size();
        self.arrivals.iter_mut().for_each(|arrivals| arrivals.note_size(size));
        self.publish(io);
        before - self.count()
    }

    #[inline]
    pub(super) fn seal_if_large(&mut self) {
        if self.open.size() >= BATCH_SIZE {
            self.seal();
        }
    }

    /// Whether a batch has been completed, and waits.
    #[inline]
    pub(super) fn has_sealed(&self) -> bool {
        !self.sealed.is_empty()
    }

    /// Brings its charge up to date. That costs shared writes, so it is not done for each frame.
    #[inline]
    pub(super) fn publish(&mut self, io: &mut impl Io) {
        let (size, count) = (self.size(), self.count());
        if let Some(charge) = &mut self.charge {
            charge.update(io, size, count, size);
        }
    }

    fn seal(&mut self) {
        if !self.open.is_empty() {
            let fresh = Batch::new(self.open.content());
            let full = std::mem::replace(&mut self.open, fresh);
            self.add_to_totals(&full);
            self.sealed.push_back(full);
        }
    }

    fn add_to_totals(&mut self, batch: &Batch) {
        self.sealed_size += batch.size();
        self.sealed_count += batch.count();
    }
}
