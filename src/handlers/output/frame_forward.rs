//! `forward` with `per = "frame"`: gives a client's frames to a producer, and pauses the client
//! while that is blocked.

use std::sync::Arc;

use super::upstream_ref::UpstreamRef;
use crate::engine::{CloseMode, Context, Event, Inbound, Initializer, Message, Pause};
use crate::handlers::setup::access_log;
use crate::handlers::setup::build_context::Transport;
use crate::stats::CloseReason;
use crate::upstream::Pool;
use crate::upstream::send::{self, Producer, RoomAvailable, Source};

/// The user event that makes one-way inputs stop, after the whole frames already received.
pub struct Stop;

/// The attribute that names a client's destination, since it has no one server.
pub struct FrameDestination(pub Arc<Pool>);

pub fn prepare(
    name: &'static str,
    upstream: Arc<UpstreamRef>,
    transport: Transport,
) -> Initializer {
    Arc::new(move |pipeline| {
        let upstream = upstream.clone();
        pipeline.add(
            name,
            FrameForward { upstream, transport, producer: None, has_input_ended: false },
        );
    })
}

struct FrameForward {
    upstream: Arc<UpstreamRef>,
    transport: Transport,
    producer: Option<Producer>,
    has_input_ended: bool,
}

impl FrameForward {
    fn start(&mut self, ctx: &mut Context<'_>) {
        let source =
            if self.transport == Transport::Datagram { Source::Datagram } else { Source::Stream };
        self.producer = Some(self.upstream.producer(ctx, source));
        ctx.channel_mut().widen_reads();
        ctx.channel_mut().attributes_mut().add(FrameDestination(self.upstream.pool.clone()));
        access_log::open(ctx.event_loop, ctx.id(), Some(&self.upstream.pool.name));
        if send::is_stopping(ctx.event_loop) {
            self.stop(ctx);
        }
    }

    fn stop(&self, ctx: &mut Context<'_>) {
        // A local client is this daemon, which is flushing its own queues and will end by itself.
        if self.transport == Transport::Stream && !ctx.channel().is_input_cut_short() {
            let id = ctx.id();
            ctx.event_loop.end_input_early(id);
        }
    }

    fn is_blocked(&self) -> bool {
        self.producer.as_ref().is_some_and(Producer::is_blocked)
    }

    fn retry(&mut self, ctx: &mut Context<'_>) {
        let Some(producer) = self.producer.as_mut().filter(|producer| producer.is_blocked()) else {
            return;
        };
        producer.retry(ctx.event_loop);
        ctx.set_held(producer.held());
        match (producer.is_blocked(), self.has_input_ended) {
            (true, _) => {}
            (false, true) => ctx.close(CloseReason::ClientClosed, CloseMode::Graceful),
            (false, false) => ctx.resume(Pause::QUEUE),
        }
    }
}

impl Inbound for FrameForward {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let (Some(producer), Message::Frames(frames)) = (&mut self.producer, message) else {
            return;
        };
        producer.send(ctx.event_loop, frames);
        if producer.is_blocked() {
            ctx.pause(Pause::QUEUE);
            ctx.set_held(producer.held());
        }
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Active => self.start(ctx),
            Event::User(event) if event.is::<RoomAvailable>() => self.retry(ctx),
            Event::User(event) if event.is::<Stop>() && self.producer.is_some() => self.stop(ctx),
            Event::InputClosed if self.is_blocked() => self.has_input_ended = true,
            Event::InputClosed => ctx.close(CloseReason::ClientClosed, CloseMode::Graceful),
            Event::Inactive(_) => {
                if let Some(producer) = self.producer.take() {
                    producer.close(ctx.event_loop);
                }
            }
            _ => {}
        }
    }
}
