//! Limits the rate of warnings from each call site, so that one fault on many connections cannot
//! flood the log. It takes no lock, because all loops use it when they are busiest.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::queue::NOTICE_TARGET;

const BURST: u64 = 20;
/// The time between lines once the burst is used up.
const INTERVAL_MILLIS: u64 = 500;
/// Well above the number of call sites that warn. It is prime, because the hashed addresses are
/// aligned.
const SITES: usize = 509;
/// These targets are not limited, because the operator asked for every line of them.
const EXEMPT_TARGETS: [&str; 3] = ["access", "traffic", NOTICE_TARGET];

#[derive(Clone)]
pub(super) struct RateLimit {
    start: Instant,
    /// A hash table with linear probing. Entries are never removed.
    sites: Arc<[Site]>,
}

#[derive(Default)]
struct Site {
    metadata: OnceLock<&'static Metadata<'static>>,
    /// When the site will have its whole burst again, in milliseconds since the start.
    refilled_at: AtomicU64,
    suppressed: AtomicU64,
    reported: AtomicU64,
}

impl RateLimit {
    pub fn new() -> Self {
        Self { start: Instant::now(), sites: (0..SITES).map(|_| Site::default()).collect() }
    }

    pub fn suppressed(&self) -> u64 {
        self.sites.iter().map(|site| site.suppressed.load(Relaxed)).sum()
    }

    /// The sites that had lines suppressed since the last call, and how many. For one thread only.
    pub fn take_unreported(&self) -> impl Iterator<Item = (&'static Metadata<'static>, u64)> {
        self.sites.iter().filter_map(|site| {
            let metadata = *site.metadata.get()?;
            let suppressed = site.suppressed.load(Relaxed);
            let lines = suppressed - site.reported.swap(suppressed, Relaxed);
            (lines > 0).then_some((metadata, lines))
        })
    }

    fn site(&self, metadata: &'static Metadata<'static>) -> Option<&Site> {
        let (before, after) = self.sites.split_at(ptr::from_ref(metadata).addr() % SITES);
        let mut probed = after.iter().chain(before);
        probed.find(|site| ptr::eq(*site.metadata.get_or_init(|| metadata), metadata))
    }
}

impl Site {
    fn admit(&self, now: u64) -> bool {
        let spend = |refilled_at: u64| {
            let refilled_at = refilled_at.max(now) + INTERVAL_MILLIS;
            (refilled_at - now <= BURST * INTERVAL_MILLIS).then_some(refilled_at)
        };
        let admitted = self.refilled_at.fetch_update(Relaxed, Relaxed, spend).is_ok();
        if !admitted {
            self.suppressed.fetch_add(1, Relaxed);
        }
        admitted
    }
}

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() > Level::WARN || EXEMPT_TARGETS.contains(&metadata.target()) {
            return true;
        }
        self.site(metadata).is_none_or(|site| site.admit(self.start.elapsed().as_millis() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_then_the_rate_applies_and_a_pause_restores_the_burst() {
        let site = Site::default();
        let admitted = |now| (0..100).filter(|_| site.admit(now)).count();
        assert_eq!([0, 499, 500, 1500, 3_600_000].map(admitted), [20, 0, 1, 2, 20]);
        assert_eq!(site.suppressed.load(Relaxed), 500 - 43);
    }
}
