//! Formatted lines on their way to the writer. A line that does not fit is lost, and counted.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use tracing::Metadata;
use tracing_subscriber::fmt::MakeWriter;

/// The target of the notices about lost and suppressed lines.
pub(super) const NOTICE_TARGET: &str = "log";
const MAX_BYTES: usize = 8 << 20;
/// A line counts as at least this long, which also bounds the queue to 32,768 lines.
const MIN_LINE_COST: usize = 256;
/// Extra room for notices, so that a flood cannot also drop the notice that reports it.
const NOTICE_HEADROOM: usize = 64 << 10;

pub(super) enum Entry {
    Line(Vec<u8>),
    /// Asks for the pending notices, and then a `Flushed` behind them.
    Flush(Sender<()>),
    Flushed(Sender<()>),
}

#[derive(Clone)]
pub(super) struct Queue {
    /// Unbounded, and limited by `cost`: a bounded channel would take all its memory at once.
    entries: Sender<Entry>,
    cost: Arc<AtomicUsize>,
    lost: Arc<AtomicU64>,
}

impl Queue {
    pub fn new() -> (Self, Receiver<Entry>) {
        let (entries, receiver) = mpsc::channel();
        (Self { entries, cost: Arc::default(), lost: Arc::default() }, receiver)
    }

    pub fn send(&self, entry: Entry) {
        // The writer lives as long as the process.
        let _ = self.entries.send(entry);
    }

    /// Frees the queue space of a line that the writer has taken.
    pub fn release(&self, line: &[u8]) {
        self.cost.fetch_sub(cost(line), Relaxed);
    }

    pub fn count_lost(&self, lines: usize) {
        self.lost.fetch_add(lines as u64, Relaxed);
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    pub fn flush(&self, timeout: Duration) {
        let (done, wait) = mpsc::channel();
        self.send(Entry::Flush(done));
        let _ = wait.recv_timeout(timeout);
    }
}

fn cost(line: &[u8]) -> usize {
    line.len().max(MIN_LINE_COST)
}

impl<'a> MakeWriter<'a> for Queue {
    type Writer = LineWriter<'a>;

    fn make_writer(&'a self) -> LineWriter<'a> {
        LineWriter { queue: self, limit: MAX_BYTES }
    }

    fn make_writer_for(&'a self, metadata: &Metadata<'_>) -> LineWriter<'a> {
        match metadata.target() {
            NOTICE_TARGET => LineWriter { queue: self, limit: MAX_BYTES + NOTICE_HEADROOM },
            _ => self.make_writer(),
        }
    }
}

pub(super) struct LineWriter<'a> {
    queue: &'a Queue,
    limit: usize,
}

impl io::Write for LineWriter<'_> {
    /// The formatter hands over each event in one call.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let reserve = |held: usize| Some(held + cost(line)).filter(|&held| held <= self.limit);
        match self.queue.cost.fetch_update(Relaxed, Relaxed, reserve) {
            Ok(_) => self.queue.send(Entry::Line(line.to_vec())),
            Err(_) => self.queue.count_lost(1),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
