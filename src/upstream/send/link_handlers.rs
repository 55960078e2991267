//! The handlers on a one-way connection to a server.

use std::sync::Arc;

use super::io::{LinkId, Progress, SenderKey};
use super::reconnect::Loss;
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
        let loss = match event {
            Event::InputClosed | Event::Inactive(CloseReason::ServerClosed) => Loss::ServerClosed,
            // A refused datagram is all that UDP has for a failed connect.
            Event::Error(error) if ctx.channel().is_datagram() => Loss::Error(error),
            Event::Inactive(CloseReason::ServerReset) => Loss::ServerReset,
            Event::Inactive(_) => Loss::Local,
            _ => return,
        };
        let Some(key) = self.sender.take() else { return };
        let end = Progress::from(ctx.channel());
        if ctx.channel().queued() > 0 {
            // The unsent rest is about to be queued again, so it must not go out here too.
            ctx.close(CloseReason::ServerDown, CloseMode::Immediate);
        } else if let Event::InputClosed = event {
            // A server that has hung up may never read what follows.
            ctx.close(CloseReason::ServerClosed, CloseMode::Graceful);
        }
        with_sender(ctx.event_loop, key, |sender, io| sender.link_lost(io, self.link, end, loss));
    }
}
