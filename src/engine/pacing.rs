//! Limits on a stream's rate. They sit at the socket, so that backpressure and closing need no special case.

use std::time::{Duration, Instant};

use super::channel::{Channel, ChannelId};
use super::event_loop::EventLoop;
use super::flow::Pause;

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

/// One direction's pace.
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
        // A tenth of a second's worth: smooth enough for a user, and few wake-ups.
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
pub(super) enum Direction {
    Read,
    Write,
}

#[derive(Default)]
pub(super) struct Pacer([Option<Pace>; 2]);

impl Channel {
    /// Limits a stream to so many bytes a second each way. Of two limits, the lower holds.
    pub fn set_pace(&mut self, read: Option<usize>, write: Option<usize>, now: Instant) {
        let Pacer(paces) = self.extras().pacer.get_or_insert_default();
        for (pace, rate) in paces.iter_mut().zip([read, write]) {
            if let Some(rate) = rate
                && pace.as_ref().is_none_or(|pace| pace.bucket.per_second > rate as f64)
            {
                *pace = Some(Pace::new(rate, now));
            }
        }
    }
}

impl EventLoop {
    #[inline]
    fn pace(&mut self, id: ChannelId, direction: Direction) -> Option<&mut Pace> {
        self.channels.get_mut(id)?.extras.as_mut()?.pacer.as_mut()?.0[direction as usize].as_mut()
    }

    /// How much of `wanted` may move now. At 0, a timer carries on later.
    pub(super) fn paced(&mut self, id: ChannelId, direction: Direction, wanted: usize) -> usize {
        let now = self.now();
        match self.pace(id, direction).map_or(Grant::Bytes(wanted), |pace| pace.grant(wanted, now))
        {
            Grant::Bytes(bytes) => return bytes,
            Grant::AlreadyWaiting => {}
            Grant::WaitFor(wait) => {
                self.schedule(wait, move |event_loop| event_loop.end_wait(id, direction));
            }
        }
        if direction == Direction::Read {
            self.pause(id, Pause::PACING);
        }
        0
    }

    pub(super) fn spend_pace(&mut self, id: ChannelId, direction: Direction, bytes: usize) {
        if let Some(pace) = self.pace(id, direction) {
            pace.bucket.spend(bytes);
        }
    }

    fn end_wait(&mut self, id: ChannelId, direction: Direction) {
        let Some(pace) = self.pace(id, direction) else { return };
        pace.is_waiting = false;
        match direction {
            Direction::Read => self.resume(id, Pause::PACING),
            Direction::Write => self.mark_dirty(id),
        }
    }
}
