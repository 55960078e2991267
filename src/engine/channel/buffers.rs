//! A channel's outbox, which it takes from the pool only while it has output, and the size of its
//! reads.

use bytes::BytesMut;

use crate::engine::buffer_pool::Reusable;
use crate::engine::transport::{DatagramInfo, Pipe};

/// The size of a loop's one read buffer, and so of the largest read.
pub(in crate::engine) const READ_BUFFER: usize = 1 << 20;
/// The largest read unless a pipeline asks for more. A stalled channel may be left holding one.
pub(in crate::engine) const DEFAULT_MAX_READ: usize = 256 << 10;

/// Output that the kernel has not taken yet.
#[derive(Default)]
pub(in crate::engine) struct Outbox {
    /// Spliced bytes. They are written before `bytes`.
    pub pipe: Option<Pipe>,
    pub bytes: BytesMut,
    /// On a datagram socket, the length and address of each datagram in `bytes`.
    pub datagrams: Vec<DatagramInfo>,
    /// The unused capacity of `bytes` after the last partial write. It counts toward the buffer
    /// limit.
    pub unused_capacity: usize,
}

impl Outbox {
    /// Includes each datagram's `DatagramInfo`, so that empty datagrams count toward the limits.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
            + self.pipe.as_ref().map_or(0, Pipe::len)
            + size_of_val(self.datagrams.as_slice())
    }

    /// Shrinks a mostly empty buffer, so that a stalled channel does not keep a large one for a few
    /// bytes. Returns the unused capacity before and after.
    pub fn shrink(&mut self) -> (usize, usize) {
        // `capacity` excludes the space of written bytes until it is reclaimed. `try_reclaim` does
        // that only when it copies no more than it gains.
        let _ = self.bytes.try_reclaim(self.bytes.capacity() - self.bytes.len() + 1);
        if self.bytes.capacity() > 4 * self.bytes.len() + 4096 {
            self.bytes = BytesMut::from(&self.bytes[..]);
        }
        let unused_capacity = self.bytes.capacity() - self.bytes.len();
        (std::mem::replace(&mut self.unused_capacity, unused_capacity), unused_capacity)
    }
}

/// Channels keep the box, so that an idle one pays for a pointer only.
impl Reusable for Box<Outbox> {
    const SHARE: usize = 4 << 20;

    #[inline]
    fn reset(&mut self) {
        self.bytes.clear();
        self.datagrams.clear();
        // Asking for more than the capacity makes the buffer reclaim the space of written bytes.
        let _ = self.bytes.try_reclaim(self.bytes.capacity() + 1);
    }

    #[inline]
    fn footprint(&self) -> usize {
        size_of::<Outbox>() + self.bytes.capacity() + self.datagrams.footprint()
    }
}

/// Chooses a stream's read size from its recent reads. Small reads keep the queue for a slow reader
/// small, and large ones save system calls.
#[derive(Clone, Copy)]
pub(in crate::engine) struct ReadSizer {
    shift: u8,
    largest: u8,
    /// Rises with each large read, and falls with each small one.
    bulk: u8,
}

impl ReadSizer {
    const SMALLEST: u8 = 12;
    const DEFAULT_MAX: u8 = DEFAULT_MAX_READ.ilog2() as u8;
    const LARGE_READ: usize = 16 << 10;

    pub const fn new() -> Self {
        Self { shift: 14, largest: Self::DEFAULT_MAX, bulk: 0 }
    }

    /// Raises the largest read size, unless it has been capped.
    pub fn widen(&mut self) {
        if self.largest == Self::DEFAULT_MAX {
            self.largest = READ_BUFFER.ilog2() as u8;
        }
    }

    pub fn cap(&mut self, bytes: usize) {
        self.largest = self.largest.min(bytes.max(1).ilog2() as u8).min(Self::DEFAULT_MAX - 1);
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

    /// Whether reads are large enough for splicing, which takes more system calls than a small
    /// copy.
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
        assert_eq!((sizer.next(), sizer.is_bulk()), (DEFAULT_MAX_READ, true));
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
        assert_eq!(largest(|sizer| _ = (sizer.cap(1 << 30), sizer.widen())), DEFAULT_MAX_READ / 2);
    }
}
