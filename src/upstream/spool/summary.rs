//! The first sector of a segment. It says which frames have left the spool, and it spares a start
//! from reading the records. Losing it costs only duplicates.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::record::checksum;

/// One sector, which a disk writes whole or not at all.
pub const SUMMARY: usize = 512;
/// So many fit. The frames of any further ones would be sent again after a crash.
const STORED_RUNS: usize = 24;

/// Frames that have left the spool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub frames: Range<u64>,
    /// The offset of the record that follows them.
    pub end: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The offset after the last record.
    pub end: u64,
    /// The frames of all the records.
    pub frames: u64,
    /// When the frames that were read last were spooled, or else the first.
    pub time: u64,
    /// In order, and apart from each other.
    released: Vec<Run>,
}

impl Summary {
    pub fn new(time: u64) -> Self {
        Self { end: SUMMARY as u64, frames: 0, time, released: Vec::new() }
    }

    pub fn encode(&self, salt: u64) -> [u8; SUMMARY] {
        let released = self.released.iter().take(STORED_RUNS).cloned().collect();
        let mut sector = [0; SUMMARY];
        let (sum, body) = sector.split_at_mut(8);
        if postcard::to_slice(&Self { released, ..*self }, body).is_ok() {
            sum.copy_from_slice(&checksum(body, salt).to_le_bytes());
        }
        sector
    }

    pub fn decode(sector: &[u8; SUMMARY], salt: u64) -> Option<Self> {
        let (sum, body) = sector.split_first_chunk()?;
        let summary: Self = (u64::from_le_bytes(*sum) == checksum(body, salt))
            .then(|| postcard::from_bytes(body).ok())??;
        let bounds = summary.released.iter().flat_map(|run| [run.frames.start, run.frames.end]);
        let is_sound = bounds.chain([summary.frames, u32::MAX.into()]).is_sorted();
        (is_sound && summary.end >> 32 == 0).then_some(summary)
    }

    /// How many of these frames are still in the spool.
    pub fn kept(&self, frames: Range<u64>) -> u64 {
        let overlap = |run: &Run| {
            run.frames.end.min(frames.end).saturating_sub(run.frames.start.max(frames.start))
        };
        frames.end.saturating_sub(frames.start) - self.released.iter().map(overlap).sum::<u64>()
    }

    pub fn run_with(&self, frame: u64) -> Option<&Run> {
        self.released.iter().find(|run| run.frames.contains(&frame))
    }

    pub fn release(&mut self, mut run: Run) {
        let first = self.released.partition_point(|it| it.frames.end < run.frames.start);
        let last = self.released.partition_point(|it| it.frames.start <= run.frames.end);
        for other in self.released.drain(first..last) {
            run.frames.start = run.frames.start.min(other.frames.start);
            (run.frames.end, run.end) =
                (run.frames.end, run.end).max((other.frames.end, other.end));
        }
        self.released.insert(first, run);
    }
}
