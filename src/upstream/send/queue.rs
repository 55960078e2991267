//! Frames waiting for a server, already encoded, with their boundaries beside them.

use std::collections::VecDeque;

use crate::engine::{Encoder, Frames, FramingId, Span, buffer_pool};
use crate::upstream::hashing::Slot;

/// A segment is written in one call, and at most this much is held twice while a server is slow.
const SEGMENT: usize = 256 << 10;

/// What a frame costs beside its bytes, so that empty frames cannot queue for free.
pub const FRAME_OVERHEAD: usize = size_of::<Span>();

pub struct Segment {
    pub data: Vec<u8>,
    pub spans: Vec<Span>,
    /// For hashing by client: each frame's slot. Otherwise empty.
    pub clients: Vec<Slot>,
    /// Frames before this one have gone.
    pub next: usize,
    pub framing: FramingId,
}

impl Segment {
    pub fn new(framing: FramingId) -> Self {
        Self { data: Vec::new(), spans: Vec::new(), clients: Vec::new(), next: 0, framing }
    }

    pub fn frames(&self) -> Frames<'_> {
        Frames { data: &self.data, spans: &self.spans[self.next..], framing: self.framing }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.spans.len() - self.next
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.data.len() + self.spans.len() * FRAME_OVERHEAD
    }

    /// Appends a frame of `data`, with its framing as it is.
    #[inline(always)]
    pub fn push(&mut self, data: &[u8], span: &Span) {
        if self.spans.is_empty() {
            self.borrow_memory();
        }
        self.spans.push(span.moved_to(self.data.len()));
        self.data.extend_from_slice(&data[span.wire()]);
    }

    /// The same for several frames, with less work for each.
    pub fn extend<'a>(&mut self, data: &[u8], spans: impl ExactSizeIterator<Item = &'a Span>) {
        if self.spans.is_empty() && spans.len() > 0 {
            self.borrow_memory();
        }
        // As a local, its length stays in a register.
        let mut bytes = std::mem::take(&mut self.data);
        self.spans.extend(spans.map(|span| {
            let moved = span.moved_to(bytes.len());
            bytes.extend_from_slice(&data[span.wire()]);
            moved
        }));
        self.data = bytes;
    }

    /// Encodes `payload` in place. False if it is unfit or then longer than `room`, and so left out.
    #[inline]
    pub fn push_encoded(&mut self, encoder: &dyn Encoder, payload: &[u8], room: usize) -> bool {
        if self.spans.is_empty() {
            self.borrow_memory();
        }
        let start = self.data.len();
        if let Ok(span) = encoder.encode(payload, &mut self.data)
            && span.wire().len() <= room
        {
            self.spans.push(span);
            return true;
        }
        self.data.truncate(start);
        if self.spans.is_empty() {
            std::mem::replace(self, Self::new(self.framing)).recycle();
        }
        false
    }

    #[cold]
    #[inline(never)]
    fn borrow_memory(&mut self) {
        (self.data, self.spans) = (buffer_pool::take(), buffer_pool::take());
        if self.clients.capacity() == 0 {
            self.clients = buffer_pool::take();
        }
    }

    /// Gives a written segment's memory to the next one.
    pub fn recycle(self) {
        buffer_pool::give(self.data);
        buffer_pool::give(self.spans);
        buffer_pool::give(self.clients);
    }
}

pub struct Queue {
    /// New frames go here.
    pub open: Segment,
    sealed: VecDeque<Segment>,
    sealed_size: usize,
    sealed_count: usize,
}

impl Queue {
    pub fn new(framing: FramingId) -> Self {
        Self {
            open: Segment::new(framing),
            sealed: VecDeque::new(),
            sealed_size: 0,
            sealed_count: 0,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.sealed_size + self.open.size()
    }

    pub fn count(&self) -> usize {
        self.sealed_count + self.open.count()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.spans.is_empty() && self.sealed.is_empty()
    }

    pub fn seal_if_large(&mut self) {
        if self.open.size() >= SEGMENT {
            self.seal();
        }
    }

    pub fn seal(&mut self) {
        if self.open.count() > 0 {
            let fresh = Segment::new(self.open.framing);
            let full = std::mem::replace(&mut self.open, fresh);
            self.push_back(full);
        }
    }

    /// The open segment must be empty, or its frames would be overtaken.
    pub fn push_back(&mut self, segment: Segment) {
        self.sealed_size += segment.size();
        self.sealed_count += segment.count();
        self.sealed.push_back(segment);
    }

    pub fn push_front(&mut self, segment: Segment) {
        self.sealed_size += segment.size();
        self.sealed_count += segment.count();
        self.sealed.push_front(segment);
    }

    pub fn pop(&mut self) -> Option<Segment> {
        if self.sealed.is_empty() {
            self.seal();
        }
        let segment = self.sealed.pop_front()?;
        self.sealed_size -= segment.size();
        self.sealed_count -= segment.count();
        Some(segment)
    }

    /// Whether a whole segment waits to be written.
    pub fn has_sealed(&self) -> bool {
        !self.sealed.is_empty()
    }
}
