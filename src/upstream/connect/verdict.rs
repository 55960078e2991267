//! How long a connect waits to hear whether a server accepts our certificate.
//!
//! In TLS 1.3 a refusal comes after our handshake has ended. Most servers that accept send session
//! tickets at once, but some send nothing.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

const USUAL: Duration = Duration::from_millis(250);

/// What one server did last.
#[derive(Default)]
pub struct VerdictWait(AtomicU8);

const WAS_SILENT: u8 = 1;
const REFUSED_LATE: u8 = 2;

impl VerdictWait {
    /// `timeout` is that of the whole connect.
    pub fn length(&self, is_for_client: bool, timeout: Duration) -> Duration {
        match self.0.load(Relaxed) {
            // Every client would pay for it.
            WAS_SILENT if is_for_client => Duration::ZERO,
            REFUSED_LATE => timeout / 2,
            _ => USUAL.min(timeout / 4),
        }
    }

    pub fn note_silence(&self) {
        self.0.store(WAS_SILENT, Relaxed);
    }

    pub fn note_late_refusal(&self) {
        self.0.store(REFUSED_LATE, Relaxed);
    }
}
