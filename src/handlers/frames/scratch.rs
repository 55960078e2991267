//! Pooled buffers in which a handler builds a batch of frames during one dispatch.

use crate::engine::{Span, buffer_pool};

pub struct Scratch {
    pub data: Vec<u8>,
    pub spans: Vec<Span>,
}

impl Scratch {
    /// Runs `job` with empty buffers.
    pub fn with(job: impl FnOnce(&mut Self)) {
        let mut scratch = Self { data: buffer_pool::take(), spans: buffer_pool::take() };
        job(&mut scratch);
        buffer_pool::give(scratch.data);
        buffer_pool::give(scratch.spans);
    }

    pub fn clear(&mut self) {
        self.data.clear();
        self.spans.clear();
    }
}
