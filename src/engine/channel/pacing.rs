//! Limits on a stream's rate. They apply at the socket, so that backpressure and closing need no
//! special case.

use std::time::{Duration, Instant};

use super::Channel;
use super::flow::Pause;
use crate::engine::loop_core::LoopCore;

pub struct TokenBucket {
    per_second: f64,
    capacity: f64,
    tokens: f64,
    filled: Instant,
}

impl TokenBucket {
    /// It starts full.
    pub fn new(per_second: f64, capacity: f64, now: Instant) -> Self {
        Self { per_second, capacity, tokens: capacity, filled: now }
    }

    pub fn available(&mut self, now: Instant) -> usize {
        let gained = now.saturating_duration_since(self.filled).as_secs_f64() * self.per_second;
        self.tokens = (self.tokens + gained).min(self.capacity);
        self.filled = self.filled.max(now);
        self.tokens as usize
    }

    pub fn spend(&mut self, tokens: usize) {
        self.tokens -= tokens as f64;
    }
}

/// The rate limit of one direction.
struct Pace {
    bucket: TokenBucket,
    is_waiting: bool,
}

enum Grant {
    Bytes(usize),
    WaitFor(Duration),
    AlreadyWaiting,
}

impl Pace {
    fn new(per_second: usize, now: Instant) -> Self {
        let per_second = per_second.max(1) as f64;
        // The bucket holds a tenth of a second of traffic, which looks smooth and needs few
        // wake-ups.
        Self {
            bucket: TokenBucket::new(per_second, (per_second / 10.0).max(2.0), now),
            is_waiting: false,
        }
    }

    fn grant(&mut self, wanted: usize, now: Instant) -> Grant {
        let available = self.bucket.available(now);
        let worthwhile = wanted.min(self.bucket.capacity as usize / 2);
        if available >= worthwhile {
            Grant::Bytes(available.min(wanted))
        } else if std::mem::replace(&mut self.is_waiting, true) {
            Grant::AlreadyWaiting
        } else {
            let wait = Duration::from_secs_f64(
                (worthwhile as f64 - self.bucket.tokens) / self.bucket.per_second,
            );
            Grant::WaitFor(wait.max(Duration::from_millis(1)))
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Direction {
    Read,
    Write,
}

#[derive(Default)]
pub(in crate::engine) struct Pacer([Option<Pace>; 2]);

impl Pacer {
    /// Adds a limit for each direction that has one, unless a lower limit is in force.
    pub fn limit(&mut self, read: Option<usize>, write: Option<usize>, now: Instant) {
        for (pace, rate) in self.0.iter_mut().zip([read, write]) {
            if let Some(rate) = rate
                && pace.as_ref().is_none_or(|pace| pace.bucket.per_second > rate as f64)
            {
                *pace = Some(Pace::new(rate, now));
            }
        }
    }
}

#[inline]
fn pace(channel: &mut Channel, direction: Direction) -> Option<&mut Pace> {
    channel.extras.as_mut()?.pacer.as_mut()?.0[direction as usize].as_mut()
}

/// How much of `wanted` may be transferred now. At 0, a timer resumes the transfer later.
pub(in crate::engine) fn allow(
    channel: &mut Channel,
    core: &mut LoopCore,
    direction: Direction,
    wanted: usize,
) -> usize {
    let Some(pace) = pace(channel, direction) else { return wanted };
    match pace.grant(wanted, core.now) {
        Grant::Bytes(bytes) => return bytes,
        Grant::AlreadyWaiting => {}
        Grant::WaitFor(wait) => {
            let id = channel.id;
            core.schedule(wait, move |event_loop| {
                if let Some(channel) = event_loop.channels.get_mut(id) {
                    end_wait(channel, &mut event_loop.core, direction);
                }
            });
        }
    }
    if direction == Direction::Read {
        channel.paused |= Pause::PACING;
    }
    0
}

#[inline]
pub(in crate::engine) fn spend(channel: &mut Channel, direction: Direction, bytes: usize) {
    if let Some(pace) = pace(channel, direction) {
        pace.bucket.spend(bytes);
    }
}

fn end_wait(channel: &mut Channel, core: &mut LoopCore, direction: Direction) {
    let Some(pace) = pace(channel, direction) else { return };
    pace.is_waiting = false;
    match direction {
        Direction::Read => channel.resume(core, Pause::PACING),
        Direction::Write => channel.mark_dirty(core),
    }
}
