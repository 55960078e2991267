//! Room in which a handler builds a batch of frames, lent by the thread for one dispatch.

use std::cell::RefCell;

use crate::engine::Span;

const LARGEST_KEPT: usize = 4 << 20;

thread_local! {
    /// A stack, as a handler that has borrowed one may call another that does.
    static SPARE: RefCell<Vec<Scratch>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Scratch {
    pub data: Vec<u8>,
    pub spans: Vec<Span>,
}

impl Scratch {
    /// `job` finds it empty.
    pub fn lend(job: impl FnOnce(&mut Self)) {
        let mut scratch = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        job(&mut scratch);
        if scratch.data.capacity() <= LARGEST_KEPT {
            scratch.clear();
            SPARE.with_borrow_mut(|spare| spare.push(scratch));
        }
    }

    pub fn clear(&mut self) {
        self.data.clear();
        self.spans.clear();
    }
}
