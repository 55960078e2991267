//! `forward` with `per = "frame"`: the client's side of a dealer.

use std::sync::Arc;

use super::upstream_ref::UpstreamRef;
use crate::engine::{Backlog, CloseMode, Context, Event, Inbound, Initializer, Message, Pause};
use crate::handlers::setup::access_log;
use crate::handlers::setup::build_context::Transport;
use crate::stats::CloseReason;
use crate::upstream::Pool;
use crate::upstream::send::{self, Room, Seat, WhenFull};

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
        let backlog = Backlog::default();
        pipeline.add(
            name,
            Dealing {
                upstream: upstream.clone(),
                transport,
                seat: None,
                backlog,
                has_ended_input: false,
            },
        );
    })
}

struct Dealing {
    upstream: Arc<UpstreamRef>,
    transport: Transport,
    seat: Option<Seat>,
    /// The rest of the batch that found the queues full. The client is paused while it lasts.
    backlog: Backlog,
    has_ended_input: bool,
}

impl Dealing {
    fn stop(&self, ctx: &mut Context<'_>) {
        // A local client is this daemon, flushing its own queues. It ends when it has.
        if self.transport == Transport::Stream && !ctx.channel().is_input_cut_short() {
            let id = ctx.id();
            ctx.event_loop.end_input_early(id);
        }
    }

    fn retry(&mut self, ctx: &mut Context<'_>) {
        let Some(seat) = &self.seat else { return };
        self.backlog.offer_frames(|frames| seat.deal(ctx.event_loop, frames, WhenFull::Wait));
        ctx.set_held(self.backlog.size());
        if !self.backlog.is_empty() {
            seat.wait(ctx.id());
        } else if self.has_ended_input {
            ctx.close(CloseReason::ClientClosed, CloseMode::Graceful);
        } else {
            ctx.resume(Pause::QUEUE);
        }
    }
}

impl Inbound for Dealing {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let (Some(seat), Message::Frames(mut frames)) = (&self.seat, message) else { return };
        if self.backlog.is_empty() {
            let when_full =
                if self.transport == Transport::Datagram { WhenFull::Drop } else { WhenFull::Wait };
            frames = frames.starting_at(seat.deal(ctx.event_loop, frames, when_full));
            if frames.is_empty() {
                return;
            }
            seat.wait(ctx.id());
            ctx.pause(Pause::QUEUE);
        }
        self.backlog.push(Message::Frames(frames));
        ctx.set_held(self.backlog.size());
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Active => {
                self.seat = Some(self.upstream.seat(ctx).for_originals());
                ctx.channel_mut().widen_reads();
                ctx.channel_mut()
                    .attributes_mut()
                    .add(FrameDestination(self.upstream.pool.clone()));
                access_log::open(ctx.event_loop, ctx.id(), Some(&self.upstream.pool.name));
                if send::is_stopping(ctx.event_loop) {
                    self.stop(ctx);
                }
            }
            Event::User(event) if event.is::<Room>() => self.retry(ctx),
            Event::User(event) if event.is::<Stop>() && self.seat.is_some() => self.stop(ctx),
            Event::InputClosed if self.backlog.is_empty() => {
                ctx.close(CloseReason::ClientClosed, CloseMode::Graceful)
            }
            Event::InputClosed => self.has_ended_input = true,
            Event::Inactive(_) => {
                if let Some(seat) = self.seat.take() {
                    seat.leave(ctx.event_loop, &mut self.backlog);
                }
            }
            _ => {}
        }
    }
}
