//! The driver of handlers that look at the start of a stream, and then leave the pipeline.
//!
//! The handlers after one see nothing until it has gone. Then they get `Active`, the bytes that it
//! did not consume, and the end of input if that has come.

use super::refusal::refuse;
use crate::engine::{CloseMode, Context, Event, Inbound, Message, Pipeline};
use crate::stats::{CloseReason, Refusal};
use crate::values::Timeout;

/// Why no more input is waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cutoff {
    Timeout,
    EndOfInput,
}

pub enum Verdict {
    Wait,
    Leave {
        consumed: usize,
        successors: Pipeline,
    },
    Refuse(Refusal),
    /// The client has gone, and has done nothing wrong.
    Close,
}

pub trait Examiner {
    /// `input` is all that has come so far, which is nothing at the first call. After a `cutoff`,
    /// the verdict is not `Wait`.
    fn examine(&mut self, ctx: &mut Context<'_>, input: &[u8], cutoff: Option<Cutoff>) -> Verdict;

    /// Payload bytes that it keeps a copy of.
    fn held(&self) -> usize {
        0
    }
}

pub struct Preamble<E> {
    /// `None` once it has decided.
    examiner: Option<E>,
    timeout: Timeout,
    input: Vec<u8>,
    has_input_ended: bool,
}

impl<E: Examiner> Preamble<E> {
    pub fn new(examiner: E, timeout: Timeout) -> Self {
        Self { examiner: Some(examiner), timeout, input: Vec::new(), has_input_ended: false }
    }

    fn examine(&mut self, ctx: &mut Context<'_>, cutoff: Option<Cutoff>) {
        let Some(examiner) = self.examiner.as_mut().filter(|_| !ctx.channel().is_closing()) else {
            return;
        };
        match examiner.examine(ctx, &self.input, cutoff) {
            Verdict::Wait => return ctx.set_held(self.input.capacity() + examiner.held()),
            Verdict::Leave { consumed, successors } => {
                self.input.drain(..consumed);
                ctx.replace_self(successors);
            }
            Verdict::Refuse(refusal) => refuse(ctx, refusal),
            Verdict::Close => ctx.close(CloseReason::ClientClosed, CloseMode::Graceful),
        }
        self.examiner = None;
    }
}

impl<E: Examiner> Inbound for Preamble<E> {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        message.parts().for_each(|bytes| self.input.extend_from_slice(bytes));
        self.examine(ctx, None);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Active => {
                self.examine(ctx, None);
                if let Some(timeout) = self.timeout.0.filter(|_| self.examiner.is_some()) {
                    ctx.set_timer(ctx.now() + timeout);
                }
            }
            Event::InputClosed => {
                self.has_input_ended = true;
                self.examine(ctx, Some(Cutoff::EndOfInput));
            }
            Event::ReadComplete | Event::WritabilityChanged => {}
            Event::Error(_) | Event::Inactive(_) | Event::User(_) => ctx.fire(event),
        }
    }

    fn timer(&mut self, ctx: &mut Context<'_>) {
        self.examine(ctx, Some(Cutoff::Timeout));
    }

    fn removed(&mut self, ctx: &mut Context<'_>) {
        // Each step may close the channel, and then nothing more gets through.
        if !ctx.channel().is_closing() {
            ctx.fire(Event::Active);
        }
        if !ctx.channel().is_closing() && !self.input.is_empty() {
            ctx.fire_read(Message::Bytes(&self.input));
            ctx.fire(Event::ReadComplete);
        }
        if !ctx.channel().is_closing() && self.has_input_ended {
            ctx.fire(Event::InputClosed);
        }
    }
}
