//! When a spool's files are synced.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::folder::Folder;
use super::lease::Lease;

/// So much is synced at once, so that a sync ends within its time.
const MOST_UNSYNCED: u64 = 64 << 20;
/// Frames that have moved to another file take space twice until the sync.
const MOVE_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Syncer {
    unsynced_since: Option<Instant>,
    unsynced: u64,
    /// Of frames that were read and have been written again.
    leases: Vec<Arc<Lease>>,
}

impl Syncer {
    pub fn note_written(&mut self, bytes: u64, leases: Vec<Arc<Lease>>) {
        self.unsynced += bytes;
        self.leases.extend(leases);
    }

    /// A sync begins after half of `sync`. The rest is for gathering the frames, and for the disk.
    pub fn deadline(&mut self, folder: &Folder, sync: Duration, now: Instant) -> Option<Instant> {
        let delay = match self.leases.is_empty() {
            true if folder.is_synced() => return None,
            _ if self.unsynced >= MOST_UNSYNCED => Duration::ZERO,
            true => sync / 2,
            false => MOVE_DELAY.min(sync / 2),
        };
        Some(*self.unsynced_since.get_or_insert(now) + delay)
    }

    pub fn sync(&mut self, folder: &mut Folder) -> io::Result<()> {
        let leases = std::mem::take(&mut self.leases);
        // The kernel may forget what it has failed to write, so a later success proves nothing.
        folder.sync().inspect_err(|_| leases.iter().for_each(|lease| lease.keep()))?;
        *self = Self::default();
        Ok(())
    }
}
