//! Batches that a connection has been given, until its kernel has taken them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::accounting::Charge;
use super::batch::Batch;
use super::io::{Io, Output};
use crate::upstream::gauge::Gauge;

struct Sent {
    batch: Batch,
    /// Where it lies in the connection's output.
    start: u64,
    end: u64,
    /// The batch's size before it released its bytes.
    size: usize,
}

pub struct InFlight {
    sent: VecDeque<Sent>,
    /// Totals over `sent`.
    size: usize,
    count: usize,
    memory: usize,
    charge: Charge,
}

impl InFlight {
    pub fn charged_to(gauge: &Arc<Gauge>) -> Self {
        Self { sent: VecDeque::new(), size: 0, count: 0, memory: 0, charge: Charge::new(gauge) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sent.is_empty()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[cfg(test)]
    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.sent.iter().map(|sent| &sent.batch)
    }

    /// `before` is the connection's output before it was given the batch.
    pub fn push(&mut self, batch: Batch, before: Output) {
        // The connection's handlers may have queued a heartbeat ahead of it.
        let start = before.written + before.queued as u64;
        let (end, size) = (start + batch.wire_len() as u64, batch.size());
        self.size += size;
        self.memory += size;
        self.count += batch.count();
        self.sent.push_back(Sent { batch, start, end, size });
    }

    /// Frees the bytes of the newest batch, which will never be sent again.
    pub fn release_newest(&mut self) {
        if let Some(sent) = self.sent.back_mut() {
            self.memory -= sent.batch.size();
            sent.batch.release_bytes();
            self.memory += sent.batch.size();
        }
    }

    /// Lets go of the batches that end at or before `written`, and says how many frames they had.
    pub fn confirm(&mut self, written: u64) -> usize {
        let before = self.count;
        while let Some(sent) = self.sent.pop_front_if(|sent| sent.end <= written) {
            self.subtract(&sent);
            sent.batch.recycle();
        }
        before - self.count
    }

    /// The connection has ended at `written`. Says how many frames it had taken whole, and gives
    /// the others to `unsent`, the newest batch first.
    pub fn settle(&mut self, written: u64, mut unsent: impl FnMut(Batch)) -> usize {
        let mut whole = 0;
        while let Some(mut sent) = self.sent.pop_back() {
            self.subtract(&sent);
            let frames = written
                .checked_sub(sent.start)
                .map_or(0, |bytes| sent.batch.frames_within(bytes as usize));
            whole += frames;
            sent.batch.consume(frames);
            if sent.batch.count() > 0 {
                unsent(sent.batch);
            }
        }
        whole
    }

    /// How many of its bytes lie beyond `written`.
    pub fn bytes_after(&self, written: u64) -> u64 {
        self.sent.back().map_or(0, |newest| newest.end.saturating_sub(written))
    }

    #[inline]
    pub fn publish(&mut self, io: &mut impl Io) {
        let bookkeeping = self.sent.len().saturating_sub(1) * size_of::<Sent>();
        self.charge.update(io, self.size + bookkeeping, self.count, self.memory + bookkeeping);
    }

    fn subtract(&mut self, sent: &Sent) {
        self.size -= sent.size;
        self.memory -= sent.batch.size();
        self.count -= sent.batch.count();
    }
}
