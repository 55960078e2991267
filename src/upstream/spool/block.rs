//! Frames in memory, on their way into a spool or out of it.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::lease::Lease;
use crate::engine::Span;
use crate::upstream::hashing::Slot;

/// Whose framing surrounds the payloads. If that framer still writes them, they pass unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Framing {
    /// Only the payloads are of use.
    #[default]
    None,
    /// The framer that their lane inherits from its listener.
    Inherited,
    /// The upstream's own framer, as TOML.
    Own(String),
}

#[derive(Default)]
pub struct Block {
    pub data: Vec<u8>,
    /// They have no gaps between them.
    pub spans: Vec<Span>,
    /// The hash slot of each frame's client. Frames past its end have none.
    pub origins: Vec<Slot>,
    pub framing: Framing,
    /// When the first frame was first spooled, in milliseconds since 1970.
    pub time: u64,
    /// Set if the frames are in a file already.
    pub lease: Option<Arc<Lease>>,
}

impl Block {
    /// The bytes, and a fixed overhead for each frame, as in a queue.
    pub fn size(&self) -> usize {
        self.data.len() + size_of_val(&self.spans[..])
    }

    pub fn payloads(&self) -> impl Iterator<Item = &[u8]> {
        self.spans.iter().map(|span| &self.data[span.payload()])
    }

    /// The bytes of these frames, with their framing.
    pub(super) fn wire(&self, frames: Range<usize>) -> &[u8] {
        let spans = &self.spans[frames];
        let ends = spans.first().zip(spans.last());
        &self.data[ends.map_or(0..0, |(first, last)| first.wire().start..last.wire().end)]
    }

    /// How many frames from `first` on fit in `size`. It is at least one.
    pub(super) fn frames_within(&self, first: usize, size: usize) -> usize {
        let (spans, mut total) = (&self.spans[first..], 0);
        if self.size() <= size {
            return spans.len();
        }
        let fits = |span: &&Span| {
            total += span.wire().len() + size_of::<Span>();
            total <= size
        };
        spans.iter().take_while(fits).count().max(1)
    }

    pub fn discard_first(&mut self, frames: usize) {
        self.spans.drain(..frames);
        self.origins.drain(..frames.min(self.origins.len()));
    }

    /// Both must have been read from records.
    pub(super) fn append(&mut self, more: &Self) {
        let shift = self.data.len();
        self.data.extend_from_slice(&more.data);
        self.origins.resize(self.spans.len(), 0);
        self.origins.extend(&more.origins);
        self.spans.extend(more.spans.iter().map(|span| span.moved_to(shift + span.wire().start)));
    }

    /// The present, as in [`Self::time`].
    pub fn now() -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
    }
}
