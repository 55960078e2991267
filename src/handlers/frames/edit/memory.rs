//! Bounds on the memory that growing frames can take.

use crate::engine::Context;

/// A batch is passed on once it has this many bytes, to bound the memory that a long text uses.
pub const BATCH_BYTES: usize = 64 << 10;
/// The most that one read may grow by, if each of its bytes were a frame. Reads are capped to this,
/// because a pause only stops the next read. A datagram cannot be capped, so its frames are
/// dropped while this much waits to be written.
const MAX_GROWTH_PER_READ: usize = 2 << 20;
/// Reads are larger than this only toward a queue, and there the framer stops when that is full.
pub const USUAL_READ: usize = 256 << 10;

/// The cap on reads, if each byte may grow by `growth` bytes.
pub fn largest_read(growth: usize) -> usize {
    MAX_GROWTH_PER_READ / growth.max(1)
}

/// Whether a session holds so much that it may not grow further.
pub fn is_session_full(ctx: &Context<'_>) -> bool {
    let held = ctx.event_loop.held_by_pair(ctx.id());
    held >= MAX_GROWTH_PER_READ || (held > 0 && ctx.event_loop.is_over_budget())
}

/// Whether a stream has outgrown the cap on its reads, as edits that multiply each other can, and
/// has taken the process over `buffer_limit`.
pub fn is_stream_full(ctx: &Context<'_>) -> bool {
    ctx.event_loop.is_over_budget() && ctx.event_loop.held_by_pair(ctx.id()) >= MAX_GROWTH_PER_READ
}
