//! How much is queued somewhere, summed over all workers.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub struct Gauge {
    bytes: AtomicUsize,
    frames: AtomicUsize,
    /// The bytes that have ever been added. Only `drop_oldest` counts them.
    arrivals: AtomicU64,
}

impl Gauge {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn frames(&self) -> usize {
        self.frames.load(Relaxed)
    }

    /// Returns the new count.
    pub(super) fn count_arrival(&self, bytes: usize) -> u64 {
        match bytes as u64 {
            0 => self.arrivals.load(Relaxed),
            bytes => self.arrivals.fetch_add(bytes, Relaxed) + bytes,
        }
    }

    /// Replaces one holder's part. Both are given as bytes and frames.
    pub(super) fn replace(&self, before: (usize, usize), after: (usize, usize)) {
        self.bytes.fetch_add(after.0.wrapping_sub(before.0), Relaxed);
        self.frames.fetch_add(after.1.wrapping_sub(before.1), Relaxed);
    }
}
