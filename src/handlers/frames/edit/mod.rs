//! Edits of single payloads, which keep no state for a client. A listener's handlers and a route's
//! run the same ones.

mod batch;
mod chain;
mod client;
mod handler;
pub(super) mod memory;

pub use batch::EditedBatch;
pub use chain::{EditChain, EditScratch, Edited};
pub use client::{Client, ClientText, LONGEST_IP};
pub use handler::KeepsGoing;
pub(super) use handler::prepare;

/// Changes or drops one payload. It is shared by all clients and threads.
pub trait FrameEdit: Send + Sync {
    /// Writes the new payload to `out`, which is empty, if there is one.
    fn edit(&self, payload: &[u8], client: &mut Client<'_>, out: &mut Output<'_>) -> Outcome;

    /// About the most that it adds for each byte of input, if every byte were a frame.
    fn growth(&self) -> usize;
}

pub type Outcome = Result<Step, Loss>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Kept,
    Written,
}

/// Why a frame goes no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Filtered,
    TooLong,
    /// Finding all the matches would stall the loop.
    TooSlow,
    /// A receiver would read it as several frames.
    Split,
    NoMemory,
}

/// A payload that is being built. It refuses bytes past its limit before it takes memory for them.
pub struct Output<'a> {
    bytes: &'a mut Vec<u8>,
    limit: usize,
}

impl<'a> Output<'a> {
    pub fn new(bytes: &'a mut Vec<u8>, limit: usize) -> Self {
        bytes.clear();
        Self { bytes, limit }
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Loss> {
        if bytes.len() > self.limit - self.bytes.len() {
            return Err(Loss::TooLong);
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}
