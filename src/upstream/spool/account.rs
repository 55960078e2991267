//! Counts, for an upstream, the frames that a spool finds and those that it loses.

use std::sync::Arc;

use crate::stats::{Counters, Dropped, Stat};

#[derive(Clone)]
pub struct Account {
    pub upstream: String,
    pub counters: Arc<Counters>,
}

impl Account {
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.counters, &other.counters)
    }

    /// They count as received, so that received = written + queued + dropped holds after a restart.
    pub(super) fn count_recovered(&self, frames: u64) {
        self.counters.add(Stat::FramesReceived, frames as usize);
        self.counters.add(Stat::FramesRecovered, frames as usize);
    }

    /// The frames have left this upstream whole, so it counts them as written.
    pub(super) fn hand_over(&self, to: &Self, frames: u64) {
        to.count_recovered(frames);
        self.counters.add(Stat::FramesWritten, frames as usize);
    }

    pub(super) fn count_dropped(&self, reason: Dropped, frames: u64) {
        if frames > 0 {
            self.counters.add(reason, frames as usize);
            tracing::warn!(upstream = self.upstream, frames, %reason, "spooled frames dropped");
        }
    }

    pub(super) fn count_damage(&self, damage: Damage) {
        let (upstream, Damage { file, frames, bytes }) = (&self.upstream, damage);
        self.counters.add(Dropped::Corrupt, frames as usize);
        self.counters.add(Stat::DamagedBytes, bytes as usize);
        tracing::error!(upstream, file, frames, bytes, "skipped a damaged part of the spool");
    }

    pub(super) fn count_torn_tail(&self, Damage { file, bytes, .. }: Damage) {
        self.counters.add(Stat::DamagedBytes, bytes as usize);
        tracing::warn!(upstream = self.upstream, file, bytes, "cut a torn tail off a spool file");
    }
}

/// A part of a file that cannot be read.
#[derive(Debug)]
pub struct Damage {
    pub file: String,
    /// 0 if nothing tells how many it held.
    pub frames: u64,
    pub bytes: u64,
}
