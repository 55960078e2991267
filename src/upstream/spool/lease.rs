//! Keeps frames in their file for as long as a copy of any of them is in memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use super::folder::{Folder, SegmentName};

/// Every batch with frames of one read holds its lease. A batch goes when its frames have been
/// acknowledged, counted as dropped, or synced to another file. The last to go releases the frames.
pub struct Lease {
    /// When the first of the frames was first spooled.
    pub time: u64,
    segment: SegmentName,
    is_kept: AtomicBool,
    release: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Lease {
    pub(super) fn new(
        segment: SegmentName,
        time: u64,
        release: impl FnOnce() + Send + Sync + 'static,
    ) -> Self {
        Self { time, segment, is_kept: false.into(), release: Some(Box::new(release)) }
    }

    /// False once the file has been evicted.
    pub(super) fn is_in(&self, folder: &Folder) -> bool {
        folder.path_of(self.segment).exists()
    }

    /// Leaves the frames in their file for the next start.
    pub(super) fn keep(&self) {
        self.is_kept.store(true, Relaxed);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A panic drops batches that were never sent.
        let is_due = !*self.is_kept.get_mut() && !thread::panicking();
        self.release.take().filter(|_| is_due).into_iter().for_each(|release| release());
    }
}
