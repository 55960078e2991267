//! How long a sender with a spool goes on at shutdown, or once its upstream has been removed.

use std::time::{Duration, Instant};

/// Servers that keep up get all their frames in this time, so that none is left for the next start.
const FLUSH: Duration = Duration::from_millis(500);
/// Frames that are acknowledged by then are not sent twice.
const END: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Sending,
    /// It begins no write, and waits for acknowledgements.
    Settling,
    /// What it holds goes to the spool.
    Over,
}

pub struct Departure(pub Instant);

impl Departure {
    pub fn stage(&self, now: Instant) -> Stage {
        match now.duration_since(self.0) {
            elapsed if elapsed < FLUSH => Stage::Sending,
            elapsed if elapsed < END => Stage::Settling,
            _ => Stage::Over,
        }
    }

    /// After the end, it looks now and then whether the spool can take its frames by now.
    pub fn deadline(&self, now: Instant) -> Instant {
        [FLUSH, END].map(|it| self.0 + it).into_iter().find(|&it| it > now).unwrap_or(now + FLUSH)
    }
}
