//! One-shot and periodic timers, on the loop's cached clock.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use slab::Slab;

use super::channel::{ChannelId, deadline};
use super::event_loop::EventLoop;
use super::loop_core::Task;
use super::pipeline::dispatch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimerId {
    slot: u32,
    generation: NonZeroU32,
}

#[derive(Clone, Copy, Debug)]
pub enum Repeat {
    /// Measured from the last deadline. Runs that were missed are skipped.
    FixedRate(Duration),
    /// Measured from the last run.
    FixedDelay(Duration),
}

type PeriodicTask = Box<dyn FnMut(&mut EventLoop) -> ControlFlow<()>>;

pub(super) enum Action {
    /// The timer of one of the channel's handlers.
    Handler(ChannelId),
    /// The channel's own deadline: to connect, to make progress or to finish closing.
    Deadline(ChannelId),
    Once(Task),
    Periodic(Repeat, PeriodicTask),
}

struct Timer {
    deadline: Instant,
    generation: NonZeroU32,
    action: Action,
}

/// It uses an ordered set rather than a heap, so that cancelling a timer frees its entry.
#[derive(Default)]
pub(super) struct Timers {
    slots: Slab<Timer>,
    order: BTreeSet<(Instant, u32)>,
    generation: u32,
}

impl Timers {
    pub fn insert(&mut self, deadline: Instant, action: Action) -> TimerId {
        let generation =
            NonZeroU32::new(self.generation.wrapping_add(1)).unwrap_or(NonZeroU32::MIN);
        self.generation = generation.get();
        let slot = self.slots.insert(Timer { deadline, generation, action }) as u32;
        self.order.insert((deadline, slot));
        TimerId { slot, generation }
    }

    /// Does nothing for a timer that has run.
    pub fn cancel(&mut self, id: TimerId) {
        if self.slots.get(id.slot as usize).is_some_and(|timer| timer.generation == id.generation) {
            let timer = self.slots.remove(id.slot as usize);
            self.order.remove(&(timer.deadline, id.slot));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.order.first().map(|&(deadline, _)| deadline)
    }

    fn pop_due(&mut self, now: Instant) -> Option<(TimerId, Timer)> {
        self.next_deadline().filter(|&deadline| deadline <= now)?;
        let (_, slot) = self.order.pop_first()?;
        let timer = self.slots.remove(slot as usize);
        Some((TimerId { slot, generation: timer.generation }, timer))
    }
}

/// Runs the earliest timer if it is due, and returns whether it ran.
pub(super) fn run_due(event_loop: &mut EventLoop) -> bool {
    let now = event_loop.now();
    let Some((id, timer)) = event_loop.core.timers.pop_due(now) else { return false };
    match timer.action {
        Action::Handler(channel) => dispatch::fire_timer(event_loop, channel, id),
        Action::Deadline(channel) => deadline::check(event_loop, channel),
        Action::Once(task) => dispatch::run_task(event_loop, task),
        Action::Periodic(repeat, mut task) => {
            let mut flow = ControlFlow::Continue(());
            dispatch::run_task(event_loop, |event_loop| flow = task(event_loop));
            let next = match repeat {
                Repeat::FixedRate(period) if timer.deadline + period > now => {
                    timer.deadline + period
                }
                Repeat::FixedRate(period) | Repeat::FixedDelay(period) => now + period,
            };
            if flow.is_continue() {
                event_loop.core.timers.insert(next, Action::Periodic(repeat, task));
            }
        }
    }
    true
}
