//! Ending a connection for a bad frame, without losing the replies to the frames before it.

use std::cell::Cell;

use crate::engine::{CloseMode, Context, Event};
use crate::stats::CloseReason;

/// The user event that says that no more of a channel's frames will be passed on.
pub struct BadFrame {
    reason: CloseReason,
    is_taken_over: Cell<bool>,
}

impl BadFrame {
    pub fn new(reason: CloseReason) -> Self {
        Self { reason, is_taken_over: false.into() }
    }

    /// For a handler that still expects replies. It must close the channel, for the reason returned.
    pub fn take_over(&self) -> CloseReason {
        self.is_taken_over.set(true);
        self.reason
    }
}

/// Closes the channel, unless a later handler undertakes to.
#[cold]
pub fn close_after_replies(ctx: &mut Context<'_>, reason: CloseReason) {
    let event = BadFrame::new(reason);
    ctx.fire(Event::User(&event));
    if !event.is_taken_over.get() {
        ctx.close(reason, CloseMode::Graceful);
    }
}
