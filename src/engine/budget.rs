//! The process-wide limit on payload held in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::channel::buffers::DEFAULT_MAX_READ;
use super::channel::flow::Pause;
use super::channel::table::Channels;
use super::channel::{ChannelId, pair};
use super::event_loop::{EventLoop, LoopSettings};
use super::loop_core::LoopCore;

/// A loop publishes smaller changes only at the end of its turn, when most have cancelled out.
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
    /// Loops call `on_pressure` repeatedly while usage is over the limit. It must not block.
    pub fn new(limit: usize, on_pressure: impl Fn() + Send + Sync + 'static) -> Self {
        Self { limit: limit.into(), used: 0.into(), on_pressure: Box::new(on_pressure) }
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        // Report it here, because channels that hold memory without reading never make a loop check
        // the limit.
        if self.used() > limit {
            (self.on_pressure)();
        }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed).max(0).unsigned_abs()
    }
}

/// One loop's share of the [`Budget`].
pub(super) struct LocalBudget {
    settings: Arc<LoopSettings>,
    /// The change that has not been added to the shared total yet.
    unpublished: isize,
    /// Channels that the limit has paused.
    paused: Vec<ChannelId>,
}

impl LocalBudget {
    pub fn new(settings: Arc<LoopSettings>) -> Self {
        Self { settings, unpublished: 0, paused: Vec::new() }
    }

    #[inline]
    pub fn shared(&self) -> &Budget {
        &self.settings.budget
    }

    #[inline]
    pub fn charge(&mut self, before: usize, after: usize) {
        self.unpublished += after as isize - before as isize;
        if self.unpublished.unsigned_abs() >= PUBLISH_STEP {
            self.publish();
        }
    }

    pub fn publish(&mut self) {
        let (change, budget) = (std::mem::take(&mut self.unpublished), self.shared());
        if change != 0 {
            budget.used.fetch_add(change, Relaxed);
            // Report here too, because a channel that backpressure has paused never asks to read.
            if change > 0 && budget.used() > budget.limit() {
                (budget.on_pressure)();
            }
        }
    }

    #[inline]
    pub fn is_exceeded(&self) -> bool {
        self.shared().used().saturating_add_signed(self.unpublished) > self.shared().limit()
    }
}

/// How much of `wanted` the channel may read now. At 0 it has been paused.
#[inline]
pub(super) fn affordable_read(
    channels: &mut Channels,
    core: &mut LoopCore,
    id: ChannelId,
    wanted: usize,
) -> usize {
    let budget = core.budget.shared();
    if !core.budget.is_exceeded() {
        // Allow larger reads only while memory is plentiful. A stalled client keeps the rest of its
        // read, and an optimisation must not get clients closed.
        let is_tight = wanted > DEFAULT_MAX_READ && budget.used() + wanted > budget.limit() / 16;
        return if is_tight { DEFAULT_MAX_READ } else { wanted };
    }
    if pair::held(channels, id) == 0 {
        // Report the pressure, because the channels that hold the memory may never try to read.
        (budget.on_pressure)();
        return wanted.min(MIN_READ);
    }
    channels[id].paused |= Pause::MEMORY;
    if core.budget.paused.is_empty() {
        core.schedule(RECHECK, recheck);
    }
    core.budget.paused.push(id);
    0
}

/// Resumes the paused channels that hold nothing now, or all of them if the limit is met again.
fn recheck(event_loop: &mut EventLoop) {
    let over = event_loop.is_over_budget();
    for id in std::mem::take(&mut event_loop.core.budget.paused) {
        if over && pair::held(&event_loop.channels, id) > 0 {
            event_loop.core.budget.paused.push(id);
        } else {
            event_loop.resume(id, Pause::MEMORY);
        }
    }
    if !event_loop.core.budget.paused.is_empty() {
        (event_loop.core.budget.shared().on_pressure)();
        event_loop.schedule(RECHECK, recheck);
    }
}
