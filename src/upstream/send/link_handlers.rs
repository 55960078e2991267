//! The handlers on a one-way connection to a server.

use std::sync::Arc;

use super::io::{LinkId, SenderKey};
use super::registry::with_sender;
use crate::engine::{CloseMode, Context, Edit, Event, HandlerRole, Inbound, Message, Pipeline};
use crate::stats::{CloseReason, Stat};
use crate::upstream::pool::Pool;

/// Drops replies before any framer sees them: they need not be in its framing, and must not end the connection.
pub fn discard_replies(pipeline: &mut Pipeline, pool: &Arc<Pool>) {
    let sink = ReplySink(pool.clone());
    if pipeline.contains(HandlerRole::Framer) {
        let mut before = Pipeline::default();
        before.add("replies", sink);
        pipeline.apply(Edit::AddBefore(HandlerRole::Framer.into(), before));
    } else {
        pipeline.add("replies", sink);
    }
}

struct ReplySink(Arc<Pool>);

impl Inbound for ReplySink {
    fn added(&mut self, ctx: &mut Context<'_>) {
        ctx.channel_mut().mark_expendable();
    }

    fn read(&mut self, _ctx: &mut Context<'_>, message: Message<'_>) {
        self.0.counters.add(Stat::DiscardedReplyBytes, message.payload_len());
    }
}

/// Tells the sender when its link's connection ends.
pub struct LinkEvents {
    /// `None` once it has been told.
    sender: Option<SenderKey>,
    link: LinkId,
}

impl LinkEvents {
    pub fn new(sender: SenderKey, link: LinkId) -> Self {
        Self { sender: Some(sender), link }
    }
}

impl Inbound for LinkEvents {
    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let error = match event {
            // A server that has hung up may never read what follows.
            Event::InputClosed => return ctx.close(CloseReason::ServerClosed, CloseMode::Graceful),
            // A refused datagram is all that UDP has for a failed connect.
            Event::Error(error) if ctx.channel().is_datagram() => Some(error),
            Event::Inactive(reason) => {
                log_unacknowledged(ctx, reason);
                None
            }
            _ => return,
        };
        let Some(key) = self.sender.take() else { return };
        // The unsent rest is about to be sent again, so it must not go out here too.
        if ctx.channel().queued() > 0 {
            ctx.close(CloseReason::ServerDown, CloseMode::Immediate);
        }
        let written = ctx.channel().totals().bytes_out;
        with_sender(ctx.event_loop, key, |sender, io| {
            sender.link_lost(io, self.link, written, error)
        });
    }
}

/// Bytes that the kernel has taken count as written, but a reset from either side destroys them.
fn log_unacknowledged(ctx: &mut Context<'_>, reason: CloseReason) {
    let ends_in_order = reason == CloseReason::Finished && ctx.channel().queued() == 0;
    let bytes = if ends_in_order { 0 } else { ctx.event_loop.notice_slow_reader(ctx.id()) };
    if bytes > 0 {
        let server = ctx.channel().group().name();
        tracing::warn!(%server, %reason, bytes, "written bytes were not acknowledged, and may be lost");
    }
}
