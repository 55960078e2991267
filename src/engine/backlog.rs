//! Messages copied out of a dispatch, for a handler that cannot pass them on yet.

use std::collections::VecDeque;

use super::pipeline::message::{Frames, FramingId, Message, Span};

#[derive(Default)]
pub struct Backlog {
    batches: VecDeque<Batch>,
    size: usize,
}

struct Batch {
    data: Vec<u8>,
    spans: Vec<Span>,
    /// Frames before this one have been taken.
    next: usize,
    /// `None` for unframed bytes.
    framing: Option<FramingId>,
}

impl Batch {
    fn size(&self) -> usize {
        size_of::<Self>() + self.data.len() + size_of_val(self.spans.as_slice())
    }

    fn message(&self) -> Message<'_> {
        match self.framing {
            Some(framing) => Message::Frames(Frames {
                data: &self.data,
                spans: &self.spans[self.next..],
                framing,
            }),
            None => Message::Bytes(&self.data),
        }
    }
}

impl Backlog {
    pub fn push(&mut self, message: Message<'_>) {
        let batch = match message {
            Message::Bytes(bytes) => {
                Batch { data: bytes.to_vec(), spans: Vec::new(), next: 0, framing: None }
            }
            Message::Frames(frames) => {
                let mut data = Vec::with_capacity(frames.wire_runs().map(<[u8]>::len).sum());
                let copy = |span: &Span| {
                    let moved = span.moved_to(data.len());
                    data.extend_from_slice(&frames.data[span.wire()]);
                    moved
                };
                let spans = frames.spans.iter().map(copy).collect();
                Batch { data, spans, next: 0, framing: Some(frames.framing) }
            }
        };
        self.size += batch.size();
        self.batches.push_back(batch);
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The memory held, bookkeeping included, so that empty frames are not free.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        self.batches.iter().map(Batch::message)
    }

    /// Offers the frames in order. `take` says how many of a batch it took; the rest stay.
    pub fn offer_frames(&mut self, mut take: impl FnMut(Frames<'_>) -> usize) {
        while let Some(batch) = self.batches.front_mut() {
            let Message::Frames(frames) = batch.message() else { return };
            batch.next += take(frames);
            if batch.next < batch.spans.len() {
                return;
            }
            self.size -= batch.size();
            self.batches.pop_front();
        }
        self.batches.shrink_to_fit();
    }
}
