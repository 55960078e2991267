//! A short wait before a loop polls, so that one turn serves many small requests. Waking up and making
//! a system call for each costs several times what the request itself does.

use std::time::{Duration, Instant};

use super::channel::Channel;
use super::pipeline::message::PairsFrames;

/// The kernel's timer slack makes it about 0.1 ms.
const WAIT: Duration = Duration::from_micros(40);
/// Other traffic has not asked for it, so the loop does not wait for this long after it has seen any.
const HOLD_OFF: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Coalescing {
    is_wanted: bool,
    /// Whether the turn before this one wanted it. Only then are channels looked at.
    was_wanted: bool,
    held_off_until: Option<Instant>,
}

impl Coalescing {
    #[inline]
    pub fn want(&mut self) {
        self.is_wanted = true;
    }

    #[inline]
    pub fn note_served(&mut self, channel: &Channel, now: Instant) {
        let is_neutral = || channel.is_listening() || channel.is_background();
        if self.was_wanted && channel.attribute::<PairsFrames>().is_none() && !is_neutral() {
            self.held_off_until = Some(now + HOLD_OFF);
        }
    }

    /// Ends a turn, and returns how long to wait if the loop has nothing else to do.
    #[inline]
    pub fn end_turn(&mut self, now: Instant) -> Option<Duration> {
        self.was_wanted = std::mem::take(&mut self.is_wanted);
        (self.was_wanted && self.held_off_until.is_none_or(|until| until <= now)).then_some(WAIT)
    }
}
