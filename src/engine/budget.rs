//! The process-wide limit on payload held in memory.

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::channel::buffers::DEFAULT_MAX_READ;
use super::channel::flow::Pause;
use super::channel::{Channel, ChannelId};
use super::event_loop::EventLoop;

/// A loop keeps smaller changes to itself until its turn ends, by when most have cancelled out.
const PUBLISH_STEP: usize = 256 << 10;
const RECHECK: Duration = Duration::from_millis(10);
/// What a channel that holds nothing may read past the limit, so that healthy clients are still served.
const MIN_READ: usize = 2 << 10;

pub struct Budget {
    limit: AtomicUsize,
    used: AtomicIsize,
    on_pressure: Box<dyn Fn() + Send + Sync>,
}

impl Budget {
    /// Loops call `on_pressure` again and again while they hold producers back. It must not block.
    pub fn new(limit: usize, on_pressure: impl Fn() + Send + Sync + 'static) -> Self {
        Self { limit: limit.into(), used: 0.into(), on_pressure: Box::new(on_pressure) }
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        // Silent holders are never paused, so no loop would notice.
        if self.used() > limit {
            (self.on_pressure)();
        }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed).max(0).unsigned_abs()
    }
}

impl EventLoop {
    /// Records that something on this loop now holds `after` bytes where it held `before`.
    #[inline]
    pub fn charge(&mut self, before: usize, after: usize) {
        self.unpublished += after as isize - before as isize;
        if self.unpublished.unsigned_abs() >= PUBLISH_STEP {
            self.publish_charges();
        }
    }

    pub(super) fn publish_charges(&mut self) {
        let (change, budget) = (std::mem::take(&mut self.unpublished), &self.settings.budget);
        if change != 0 {
            budget.used.fetch_add(change, Relaxed);
            // A holder that backpressure has paused never asks to read.
            if change > 0 && budget.used() > budget.limit() {
                (budget.on_pressure)();
            }
        }
    }

    #[inline]
    pub fn is_over_budget(&self) -> bool {
        let budget = &self.settings.budget;
        budget.used().saturating_add_signed(self.unpublished) > budget.limit()
    }

    pub fn is_within_half_budget(&self) -> bool {
        self.settings.budget.used() <= self.settings.budget.limit() / 2
    }

    /// What closing this channel, and with it its partner, would free.
    pub fn held_by_pair(&self, id: ChannelId) -> usize {
        let Some(channel) = self.channel(id) else { return 0 };
        let partner = channel.partner.and_then(|partner| self.channel(partner));
        let with_capacity = |channel: &Channel| {
            channel.held() + channel.outbox.as_ref().map_or(0, |outbox| outbox.unused_capacity)
        };
        with_capacity(channel) + partner.map_or(0, with_capacity)
    }

    /// How much of `wanted` the channel may read now. At 0 it has been paused.
    #[inline]
    pub(super) fn affordable_read(&mut self, id: ChannelId, wanted: usize) -> usize {
        if !self.is_over_budget() {
            // Wide reads are a saving, for which a crowd of stalled clients must not be closed.
            let budget = &self.settings.budget;
            let is_tight =
                wanted > DEFAULT_MAX_READ && budget.used() + wanted > budget.limit() / 16;
            return if is_tight { DEFAULT_MAX_READ } else { wanted };
        }
        if self.held_by_pair(id) == 0 {
            // Those who hold the memory may be silent, and so never be paused.
            (self.settings.budget.on_pressure)();
            return wanted.min(MIN_READ);
        }
        self.pause(id, Pause::MEMORY);
        if self.paused_for_memory.is_empty() {
            self.schedule(RECHECK, Self::recheck_budget);
        }
        self.paused_for_memory.push(id);
        0
    }

    fn recheck_budget(&mut self) {
        let over = self.is_over_budget();
        for id in std::mem::take(&mut self.paused_for_memory) {
            if over && self.held_by_pair(id) > 0 {
                self.paused_for_memory.push(id);
            } else {
                self.resume(id, Pause::MEMORY);
            }
        }
        if !self.paused_for_memory.is_empty() {
            (self.settings.budget.on_pressure)();
            self.schedule(RECHECK, Self::recheck_budget);
        }
    }
}
