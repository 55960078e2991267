//! Collects changed and unchanged frames into batches, in order.

use std::mem;

use super::memory::BATCH_BYTES;
use crate::engine::{Frames, FramingId, Span, buffer_pool};
use crate::framing::Codec;
use crate::handlers::frames::report::BATCH_LIMIT;

/// It holds pooled buffers only from the first push until [`Self::finish`]. Each call hands the
/// batches that it completes to `sink`.
pub struct EditedBatch {
    data: Vec<u8>,
    spans: Vec<Span>,
    framing: FramingId,
}

impl Default for EditedBatch {
    fn default() -> Self {
        Self { data: Vec::new(), spans: Vec::new(), framing: FramingId::BARE }
    }
}

impl EditedBatch {
    /// Adds one of `frames`, with the framing that it came in.
    #[inline]
    pub fn push_unchanged(
        &mut self,
        frames: Frames<'_>,
        span: &Span,
        sink: &mut impl FnMut(Frames<'_>),
    ) {
        self.switch_to(frames.framing, sink);
        let moved = span.moved_to(self.data.len());
        self.data.extend_from_slice(&frames.data[span.wire()]);
        self.add(moved, sink);
    }

    /// Adds a new payload. `codec` is the listener's: framed by it, the payload can share a batch
    /// with its unchanged neighbours.
    #[inline]
    pub fn push_changed(
        &mut self,
        payload: &[u8],
        codec: Option<&dyn Codec>,
        sink: &mut impl FnMut(Frames<'_>),
    ) {
        let fits = |codec: &&dyn Codec| self.spans.is_empty() || self.framing == codec.id();
        if let Some(codec) = codec.filter(fits) {
            self.switch_to(codec.id(), sink);
            let start = self.data.len();
            match codec.encode(payload, &mut self.data) {
                Ok(span) if self.data[span.payload()] == *payload => return self.add(span, sink),
                // A destination with another framer must get the payload itself.
                _ => self.data.truncate(start),
            }
        }
        self.push_unchanged(Frames::bare(payload, &[]), &Span::bare(0..payload.len()), sink);
    }

    /// Hands out what is left. The batch can then be used again.
    pub fn finish(&mut self, sink: &mut impl FnMut(Frames<'_>)) {
        self.hand_out(sink);
        buffer_pool::give(mem::take(&mut self.data));
        buffer_pool::give(mem::take(&mut self.spans));
    }

    #[inline]
    fn switch_to(&mut self, framing: FramingId, sink: &mut impl FnMut(Frames<'_>)) {
        if self.spans.capacity() == 0 {
            (self.data, self.spans) = (buffer_pool::take(), buffer_pool::take());
            self.spans.reserve(1);
        }
        if self.framing != framing {
            self.hand_out(sink);
            self.framing = framing;
        }
    }

    #[inline]
    fn add(&mut self, span: Span, sink: &mut impl FnMut(Frames<'_>)) {
        self.spans.push(span);
        if self.data.len() >= BATCH_BYTES || self.spans.len() >= BATCH_LIMIT {
            self.hand_out(sink);
        }
    }

    fn hand_out(&mut self, sink: &mut impl FnMut(Frames<'_>)) {
        if !self.spans.is_empty() {
            sink(Frames { data: &self.data, spans: &self.spans, framing: self.framing });
            self.data.clear();
            self.spans.clear();
        }
    }
}
