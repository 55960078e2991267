//! Stops a stream client's frames at the first that is too large for its UDP server. The transport
//! would close both sides at once, and the replies to the earlier frames would be lost.

use crate::engine::{ChannelId, Frames, Inbound, Message, Outbound, OutboundContext, Pipeline};
use crate::handlers::frames::bad_frame::BadFrame;
use crate::stats::{CloseReason, Dropped};

struct DatagramLimit {
    client: ChannelId,
    has_failed: bool,
}

/// Its inbound half, which passes everything on.
struct Replies;

impl Inbound for Replies {}

/// Adds it to the pipeline of `client`'s server.
pub fn add(pipeline: &mut Pipeline, client: ChannelId) {
    pipeline.add_duplex("datagram limit", Replies, DatagramLimit { client, has_failed: false });
}

impl Outbound for DatagramLimit {
    fn write(&mut self, ctx: &mut OutboundContext<'_>, message: Message<'_>) {
        let Message::Frames(frames) = message else { return ctx.write(message) };
        if self.has_failed {
            return ctx.count_dropped(Dropped::Closed, frames.len());
        }
        let fitting = frames
            .payloads()
            .take_while(|payload| ctx.channel().fits_datagram(payload.len()))
            .count();
        ctx.write(Message::Frames(Frames { spans: &frames.spans[..fitting], ..frames }));
        if let Some(span) = frames.spans.get(fitting) {
            let (peer, length) = (ctx.channel().peer(), span.payload().len());
            tracing::warn!(%peer, length, "frame dropped: too large for a datagram");
            ctx.count_dropped(Dropped::Unencodable, 1);
            ctx.count_dropped(Dropped::Closed, frames.len() - fitting - 1);
            self.has_failed = true;
            ctx.notify(self.client, BadFrame::new(CloseReason::Unencodable));
        }
    }
}
