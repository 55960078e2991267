//! One link's recent failures: when it connects again, and whether requests should go elsewhere.

use std::time::{Duration, Instant};

/// Requests wait for the next connect, so that none is refused by a server that is back already.
const CONNECT_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_AVOIDANCE: Duration = Duration::from_secs(1);
/// For this long requests wait out an outage, which may be a restart. After it they fail quickly.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// A failure after so long without one is not part of the same outage, for all that is known.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Outage {
    failures: Option<Failures>,
    next_connect: Option<Instant>,
}

struct Failures {
    first: Instant,
    last: Instant,
    avoidance: Duration,
}

impl Outage {
    pub fn note_failure(&mut self, now: Instant) {
        let earlier = self.failures.take().filter(|earlier| now - earlier.last < FORGOTTEN_AFTER);
        let (first, avoidance) =
            earlier.map_or((now, CONNECT_PAUSE), |it| (it.first, 2 * it.avoidance));
        self.failures =
            Some(Failures { first, last: now, avoidance: avoidance.min(LONGEST_AVOIDANCE) });
        self.pause(now);
    }

    #[inline]
    pub fn end(&mut self) {
        self.failures = None;
    }

    /// Puts off the next connect.
    pub fn pause(&mut self, now: Instant) {
        self.next_connect = Some(now + CONNECT_PAUSE);
    }

    pub fn next_connect(&self) -> Option<Instant> {
        self.next_connect
    }

    #[inline]
    pub fn is_avoided(&self, now: Instant) -> bool {
        self.failures.as_ref().is_some_and(|it| now < it.last + it.avoidance)
    }

    pub fn may_be_brief(&self, now: Instant, timeout: Duration) -> bool {
        self.failures.as_ref().is_none_or(|it| now < it.first + GRACE_PERIOD.min(timeout))
    }
}
