//! Reading a stream, and passing what was read to its handlers.

use std::io;

use super::tls::{TlsStream, handshake};
use super::{Transport, splice};
use crate::engine::budget;
use crate::engine::channel::buffers::DEFAULT_MAX_READ;
use crate::engine::channel::pacing::{self, Direction};
use crate::engine::channel::state::{CloseMode, Flags, Input};
use crate::engine::channel::{Channel, ChannelId, deadline, pair};
use crate::engine::event_loop::EventLoop;
use crate::engine::pipeline::message::Message;
use crate::engine::pipeline::{Event, dispatch};
use crate::stats::CloseReason;

/// The most that one channel reads in a turn, so that the others get their share.
const TURN_BYTES: usize = DEFAULT_MAX_READ;
const TURN_READS: usize = 16;

/// Reads until the stream would block, is paused, or has had its share of the turn.
pub(super) fn read(event_loop: &mut EventLoop, id: ChannelId) {
    let mut bytes = 0;
    for reads in 0.. {
        let EventLoop { channels, core, .. } = event_loop;
        let Some(channel) = channels.get_mut(id) else { return };
        if !channel.wants_input() {
            break;
        }
        if channel.transport.is_handshaking() {
            return handshake::enqueue(channel, core);
        }
        if bytes >= TURN_BYTES || reads == TURN_READS {
            return channel.make_ready(core);
        }
        bytes +=
            splice::try_splice(channels, core, id).unwrap_or_else(|| read_once(event_loop, id));
        dispatch::run_deferred(event_loop);
    }
    let (channel, core) = (&mut event_loop.channels[id], &mut event_loop.core);
    if channel.lifecycle.input() == Input::Ended && channel.flags.contains(Flags::ERROR_PENDING) {
        // The input has ended, so no read will report the error.
        let error = channel.transport.take_error();
        channel.fail(core, error.unwrap_or_else(|| io::ErrorKind::BrokenPipe.into()));
    } else if channel.flags.intersects(Flags::HUNG_UP | Flags::ERROR_PENDING) && channel.is_paused()
    {
        if channel.has_pending_error() {
            deadline::cancel(channel, core);
        }
        deadline::ensure(channel, core);
    }
}

/// Makes one read, and returns its length.
fn read_once(event_loop: &mut EventLoop, id: ChannelId) -> usize {
    let wanted = allowed_read(event_loop, id);
    let EventLoop { channels, core, read_buffer, .. } = event_loop;
    let channel = &mut channels[id];
    let Transport::Stream(stream) = &mut channel.transport else { return 0 };
    if wanted == 0 {
        return 0;
    }
    match stream.receive(&mut read_buffer[..wanted], &mut core.budget) {
        Ok(0) if channel.lifecycle.input() == Input::Reset => {
            channel.fail(core, io::ErrorKind::ConnectionReset.into())
        }
        Ok(0) => end_input(event_loop, id),
        Ok(read) => {
            let allowance = input_allowance(channel).map(|left| *left = left.saturating_sub(read));
            let is_short = channel.transport.tls().map_or(read < wanted, TlsStream::is_drained);
            if is_short && allowance.is_none() && trusts_short_reads(channel) {
                channel.flags -= Flags::READABLE;
            }
            channel.sizer.record(read);
            channel.count_read(read, core.now);
            if channel.is_closing() {
                pair::count_lost(channels, id, read);
            } else {
                pacing::spend(channel, Direction::Read, read);
                let buffer = std::mem::take(read_buffer);
                dispatch::deliver(event_loop, id, Message::Bytes(&buffer[..read]));
                event_loop.read_buffer = buffer;
            }
            return read;
        }
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => channel.flags -= Flags::READABLE,
        Err(error) if error.kind() == io::ErrorKind::Interrupted => channel.last_read = core.now,
        Err(error) => {
            let is_refused = channel.tls().is_some_and(|tls| tls.late_refusal().is_some());
            let lost = if is_refused { channel.totals.bytes_out as usize } else { 0 };
            channel.fail(core, error);
            pair::count_lost(channels, id, lost);
        }
    }
    0
}

/// The size of the next read, within the budget, an early end of input and the rate limit.
/// At 0 the channel has been paused, or its input has ended.
#[inline]
fn allowed_read(event_loop: &mut EventLoop, id: ChannelId) -> usize {
    let EventLoop { channels, core, .. } = event_loop;
    let channel = &channels[id];
    let (wanted, has_extras) = (channel.sizer.next(), channel.extras.is_some());
    if channel.is_closing() {
        return wanted;
    }
    let wanted = budget::affordable_read(channels, core, id, wanted);
    if !has_extras || wanted == 0 {
        return wanted;
    }
    let channel = &mut channels[id];
    match input_allowance(channel).copied() {
        Some(0) => {
            end_input(event_loop, id);
            0
        }
        Some(left) => wanted.min(left),
        None => pacing::allow(channel, core, Direction::Read, wanted),
    }
}

#[inline]
fn input_allowance(channel: &mut Channel) -> Option<&mut usize> {
    channel.extras.as_mut()?.input_allowance.as_mut()
}

/// Whether a short read proves that nothing is left, which saves the call that would block. On a
/// Unix socket, or after any of these flags, a short read can leave a FIN or more data behind.
#[inline]
pub(super) fn trusts_short_reads(channel: &Channel) -> bool {
    channel.transport.is_tcp()
        && !channel.flags.intersects(Flags::HUNG_UP | Flags::ERROR_PENDING | Flags::SAW_URGENT)
}

/// Handles the peer's FIN.
fn end_input(event_loop: &mut EventLoop, id: ChannelId) {
    let channel = &mut event_loop.channels[id];
    channel.lifecycle.end_input();
    channel.last_read = event_loop.core.now;
    if !channel.is_closing() && channel.transport.tls().is_some_and(TlsStream::is_truncated) {
        // What is whole still goes through, but nothing may take the stream for complete.
        if channel.flags.contains(Flags::RELAYED) {
            return channel.close(
                &mut event_loop.core,
                CloseReason::NoCloseNotify,
                CloseMode::Reset,
            );
        }
        channel.extras().input_allowance = Some(0);
        channel.lifecycle.note_reason(CloseReason::NoCloseNotify);
    }
    if !channel.is_closing() {
        channel.lifecycle.note_reason(channel.clean_end_reason());
        dispatch::fire(event_loop, id, Event::InputClosed);
    }
    event_loop.channels[id].mark_dirty(&mut event_loop.core);
}
