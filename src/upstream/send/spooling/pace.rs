//! How fast a backlog drains to UDP servers, which cannot say how much they can take.

use std::time::{Duration, Instant};

/// A backlog shrinks by one frame in this time, which is 10,000 a second.
const FRAME_TIME: Duration = Duration::from_micros(100);
/// Fewer than a default receive buffer holds.
const MOST_SAVED: u64 = 100;
/// Frames that came during a longer gap, such as an outage, must not go all at once.
const LONGEST_GAP: Duration = Duration::from_millis(50);

/// Each new frame lets one more go, so that a backlog ends however busy the clients are.
#[derive(Default)]
pub struct Pace {
    /// When frames last went, and the sender's count of arrivals then.
    last: Option<(Instant, u64)>,
}

impl Pace {
    pub const INTERVAL: Duration = Duration::from_millis(5);

    /// How many frames may go now.
    pub fn take(&mut self, now: Instant, arrivals: u64) -> usize {
        let (then, before) = *self.last.get_or_insert((now, arrivals));
        let saved = ((now - then).as_micros() / FRAME_TIME.as_micros()) as u64;
        // Time that has not yet earned a frame is kept.
        let time = if saved < MOST_SAVED { then + FRAME_TIME * saved as u32 } else { now };
        self.last = Some((time, arrivals));
        let new = if now - then <= LONGEST_GAP { arrivals - before } else { 0 };
        (saved.min(MOST_SAVED) + new) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_go_at_the_rate_and_one_more_for_each_new_one() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let at = |micros| start + Duration::from_micros(micros);
        assert_eq!((0..=20_000).map(|step| pace.take(at(step * 50), 0)).sum::<usize>(), 10_000);
        assert_eq!(pace.take(at(1_000_000), 70), 70);
        assert_eq!(pace.take(at(9_000_000), 5000), 100);
    }
}
