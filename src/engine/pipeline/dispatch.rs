//! The ways into a pipeline from outside it, and the deferred queue that keeps them from nesting.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::context::{Context, OutboundContext};
use super::message::Message;
use super::{Edit, Entry, Event, Inbound, Pipeline};
use crate::engine::channel::flow::Pause;
use crate::engine::channel::state::{CloseMode, Flags};
use crate::engine::channel::{ChannelId, Role};
use crate::engine::event_loop::EventLoop;
use crate::engine::timers::TimerId;
use crate::stats::{CloseReason, Counter};

pub(in crate::engine) enum Deferred {
    WritabilityChanged(ChannelId),
    Deactivate(ChannelId),
    Release(ChannelId),
    Task(Box<dyn FnOnce(&mut EventLoop)>),
}

impl Pipeline {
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
}

impl EventLoop {
    /// Runs `task` as soon as no handler is on the stack.
    pub fn defer(&mut self, task: impl FnOnce(&mut EventLoop) + 'static) {
        self.deferred.push_back(Deferred::Task(Box::new(task)));
    }

    /// Gives a connected channel its handlers, and tells them that it is active.
    pub fn start(&mut self, id: ChannelId, pipeline: Pipeline) {
        self.resume(id, Pause::CONNECTING);
        self.defer(move |event_loop| event_loop.start_now(id, pipeline));
    }

    /// Sends a user event through a channel's pipeline.
    pub fn notify(&mut self, id: ChannelId, event: impl Any) {
        self.defer(move |event_loop| event_loop.fire(id, Event::User(&event)));
    }

    pub fn edit(&mut self, id: ChannelId, edit: Edit) {
        if let Some(channel) = self.channels.get_mut(id) {
            channel.flags |= Flags::EDIT_PENDING;
            self.defer(move |event_loop| event_loop.edit_now(id, edit));
        }
    }

    /// Writes from the tail of another channel's pipeline.
    #[inline]
    pub fn write(&mut self, id: ChannelId, message: Message<'_>) {
        self.enter_at_tail(id, |ctx| ctx.write(message));
    }

    #[inline]
    pub fn flush(&mut self, id: ChannelId) {
        self.enter_at_tail(id, |ctx| ctx.flush());
    }

    /// Flushes, and writes without waiting for the end of the turn.
    pub fn flush_now(&mut self, id: ChannelId) {
        self.flush(id);
        if self.channel(id).is_some() {
            self.write_out(id);
        }
    }

    /// Closes any channel of this loop; see [`Context::close`].
    pub fn close(&mut self, id: ChannelId, reason: CloseReason, mode: CloseMode) {
        self.enter_at_tail(id, |ctx| ctx.close(reason, mode));
        // For a channel whose own handlers are running, or were lost to a panic.
        self.close_at_head(id, reason, mode);
    }

    /// Counts where an operator looks: on the client's listener, if there is a client.
    pub fn count_for_client(&self, id: ChannelId, counter: impl Counter, amount: usize) {
        let Some(channel) = self.channel(id) else { return };
        let client = channel.partner.filter(|_| channel.role == Role::Server);
        client
            .and_then(|client| self.channel(client))
            .unwrap_or(channel)
            .counters()
            .add(counter, amount);
    }

    #[inline]
    fn enter_at_tail(&mut self, id: ChannelId, call: impl FnOnce(&mut OutboundContext<'_>)) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        let Some(pipeline) = &mut channel.pipeline else { return };
        if pipeline.outbound.is_empty() {
            return call(&mut OutboundContext { event_loop: self, id, ahead: &mut [] });
        }
        let Some(mut pipeline) = channel.pipeline.take() else { return };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            call(&mut OutboundContext { event_loop: self, id, ahead: &mut pipeline.outbound });
        }));
        self.channels[id].pipeline = Some(pipeline);
        if outcome.is_err() {
            self.after_panic(id);
        }
    }

    /// Lifts a pipeline out of its channel, so that its handlers can borrow the whole loop.
    #[inline]
    fn with_pipeline(&mut self, id: ChannelId, run: impl FnOnce(&mut Self, &mut Pipeline)) {
        let Some(mut pipeline) =
            self.channels.get_mut(id).and_then(|channel| channel.pipeline.take())
        else {
            return;
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| run(self, &mut pipeline)));
        self.channels[id].pipeline = Some(pipeline);
        if outcome.is_err() {
            self.after_panic(id);
        }
    }

    #[cold]
    fn after_panic(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        tracing::error!(on = %channel.group().name(), peer = %channel.peer(), "a handler panicked");
        // A listening channel has lost only the client that it was looking at.
        if !channel.transport.is_listening() {
            self.close_at_head(id, CloseReason::Panic, CloseMode::Abort);
        }
    }

    /// Runs code that belongs to no channel, so that its panic cannot end the loop.
    pub(in crate::engine) fn catch_panic(&mut self, run: impl FnOnce(&mut Self)) {
        if catch_unwind(AssertUnwindSafe(|| run(self))).is_err() {
            tracing::error!("a task panicked");
        }
    }

    pub(in crate::engine) fn call_first(
        &mut self,
        id: ChannelId,
        call: impl FnOnce(&mut dyn Inbound, &mut Context<'_>),
    ) {
        self.with_pipeline(id, |event_loop, pipeline| pipeline.call(event_loop, id, 0, call));
    }

    pub(in crate::engine) fn fire(&mut self, id: ChannelId, event: Event<'_>) {
        self.call_first(id, |handler, ctx| handler.event(ctx, event));
    }

    #[inline]
    pub(in crate::engine) fn deliver(&mut self, id: ChannelId, message: Message<'_>) {
        self.call_first(id, |handler, ctx| {
            handler.read(ctx, message);
            handler.event(ctx, Event::ReadComplete);
        });
    }

    pub(in crate::engine) fn fire_handler_timer(&mut self, id: ChannelId, timer: TimerId) {
        self.with_pipeline(id, |event_loop, pipeline| {
            if let Some(index) =
                pipeline.inbound.iter().position(|entry| entry.state.timer == Some(timer))
            {
                pipeline.inbound[index].state.timer = None;
                pipeline.call(event_loop, id, index, |handler, ctx| handler.timer(ctx));
            }
        });
    }

    pub(in crate::engine) fn start_now(&mut self, id: ChannelId, handlers: Pipeline) {
        let closed = self
            .channel(id)
            .and_then(|channel| channel.close_reason().filter(|_| channel.is_closing()));
        self.with_pipeline(id, |event_loop, pipeline| {
            event_loop.add_handlers(id, pipeline, 0, handlers);
            pipeline.call(event_loop, id, 0, |handler, ctx| handler.event(ctx, Event::Active));
        });
        if closed.is_some() {
            self.deactivate(id);
        }
    }

    fn add_handlers(
        &mut self,
        id: ChannelId,
        pipeline: &mut Pipeline,
        index: usize,
        addition: Pipeline,
    ) {
        let added = index..index + addition.inbound.len();
        pipeline.insert(index, addition);
        for index in added {
            pipeline.call(self, id, index, |handler, ctx| handler.added(ctx));
        }
    }

    fn edit_now(&mut self, id: ChannelId, edit: Edit) {
        self.with_pipeline(id, |event_loop, pipeline| {
            event_loop.channels[id].flags -= Flags::EDIT_PENDING;
            let Some((index, replaces, addition)) = pipeline.locate(edit) else { return };
            let leaving = replaces.then(|| pipeline.take(index));
            event_loop.add_handlers(id, pipeline, index, addition);
            if let Some(mut entry) = leaving {
                let depth = pipeline.depth(index);
                let (rest, outbound) = (&mut pipeline.inbound[index..], &mut pipeline.outbound[..]);
                let mut ctx =
                    Context { event_loop, id, state: &mut entry.state, rest, outbound, depth };
                entry.handler.removed(&mut ctx);
                event_loop.drop_entry(id, entry);
            }
        });
    }

    /// Tells the handlers that the channel has closed, and drops them.
    pub(in crate::engine) fn deactivate(&mut self, id: ChannelId) {
        let Some(reason) = self.channel(id).and_then(|channel| channel.close_reason()) else {
            return;
        };
        let mode = self.channels[id].close_mode();
        if let Some(error) =
            self.channels[id].extras.as_mut().and_then(|extras| extras.error.take())
        {
            self.fire(id, Event::Error(&error));
            self.channels[id].extras().error = Some(error);
        }
        self.fire(id, Event::Inactive(reason));
        self.drop_handlers(id);
        if let Some(partner) = self.channels[id].partner {
            self.close(partner, reason, mode);
        }
    }

    pub(in crate::engine) fn drop_handlers(&mut self, id: ChannelId) {
        let pipeline = self.channels[id].pipeline.replace(Pipeline::default());
        for entry in pipeline.into_iter().flat_map(|pipeline| pipeline.inbound) {
            self.drop_entry(id, entry);
        }
    }

    fn drop_entry(&mut self, id: ChannelId, entry: Entry) {
        if let Some(timer) = entry.state.timer {
            self.cancel(timer);
        }
        self.channels[id].held_by_handlers -= entry.state.held as usize;
        self.charge(entry.state.held as usize, 0);
    }

    /// Runs what has been deferred. Only the top of the loop's stack may call this.
    #[inline]
    pub(in crate::engine) fn run_deferred(&mut self) {
        while let Some(deferred) = self.deferred.pop_front() {
            match deferred {
                Deferred::WritabilityChanged(id) => self.fire(id, Event::WritabilityChanged),
                Deferred::Deactivate(id) => self.deactivate(id),
                Deferred::Release(id) => self.release(id),
                Deferred::Task(task) => self.catch_panic(task),
            }
        }
    }
}
