//! When a sender is polled next. It asks its loop only for polls that are not arranged already.

use std::time::Instant;

use super::io::{Io, SenderKey};

pub struct Wakeup {
    sender: SenderKey,
    is_due_soon: bool,
    /// The earliest timer that is known to be set.
    timer: Option<Instant>,
}

impl Wakeup {
    pub fn new(sender: SenderKey) -> Self {
        Self { sender, is_due_soon: false, timer: None }
    }

    pub fn sender(&self) -> SenderKey {
        self.sender
    }

    pub fn is_due_soon(&self) -> bool {
        self.is_due_soon
    }

    /// At the end of this turn.
    #[inline]
    pub fn soon(&mut self, io: &mut impl Io) {
        if !std::mem::replace(&mut self.is_due_soon, true) {
            io.poll_soon(self.sender);
        }
    }

    pub fn at(&mut self, io: &mut impl Io, deadline: Instant) {
        if self.timer.is_none_or(|timer| deadline < timer) {
            self.timer = Some(deadline);
            io.poll_at(self.sender, deadline);
        }
    }

    pub fn note_polled(&mut self, now: Instant) {
        self.is_due_soon = false;
        self.timer.take_if(|timer| *timer <= now);
    }
}
