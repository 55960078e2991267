//! Runs edits in order, and keeps their result within the limits of a frame.

use std::mem;
use std::sync::Arc;

use super::client::{Client, ClientText};
use super::{FrameEdit, Loss, Output, Step, memory};
use crate::engine::{Context, MAX_DATAGRAM, buffer_pool};
use crate::framing::{Batch, Codec, Decoder};
use crate::handlers::setup::build_context::BuildContext;
use crate::stats::Dropped;

pub struct EditChain {
    edits: Vec<Arc<dyn FrameEdit>>,
    codec: Option<Arc<dyn Codec>>,
    /// The length that a payload may grow to.
    longest: usize,
    largest_read: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edited<'a> {
    Unchanged,
    Changed(&'a [u8]),
    /// It has been counted and logged.
    Dropped(Dropped),
}

/// The buffers of one dispatch, which come from the pool and return to it.
pub struct EditScratch {
    result: Vec<u8>,
    spare: Vec<u8>,
}

impl Default for EditScratch {
    fn default() -> Self {
        Self { result: buffer_pool::take(), spare: buffer_pool::take() }
    }
}

impl Drop for EditScratch {
    fn drop(&mut self) {
        buffer_pool::give(mem::take(&mut self.spare));
        buffer_pool::give(mem::take(&mut self.result));
    }
}

impl EditChain {
    pub fn new(edits: Vec<Arc<dyn FrameEdit>>, context: &BuildContext<'_>) -> Self {
        let codec = context.codec.clone();
        let max_frame = codec.as_ref().map_or(usize::MAX, |codec| codec.rules().max_frame);
        let longest = if context.is_datagram() { max_frame.min(MAX_DATAGRAM) } else { max_frame };
        let growth = context.inserted + edits.iter().map(|edit| edit.growth()).sum::<usize>();
        Self { edits, codec, longest, largest_read: memory::largest_read(growth) }
    }

    /// The listener's framer.
    pub fn codec(&self) -> Option<&dyn Codec> {
        self.codec.as_deref()
    }

    /// Keeps the client's reads small enough for what they may grow to. A handler that runs the
    /// chain calls this when it is added.
    pub fn cap_reads(&self, ctx: &mut Context<'_>) {
        if self.largest_read < memory::USUAL_READ {
            ctx.channel_mut().cap_reads(self.largest_read);
        }
    }

    #[inline]
    pub fn apply<'a>(
        &self,
        ctx: &Context<'_>,
        client: &mut ClientText,
        payload: &[u8],
        scratch: &'a mut EditScratch,
    ) -> Edited<'a> {
        match self.run(ctx, client, payload, scratch) {
            Ok(Step::Kept) => Edited::Unchanged,
            Ok(Step::Written) => Edited::Changed(&scratch.result),
            Err(loss) => Edited::Dropped(report(ctx, loss, payload.len())),
        }
    }

    #[inline]
    fn run(
        &self,
        ctx: &Context<'_>,
        client: &mut ClientText,
        original: &[u8],
        scratch: &mut EditScratch,
    ) -> Result<Step, Loss> {
        let mut client = Client::new(ctx.channel(), client);
        // An earlier `insert` may have passed the limit already, which is no fault of these edits.
        let limit = self.longest.max(original.len());
        let mut is_written = false;
        for edit in &self.edits {
            let payload = if is_written { &scratch.result } else { original };
            let out = &mut Output::new(&mut scratch.spare, limit);
            if edit.edit(payload, &mut client, out)? == Step::Written {
                mem::swap(&mut scratch.result, &mut scratch.spare);
                is_written = true;
            }
        }
        if !is_written || scratch.result == original {
            return Ok(Step::Kept);
        }
        self.keep_whole(original, scratch)?;
        if scratch.result.len() > original.len() {
            check_room(ctx, scratch.result.len())?;
        }
        Ok(Step::Written)
    }

    /// Refuses a result that the listener's framer would read as several frames. An encoder would
    /// too, but UDP servers get payloads that pass none. Any other result that this framer cannot
    /// write may well suit the destination's.
    fn keep_whole(&self, original: &[u8], scratch: &mut EditScratch) -> Result<(), Loss> {
        let Some(codec) = self.codec() else { return Ok(()) };
        let EditScratch { result, spare } = scratch;
        spare.clear();
        match codec.encode(result, spare) {
            // The same goes for the line feeds that `on_newline` replaces.
            Ok(span) if codec.is_line() && spare[span.payload()] != **result => {
                result.clear();
                result.extend_from_slice(&spare[span.payload()]);
            }
            Err(_) if is_several(codec, result) && codec.encode(original, spare).is_ok() => {
                return Err(Loss::Split);
            }
            _ => {}
        }
        Ok(())
    }
}

/// Whether `payload` begins with a whole frame, and goes on after it.
fn is_several(codec: &dyn Codec, mut payload: &[u8]) -> bool {
    let (mut decoder, mut batch) = (Decoder::default(), Batch::new(1));
    let first = codec.decode(&mut decoder, &mut payload, &mut batch);
    matches!(first, Some(Ok(_))) && !payload.is_empty()
}

/// Whether the client can take a payload that has grown to `length`.
fn check_room(ctx: &Context<'_>, length: usize) -> Result<(), Loss> {
    let client = ctx.channel();
    let is_full = match client.is_datagram() {
        true => memory::is_session_full(ctx),
        false => memory::is_stream_full(ctx),
    };
    if is_full || length > ctx.event_loop.buffer_limit() {
        return Err(Loss::NoMemory);
    }
    // A server connection of the client's own would end at a datagram that is too large.
    match client.partner().and_then(|server| ctx.event_loop.channel(server)) {
        Some(server) if server.is_datagram() && !server.fits_datagram(length) => Err(Loss::TooLong),
        _ => Ok(()),
    }
}

fn report(ctx: &Context<'_>, loss: Loss, length: usize) -> Dropped {
    let (on, peer) = (ctx.channel().group().name(), ctx.channel().peer());
    // Each kind has its own line, so that a flood of one cannot use up the others' rate limit.
    let reason = match loss {
        Loss::Filtered => Dropped::Filtered,
        Loss::TooLong => {
            tracing::warn!(%on, %peer, length, "frame dropped: rewritten, it is longer than `max_frame` or a datagram");
            Dropped::Oversize
        }
        Loss::TooSlow => {
            tracing::warn!(%on, %peer, length, "frame dropped: the `regex` of `replace` searches far past each match");
            Dropped::Oversize
        }
        Loss::Split => {
            tracing::warn!(%on, %peer, length, "frame dropped: rewritten, it would be read as several");
            Dropped::Unencodable
        }
        Loss::NoMemory => {
            tracing::warn!(%on, %peer, length, "frame dropped: rewritten, it needs more memory than its client may hold");
            Dropped::QueueFull
        }
    };
    ctx.count_dropped(reason, 1);
    reason
}
