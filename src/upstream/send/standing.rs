//! The handlers on a one-way connection to a server.

use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::link::LinkId;
use super::table::Dealer;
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

pub(super) fn add(pipeline: &mut Pipeline, dealer: &Rc<Dealer>, link: LinkId) {
    discard_replies(pipeline, &dealer.pool);
    pipeline.add("standing", Standing { dealer: Rc::downgrade(dealer), link });
}

/// Tells the dealer when its link ends.
struct Standing {
    dealer: Weak<Dealer>,
    link: LinkId,
}

impl Inbound for Standing {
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
        let Some(dealer) = std::mem::take(&mut self.dealer).upgrade() else { return };
        // The unsent rest is about to be dealt again, so it must not go out here too.
        if ctx.channel().queued() > 0 {
            ctx.close(CloseReason::ServerDown, CloseMode::Immediate);
        }
        let bytes_out = ctx.channel().totals().bytes_out;
        dealer.lose(ctx.event_loop, self.link, bytes_out, error);
    }
}

/// These count as written, and a reset from either side destroys them in the kernel.
fn log_unacknowledged(ctx: &mut Context<'_>, reason: CloseReason) {
    let ends_in_order = reason == CloseReason::Finished && ctx.channel().queued() == 0;
    let bytes = if ends_in_order { 0 } else { ctx.event_loop.notice_slow_reader(ctx.id()) };
    if bytes > 0 {
        let server = ctx.channel().group().name();
        tracing::warn!(%server, %reason, bytes, "written bytes were not acknowledged, and may be lost");
    }
}
