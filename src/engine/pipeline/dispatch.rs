//! Calls into a channel's pipeline from outside it, and the deferred queue that keeps them from nesting.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::context::{Context, OutboundContext};
use super::message::{Frames, Message, Span};
use super::{Edit, Entry, Event, Inbound, Pipeline};
use crate::engine::channel::state::{CloseMode, Flags};
use crate::engine::channel::{Channel, ChannelId, closing, pair};
use crate::engine::event_loop::EventLoop;
use crate::engine::loop_core::{Deferred, LoopCore};
use crate::engine::timers::TimerId;
use crate::stats::CloseReason;

/// Runs what has been deferred. Call it only while no handler is on the stack.
#[inline]
pub(in crate::engine) fn run_deferred(event_loop: &mut EventLoop) {
    while let Some(deferred) = event_loop.core.deferred.pop_front() {
        match deferred {
            Deferred::WritabilityChanged(id) => fire(event_loop, id, Event::WritabilityChanged),
            Deferred::Deactivate(id) => deactivate(event_loop, id),
            Deferred::Release(id) => closing::release(event_loop, id),
            Deferred::Task(task) => run_task(event_loop, task),
        }
    }
}

/// Runs code that belongs to no channel, and catches its panic so that the loop survives.
pub(in crate::engine) fn run_task(event_loop: &mut EventLoop, task: impl FnOnce(&mut EventLoop)) {
    if catch_unwind(AssertUnwindSafe(|| task(event_loop))).is_err() {
        tracing::error!("a task panicked");
    }
}

/// Starts an outbound operation at the tail of a channel's pipeline. Returns false if it cannot,
/// because that pipeline is running.
#[inline]
pub(in crate::engine) fn enter_at_tail(
    event_loop: &mut EventLoop,
    id: ChannelId,
    call: impl FnOnce(&mut OutboundContext<'_>),
) -> bool {
    let Some(channel) = event_loop.channels.get_mut(id) else { return true };
    let Some(pipeline) = &mut channel.pipeline else { return false };
    if pipeline.outbound.is_empty() {
        call(&mut OutboundContext { event_loop, id, ahead: &mut [] });
    } else {
        borrow_pipeline(event_loop, id, |event_loop, pipeline| {
            call(&mut OutboundContext { event_loop, id, ahead: &mut pipeline.outbound });
        });
    }
    true
}

/// Queues an output operation until the running pipeline has returned.
#[cold]
pub(in crate::engine) fn postpone(
    event_loop: &mut EventLoop,
    operation: impl FnOnce(&mut EventLoop) + 'static,
) {
    event_loop.postponed.push_back(Box::new(operation));
}

#[cold]
pub(in crate::engine) fn postpone_write(
    event_loop: &mut EventLoop,
    id: ChannelId,
    message: Message<'_>,
) {
    match message {
        Message::Bytes(bytes) => {
            let bytes = bytes.to_vec();
            postpone(event_loop, move |event_loop| event_loop.write(id, Message::Bytes(&bytes)));
        }
        Message::Frames(Frames { data, spans, framing }) => {
            let mut copy = Vec::new();
            let append = |span: &Span| {
                let moved = span.moved_to(copy.len());
                copy.extend_from_slice(&data[span.wire()]);
                moved
            };
            let spans: Vec<_> = spans.iter().map(append).collect();
            postpone(event_loop, move |event_loop| {
                event_loop
                    .write(id, Message::Frames(Frames { data: &copy, spans: &spans, framing }));
            });
        }
    }
}

/// Whether the channel has postponed operations, which a later one must not overtake.
#[inline]
pub(in crate::engine) fn has_postponed(event_loop: &EventLoop, id: ChannelId) -> bool {
    !event_loop.postponed.is_empty()
        && event_loop.channel(id).is_some_and(|channel| channel.pipeline.is_none())
}

/// Runs a channel's inbound handlers, and then the output operations that had to wait for them.
#[inline]
fn with_pipeline(
    event_loop: &mut EventLoop,
    id: ChannelId,
    run: impl FnOnce(&mut EventLoop, &mut Pipeline),
) {
    borrow_pipeline(event_loop, id, run);
    while let Some(operation) = event_loop.postponed.pop_front() {
        operation(event_loop);
    }
}

/// Moves a pipeline out of its channel while `run` runs, so that its handlers can borrow the whole loop.
#[inline]
fn borrow_pipeline(
    event_loop: &mut EventLoop,
    id: ChannelId,
    run: impl FnOnce(&mut EventLoop, &mut Pipeline),
) {
    let Some(mut pipeline) =
        event_loop.channels.get_mut(id).and_then(|channel| channel.pipeline.take())
    else {
        return;
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| run(event_loop, &mut pipeline)));
    let channel = &mut event_loop.channels[id];
    channel.pipeline = Some(pipeline);
    if outcome.is_err() {
        after_panic(channel, &mut event_loop.core);
    }
}

#[cold]
fn after_panic(channel: &mut Channel, core: &mut LoopCore) {
    tracing::error!(on = %channel.group().name(), peer = %channel.peer(), "a handler panicked");
    // A listening channel stays open, because the panic cost only the client being accepted.
    if !channel.is_listening() {
        channel.close(core, CloseReason::Panic, CloseMode::Abort);
    }
}

impl Pipeline {
    /// Calls the inbound handler at `index`, if there is one.
    #[inline]
    fn call(
        &mut self,
        event_loop: &mut EventLoop,
        id: ChannelId,
        index: usize,
        call: impl FnOnce(&mut dyn Inbound, &mut Context<'_>),
    ) {
        let depth = self.depth(index);
        if let Some((entry, rest)) = self.inbound[index..].split_first_mut() {
            let outbound = &mut self.outbound[..];
            call(
                entry.handler.as_mut(),
                &mut Context { event_loop, id, state: &mut entry.state, rest, outbound, depth },
            );
        }
    }

    /// Inserts handlers at `index`, and calls `added` on each.
    fn add_handlers(
        &mut self,
        event_loop: &mut EventLoop,
        id: ChannelId,
        index: usize,
        addition: Pipeline,
    ) {
        let added = index..index + addition.inbound.len();
        self.insert(index, addition);
        for index in added {
            self.call(event_loop, id, index, |handler, ctx| handler.added(ctx));
        }
    }
}

#[inline]
pub(in crate::engine) fn call_first(
    event_loop: &mut EventLoop,
    id: ChannelId,
    call: impl FnOnce(&mut dyn Inbound, &mut Context<'_>),
) {
    with_pipeline(event_loop, id, |event_loop, pipeline| pipeline.call(event_loop, id, 0, call));
}

pub(in crate::engine) fn fire(event_loop: &mut EventLoop, id: ChannelId, event: Event<'_>) {
    call_first(event_loop, id, |handler, ctx| handler.event(ctx, event));
}

/// Passes one read to the handlers, followed by `ReadComplete`.
#[inline]
pub(in crate::engine) fn deliver(event_loop: &mut EventLoop, id: ChannelId, message: Message<'_>) {
    call_first(event_loop, id, |handler, ctx| {
        handler.read(ctx, message);
        handler.event(ctx, Event::ReadComplete);
    });
}

pub(in crate::engine) fn fire_timer(event_loop: &mut EventLoop, id: ChannelId, timer: TimerId) {
    with_pipeline(event_loop, id, |event_loop, pipeline| {
        if let Some(index) =
            pipeline.inbound.iter().position(|entry| entry.state.timer == Some(timer))
        {
            pipeline.inbound[index].state.timer = None;
            pipeline.call(event_loop, id, index, |handler, ctx| handler.timer(ctx));
        }
    });
}

/// Adds a channel's handlers and fires `Active`. If it has closed meanwhile, `Inactive` follows.
pub(in crate::engine) fn start(event_loop: &mut EventLoop, id: ChannelId, handlers: Pipeline) {
    let was_closed = event_loop.channel(id).is_some_and(Channel::is_closing);
    with_pipeline(event_loop, id, |event_loop, pipeline| {
        pipeline.add_handlers(event_loop, id, 0, handlers);
        pipeline.call(event_loop, id, 0, |handler, ctx| handler.event(ctx, Event::Active));
    });
    if was_closed {
        deactivate(event_loop, id);
    }
}

pub(in crate::engine) fn edit(event_loop: &mut EventLoop, id: ChannelId, edit: Edit) {
    match (event_loop.further_edits.remove(&id), event_loop.channels.get_mut(id)) {
        (None, Some(channel)) => channel.flags -= Flags::EDIT_PENDING,
        (Some(further @ 2..), _) => drop(event_loop.further_edits.insert(id, further - 1)),
        _ => {}
    }
    with_pipeline(event_loop, id, |event_loop, pipeline| {
        let Some((index, replaces, addition)) = pipeline.locate(edit) else { return };
        let removed = replaces.then(|| pipeline.take(index));
        pipeline.add_handlers(event_loop, id, index, addition);
        if let Some(mut entry) = removed {
            let depth = pipeline.depth(index);
            let (rest, outbound) = (&mut pipeline.inbound[index..], &mut pipeline.outbound[..]);
            let mut ctx =
                Context { event_loop, id, state: &mut entry.state, rest, outbound, depth };
            entry.handler.removed(&mut ctx);
            drop_entry(&mut event_loop.channels[id], &mut event_loop.core, entry);
        }
    });
}

/// Tells the handlers that the channel has closed, drops them, and closes its partner.
fn deactivate(event_loop: &mut EventLoop, id: ChannelId) {
    let Some(channel) = event_loop.channels.get_mut(id) else { return };
    let (Some(reason), mode) = (channel.close_reason(), channel.close_mode()) else { return };
    if let Some(error) = channel.extras.as_mut().and_then(|extras| extras.error.take()) {
        fire(event_loop, id, Event::Error(&error));
        event_loop.channels[id].extras().error = Some(error);
    }
    fire(event_loop, id, Event::Inactive(reason));
    drop_handlers(&mut event_loop.channels[id], &mut event_loop.core);
    pair::close_partner(event_loop, id, reason, mode);
}

pub(in crate::engine) fn drop_handlers(channel: &mut Channel, core: &mut LoopCore) {
    let pipeline = channel.pipeline.replace(Pipeline::default());
    for entry in pipeline.into_iter().flat_map(|pipeline| pipeline.inbound) {
        drop_entry(channel, core, entry);
    }
}

/// Drops a handler, cancels its timer, and takes what it held off the budget.
fn drop_entry(channel: &mut Channel, core: &mut LoopCore, entry: Entry) {
    if let Some(timer) = entry.state.timer {
        core.timers.cancel(timer);
    }
    channel.held_by_handlers -= entry.state.held as usize;
    core.budget.charge(entry.state.held as usize, 0);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::EmbeddedChannel;

    /// Panics, and so closes its channel, unless an edit is pending exactly if it says so.
    struct ExpectsEdit(bool);

    impl Inbound for ExpectsEdit {
        fn added(&mut self, ctx: &mut Context<'_>) {
            assert_eq!(ctx.is_edit_pending(), self.0);
        }
    }

    #[test]
    fn an_edit_is_pending_until_the_last_of_several_is_made() {
        let mut channel = EmbeddedChannel::stream(|pipeline| {
            pipeline.add("first", ExpectsEdit(false));
        });
        for is_pending in [true, true, false] {
            let mut addition = Pipeline::default();
            addition.add("next", ExpectsEdit(is_pending));
            channel.event_loop.edit(channel.id(), Edit::AddAfter("first".into(), addition));
        }
        channel.run();
        assert_eq!(channel.channel().unwrap().pipeline().unwrap().inbound.len(), 4);
        assert!(channel.event_loop.further_edits.is_empty());
    }
}
