//! Memory that belongs to a loop: outboxes, lent to a channel only while it has output, and the size of reads.

use bytes::BytesMut;

use super::buffer_pool::Reusable;
use super::transport::{Envelope, Pipe};

/// The size of a loop's one read buffer, and so of the largest read.
pub(super) const READ_BUFFER: usize = 1 << 20;
/// The largest read unless a pipeline asks for more. A stalled channel may be left holding one.
pub(super) const USUAL_READ: usize = 256 << 10;

/// Output that the kernel has not taken yet.
#[derive(Default)]
pub(super) struct Outbox {
    /// Spliced bytes. They leave before `bytes`.
    pub pipe: Option<Pipe>,
    pub bytes: BytesMut,
    /// On a datagram socket, how `bytes` divides.
    pub datagrams: Vec<Envelope>,
    /// The unused room in `bytes` when a write last left some behind. It counts toward the buffer limit.
    pub slack: usize,
}

impl Outbox {
    /// Datagrams count with their envelopes, so that empty ones are not free.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
            + self.pipe.as_ref().map_or(0, Pipe::len)
            + size_of_val(self.datagrams.as_slice())
    }

    /// A stalled channel must not keep a large pooled buffer for a few bytes. Returns the slack
    /// before and after.
    pub fn shed_slack(&mut self) -> (usize, usize) {
        // The capacity hides what has been written out, until the buffer takes that back. It does
        // so only when the copy is no larger than the gain.
        let _ = self.bytes.try_reclaim(self.bytes.capacity() - self.bytes.len() + 1);
        if self.bytes.capacity() > 4 * self.bytes.len() + 4096 {
            self.bytes = BytesMut::from(&self.bytes[..]);
        }
        let slack = self.bytes.capacity() - self.bytes.len();
        (std::mem::replace(&mut self.slack, slack), slack)
    }
}

/// Channels keep the box, so that an idle one pays for a pointer only.
impl Reusable for Box<Outbox> {
    #[inline]
    fn reset(&mut self) {
        self.bytes.clear();
        self.datagrams.clear();
        // Asking for more than is left makes the buffer take back what has been written out of it.
        let _ = self.bytes.try_reclaim(self.bytes.capacity() + 1);
    }

    #[inline]
    fn footprint(&self) -> usize {
        size_of::<Outbox>() + self.bytes.capacity() + self.datagrams.footprint()
    }
}

/// Follows a stream's recent reads. Small reads keep a slow reader's backlog small, and large ones
/// save system calls.
#[derive(Clone, Copy)]
pub(super) struct ReadSizer {
    shift: u8,
    largest: u8,
    /// Rises with each large read, and falls with each small one.
    bulk: u8,
}

impl ReadSizer {
    const SMALLEST: u8 = 12;
    const USUAL: u8 = USUAL_READ.ilog2() as u8;
    const LARGE_READ: usize = 16 << 10;

    pub const fn new() -> Self {
        Self { shift: 14, largest: Self::USUAL, bulk: 0 }
    }

    /// A cap holds regardless.
    pub fn widen(&mut self) {
        if self.largest == Self::USUAL {
            self.largest = READ_BUFFER.ilog2() as u8;
        }
    }

    pub fn cap(&mut self, bytes: usize) {
        self.largest = self.largest.min(bytes.max(1).ilog2() as u8).min(Self::USUAL - 1);
        self.shift = self.shift.min(self.largest);
    }

    pub fn next(self) -> usize {
        1 << self.shift
    }

    #[inline]
    pub fn record(&mut self, read: usize) {
        if read >= self.next() {
            self.shift = (self.shift + 2).min(self.largest);
        } else if read < self.next() / 8 {
            self.shift = (self.shift - 1).max(Self::SMALLEST.min(self.largest));
        }
        self.bulk = if read >= Self::LARGE_READ {
            (self.bulk + 1).min(8)
        } else {
            self.bulk.saturating_sub(1)
        };
    }

    /// Whether splicing, which takes more system calls than a small copy, would pay.
    pub fn is_bulk(self) -> bool {
        self.bulk >= 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_size_follows_recent_reads() {
        let mut sizer = ReadSizer::new();
        for _ in 0..4 {
            sizer.record(sizer.next());
        }
        assert_eq!((sizer.next(), sizer.is_bulk()), (USUAL_READ, true));
        for _ in 0..8 {
            sizer.record(64);
        }
        assert_eq!((sizer.next(), sizer.is_bulk()), (4096, false));
    }

    #[test]
    fn a_cap_wins_over_widening_in_either_order() {
        let largest = |prepare: fn(&mut ReadSizer)| {
            let mut sizer = ReadSizer::new();
            prepare(&mut sizer);
            (0..8).for_each(|_| sizer.record(sizer.next()));
            sizer.next()
        };
        assert_eq!(largest(ReadSizer::widen), READ_BUFFER);
        assert_eq!(largest(|sizer| _ = (sizer.widen(), sizer.cap(3000))), 2048);
        assert_eq!(largest(|sizer| _ = (sizer.cap(1 << 30), sizer.widen())), USUAL_READ / 2);
    }
}
