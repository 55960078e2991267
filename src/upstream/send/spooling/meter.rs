//! Whether a pool's servers are so fast that a full queue is only a burst.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(50);
/// In one window, which makes about 80 MB a second. A disk would be little faster, and far dearer.
const FAST: u64 = 4 << 20;

#[derive(Default)]
pub struct Meter {
    /// When the present window began, and the bytes that had been written by then.
    start: Option<(Instant, u64)>,
    was_fast: bool,
}

impl Meter {
    /// `written` gives the bytes that the servers have taken so far.
    #[inline]
    pub fn advance(&mut self, now: Instant, written: impl FnOnce() -> u64) {
        if self.start.is_none_or(|(start, _)| now >= start + WINDOW) {
            let written = written();
            self.was_fast = self.start.is_some_and(|(start, before)| {
                written.saturating_sub(before) as f64
                    >= FAST as f64 * (now - start).div_duration_f64(WINDOW)
            });
            self.start = Some((now, written));
        }
    }

    /// Call [`Self::advance`] first.
    pub fn is_fast(&self, written: u64) -> bool {
        self.was_fast
            || self.start.is_some_and(|(_, before)| written.saturating_sub(before) >= FAST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_fast_only_while_they_take_much() {
        let (mut meter, start) = (Meter::default(), Instant::now());
        let steps = [(0, 0), (10, 3), (20, 5), (50, 6), (99, 6), (100, 7), (1000, 30), (1050, 35)];
        let is_fast = steps.map(|(millis, mib)| {
            meter.advance(start + Duration::from_millis(millis), || mib << 20);
            meter.is_fast(mib << 20)
        });
        assert_eq!(is_fast, [false, false, true, true, true, false, false, true]);
    }
}
