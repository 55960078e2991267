//! The outbound half of a framer on a stream.

use std::sync::Arc;

use super::bad_frame::BadFrame;
use super::edit::KeepsGoing;
use super::report::log_dropped_on_close;
use crate::engine::{
    CloseMode, EncodeError, Frames, Message, Outbound, OutboundContext, Role, Span, buffer_pool,
};
use crate::framing::Codec;
use crate::stats::{CloseReason, Dropped};

/// Encoded frames are passed on in pieces of about this size, which stay in the cache.
const PIECE: usize = 32 << 10;

pub struct StreamWriter {
    codec: Arc<dyn Codec>,
    /// No frame may follow one that could not be encoded.
    has_failed: bool,
}

impl StreamWriter {
    pub fn new(codec: Arc<dyn Codec>) -> Self {
        Self { codec, has_failed: false }
    }

    fn write_frames(&mut self, ctx: &mut OutboundContext<'_>, frames: Frames<'_>) {
        if self.has_failed || !ctx.channel().accepts_writes() {
            drop_on_close(ctx, frames.len());
        } else if frames.framing == self.codec.id() {
            frames.wire_runs().for_each(|run| ctx.write(Message::Bytes(run)));
            ctx.count_frames_out(frames.len());
        } else if let Err(index) = self.write_encoded(ctx, frames) {
            drop_on_close(ctx, frames.len() - index - 1);
            self.has_failed = true;
            // The client is still owed this server's replies, so its relay decides when to close.
            match ctx.channel().partner().filter(|_| ctx.channel().role() == Role::Server) {
                Some(client) => ctx.notify(client, BadFrame::new(CloseReason::Unencodable)),
                None => ctx.close(CloseReason::Unencodable, CloseMode::Graceful),
            }
        }
    }

    /// Writes frames until one that cannot be encoded ends the connection. The error is its index.
    fn write_encoded(
        &self,
        ctx: &mut OutboundContext<'_>,
        frames: Frames<'_>,
    ) -> Result<(), usize> {
        let mut encoded: Vec<u8> = buffer_pool::take();
        let (mut done, mut written) = (0, 0);
        let mut outcome = Ok(());
        while done < frames.len() && outcome.is_ok() {
            let (count, error) =
                self.codec.encode_some(frames.starting_at(done), &mut encoded, PIECE);
            written += count;
            done += count;
            if count > 0 {
                ctx.write(Message::Bytes(&encoded));
                encoded.clear();
            }
            if let Some(reason) = error {
                drop_unencodable(ctx, frames.spans[done].payload().len(), reason);
                match keeps_going(ctx) {
                    true => done += 1,
                    false => outcome = Err(done),
                }
            }
        }
        ctx.count_frames_out(written);
        buffer_pool::give(encoded);
        outcome
    }
}

#[cold]
fn drop_unencodable(ctx: &OutboundContext<'_>, length: usize, reason: EncodeError) {
    let (on, peer) = (ctx.channel().group().name(), ctx.channel().peer());
    tracing::warn!(%on, %peer, length, %reason, "frame dropped: it cannot be encoded");
    ctx.count_dropped(Dropped::Unencodable, 1);
}

/// Whether these are the frames of a client that has them rewritten. Replies never are.
fn keeps_going(ctx: &OutboundContext<'_>) -> bool {
    ctx.partner().unwrap_or(ctx.channel()).attribute::<KeepsGoing>().is_some()
}

fn drop_on_close(ctx: &OutboundContext<'_>, frames: usize) {
    if frames > 0 {
        ctx.count_dropped(Dropped::Closed, frames);
        log_dropped_on_close(ctx.channel(), frames);
    }
}

impl Outbound for StreamWriter {
    fn write(&mut self, ctx: &mut OutboundContext<'_>, message: Message<'_>) {
        match message {
            Message::Bytes(payload) => {
                self.write_frames(ctx, Frames::bare(payload, &[Span::bare(0..payload.len())]));
            }
            Message::Frames(frames) => self.write_frames(ctx, frames),
        }
    }
}
