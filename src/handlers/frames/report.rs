//! Passes frames to the next handler, and counts and logs those that are dropped.

use crate::engine::{Channel, Context, Event, FrameDropped, Frames, Message, PairsFrames};
use crate::framing::{Fault, FaultKind};
use crate::stats::Dropped;

/// Enough to make dispatch cheap, and few enough that their spans stay in the cache.
pub const BATCH_LIMIT: usize = 1024;

pub fn pass_on(ctx: &mut Context<'_>, frames: Frames<'_>) {
    ctx.count_frames_in(frames.len());
    fire_unless_closing(ctx, frames);
}

#[inline]
pub fn fire_unless_closing(ctx: &mut Context<'_>, frames: Frames<'_>) {
    if ctx.channel().is_closing() {
        ctx.count_dropped(Dropped::Closed, frames.len());
        log_dropped_on_close(ctx.channel(), frames.len());
    } else {
        ctx.fire_read(Message::Frames(frames));
    }
}

#[cold]
pub fn log_dropped_on_close(channel: &Channel, frames: usize) {
    let (on, peer) = (channel.group().name(), channel.peer());
    tracing::warn!(%on, %peer, frames, "frames dropped: the connection is closing");
}

pub fn log_discarded(channel: &Channel, lost_bytes: usize) {
    if lost_bytes > 0 {
        let (on, peer) = (channel.group().name(), channel.peer());
        tracing::warn!(%on, %peer, lost_bytes, "bytes that followed a bad frame were discarded");
    }
}

#[cold]
pub fn report(ctx: &Context<'_>, Fault { offset, kind: reason }: Fault) {
    let (on, peer) = (ctx.channel().group().name(), ctx.channel().peer());
    // Each kind has its own line, so that a flood of one cannot use up the others' rate limit.
    let dropped = match reason {
        FaultKind::Oversize => {
            tracing::warn!(%on, %peer, offset, %reason, "oversize frame");
            Dropped::Oversize
        }
        FaultKind::Corrupt(_) => {
            tracing::warn!(%on, %peer, offset, %reason, "corrupt frame");
            Dropped::Corrupt
        }
        FaultKind::Unfinished | FaultKind::TimedOut => {
            tracing::warn!(%on, %peer, offset, %reason, "unfinished frame");
            Dropped::Unfinished
        }
    };
    ctx.count_dropped(dropped, 1);
}

/// Whether later handlers must hear of each dropped frame in its place, through [`fire_dropped`].
#[inline]
pub fn pairs_frames(ctx: &Context<'_>) -> bool {
    ctx.channel().attribute::<PairsFrames>().is_some()
}

#[cold]
pub fn fire_dropped(ctx: &mut Context<'_>, payload: &[u8], reason: Dropped) {
    if pairs_frames(ctx) {
        ctx.fire(Event::User(&FrameDropped { payload: payload.into(), reason }));
    }
}
