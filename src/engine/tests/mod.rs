//! Tests of the engine's guarantees, on the embedded channel and on real loops.

mod channels;
mod loops;
mod pipelines;
mod timers;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::*;
use crate::stats::CloseReason;

const SECOND: Duration = Duration::from_secs(1);

/// What has happened, in order.
#[derive(Clone, Default)]
struct Journal(Rc<RefCell<Vec<String>>>);

impl Journal {
    fn note(&self, entry: impl ToString) {
        self.0.borrow_mut().push(entry.to_string());
    }

    fn take(&self) -> String {
        self.0.take().join(", ")
    }

    /// Builds one handler for each name, which records everything that passes it.
    fn probes(&self, names: &[&'static str]) -> Pipeline {
        let mut pipeline = Pipeline::default();
        for &name in names {
            pipeline.add_duplex(name, Probe(name, self.clone()), Probe(name, self.clone()));
        }
        pipeline
    }

    /// A channel with such handlers. Its start is left out of the journal.
    fn channel(&self, names: &[&'static str]) -> EmbeddedChannel {
        let channel = EmbeddedChannel::stream(|pipeline| *pipeline = self.probes(names));
        self.take();
        channel
    }
}

struct Probe(&'static str, Journal);

impl Probe {
    fn note(&self, what: impl std::fmt::Display) {
        self.1.note(format!("{} {what}", self.0));
    }
}

impl Inbound for Probe {
    fn added(&mut self, _ctx: &mut Context<'_>) {
        self.note("added");
    }

    fn removed(&mut self, _ctx: &mut Context<'_>) {
        self.note("removed");
    }

    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        self.note("read");
        ctx.fire_read(message);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::ReadComplete => {}
            Event::User(event) => self.note(event.downcast_ref::<&str>().unwrap()),
            Event::WritabilityChanged => {
                self.note(format!("writable {}", ctx.channel().is_writable()))
            }
            event => self.note(format!("{event:?}")),
        }
        ctx.fire(event);
    }
}

impl Outbound for Probe {
    fn write(&mut self, ctx: &mut OutboundContext<'_>, message: Message<'_>) {
        self.note("write");
        ctx.write(message);
    }
}

/// A handler that calls a closure for each read.
struct OnRead<F>(F);

fn on_read<F: FnMut(&mut Context<'_>, Message<'_>)>(action: F) -> OnRead<F> {
    OnRead(action)
}

impl<F: FnMut(&mut Context<'_>, Message<'_>)> Inbound for OnRead<F> {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        self.0(ctx, message);
    }
}

fn echo(ctx: &mut Context<'_>, message: Message<'_>) {
    ctx.write(message);
    ctx.flush();
}
