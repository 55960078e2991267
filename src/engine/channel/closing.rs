//! How channels end: half-close, graceful close and reset, and the count of what is lost by them.

use std::io;

use super::flow::Pause;
use super::{Channel, ChannelId, Role, State};
use crate::engine::event_loop::EventLoop;
use crate::engine::pipeline::Event;
use crate::engine::pipeline::dispatch::Deferred;
use crate::engine::transport::{Stream, Transport};
use crate::stats::{CloseReason, Stat};

/// How a channel closes. A coupled channel closes in the same mode as its partner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseMode {
    /// Writes the queued output, then sends FIN. It gives up after the half-close timeout without progress.
    Graceful,
    /// Like `Graceful`, but gives up after a few seconds without progress.
    GracefulBrief,
    /// Writes the queued output, then sends a reset. It gives up after a few seconds without progress.
    Reset,
    /// Closes at once and discards what is queued. The peer sees a reset if that truncates the stream.
    Immediate,
    /// Like `Immediate`, but the peer always sees a reset.
    Abort,
}

impl CloseMode {
    fn is_immediate(self) -> bool {
        matches!(self, Self::Immediate | Self::Abort)
    }
}

fn is_clean_end(reason: CloseReason) -> bool {
    matches!(reason, CloseReason::ClientClosed | CloseReason::ServerClosed)
}

impl Channel {
    pub(in crate::engine) fn ends_with_reset(&self) -> bool {
        self.close_mode == CloseMode::Reset
    }

    fn ends_at_once(&self) -> bool {
        self.close_mode.is_immediate()
    }

    /// Whether the other end must see a reset: a stream that was cut short must not look complete.
    fn is_cut_short(&self) -> bool {
        // Its other end, in this process, would otherwise stay half open.
        let is_local = matches!(self.transport, Transport::Stream(Stream::Local(..)));
        self.outbox.is_some()
            || self.ends_with_reset()
            || self.is_relay_cut_off()
            || self.close_mode == CloseMode::Abort
            || (is_local && self.ends_at_once())
    }

    /// Whether the daemon ends it before its partner has said all that it had to say.
    fn is_relay_cut_off(&self) -> bool {
        self.state & (State::RELAYED | State::OUTPUT_DONE) == State::RELAYED && self.ends_at_once()
    }
}

impl EventLoop {
    /// Sends FIN after what has been written. The channel closes once its input has ended too.
    /// `reason` says which side ended first. Datagram channels have no half-close, and time out instead.
    pub fn shutdown_output(&mut self, id: ChannelId, reason: CloseReason) {
        let now = self.now();
        let Some(channel) = self.channels.get_mut(id).filter(|channel| !channel.is_datagram())
        else {
            return;
        };
        channel.reason.get_or_insert(reason);
        if channel.accepts_writes() {
            channel.state |= State::OUTPUT_ENDING;
            channel.last_write = now;
            self.mark_dirty(id);
        }
    }

    pub(in crate::engine) fn close_at_head(
        &mut self,
        id: ChannelId,
        reason: CloseReason,
        mode: CloseMode,
    ) {
        let now = self.now();
        let Some(channel) = self.channels.get_mut(id) else { return };
        let immediate = mode.is_immediate();
        if channel.state.contains(State::RELEASING) || (channel.is_closing() && !immediate) {
            return;
        }
        if channel.reason.is_none() || !is_clean_end(reason) {
            channel.reason = Some(reason);
        }
        channel.close_mode = mode;
        if !channel.is_closing() {
            channel.state |= State::CLOSING;
            self.deferred.push_back(Deferred::Deactivate(id));
        }
        if immediate || channel.state.contains(State::CONNECTING) {
            return self.release_soon(id);
        }
        channel.paused = Pause::empty();
        channel.last_write = now;
        channel.state |= State::OUTPUT_ENDING;
        self.stop_supervising(id);
        self.make_ready(id);
        self.mark_dirty(id);
    }

    /// The peer's FIN has been read.
    pub(in crate::engine) fn end_input(&mut self, id: ChannelId) {
        let now = self.now();
        let channel = &mut self.channels[id];
        channel.state |= State::INPUT_DONE;
        channel.last_read = now;
        if !channel.is_closing() {
            let reason = channel.by_side(CloseReason::ClientClosed, CloseReason::ServerClosed);
            channel.reason.get_or_insert(reason);
            self.fire(id, Event::InputClosed);
        }
        self.mark_dirty(id);
    }

    /// The socket is of no more use in either direction.
    pub(in crate::engine) fn fail(&mut self, id: ChannelId, error: io::Error) {
        let channel = &mut self.channels[id];
        // EPIPE is a reset that answers our data after the peer's own clean end.
        let (reason, mode) = match error.kind() {
            io::ErrorKind::BrokenPipe => (
                channel.by_side(CloseReason::ClientClosed, CloseReason::ServerClosed),
                CloseMode::Graceful,
            ),
            _ => (
                channel.by_side(CloseReason::ClientReset, CloseReason::ServerReset),
                CloseMode::Reset,
            ),
        };
        if !channel.is_closing() {
            channel.extras().error = Some(error);
        }
        self.close_at_head(id, reason, mode);
        self.release_soon(id);
    }

    pub(in crate::engine) fn release_soon(&mut self, id: ChannelId) {
        let state = &mut self.channels[id].state;
        if !state.contains(State::RELEASING) {
            *state |= State::RELEASING;
            self.deferred.push_back(Deferred::Release(id));
        }
    }

    /// Counts bytes that will never arrive. They are logged when the channel goes.
    pub(in crate::engine) fn count_lost(&mut self, id: ChannelId, bytes: usize) {
        if bytes > 0 && !self.channels[id].state.contains(State::EXPENDABLE) {
            self.channels[id].extras().lost_bytes += bytes;
            self.count_for_client(id, Stat::LostBytes, bytes);
        }
    }

    /// A stream that the daemon cuts off may have been paused, with input waiting in the kernel.
    fn discard_input(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        if matches!(channel.transport, Transport::Stream(_)) && channel.ends_at_once() {
            self.count_lost(id, channel.transport.unread());
        }
    }

    pub(in crate::engine) fn discard_output(&mut self, id: ChannelId) {
        let Some(outbox) = &mut self.channels[id].outbox else { return };
        let queued = outbox.len();
        let lost = queued - size_of_val(outbox.datagrams.as_slice());
        outbox.pipe = None;
        outbox.bytes.clear();
        outbox.datagrams.clear();
        self.count_lost(id, lost);
        self.complete_flush(id, false);
        self.outbox_changed(id, queued);
    }

    /// Takes the channel off the loop, and closes its socket.
    pub(in crate::engine) fn release(&mut self, id: ChannelId) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        let abrupt = channel.is_cut_short();
        self.stop_supervising(id);
        self.discard_input(id);
        self.discard_output(id);
        self.drop_handlers(id);
        self.detach_transport(id, abrupt);
        let Some(mut channel) = self.channels.remove(id) else { return };
        if let Some(reason) = channel.reason {
            channel.counters().add(reason, 1);
        }
        let Some(extras) = &mut channel.extras else { return };
        let promises = std::mem::take(&mut extras.promises);
        log_errors(&channel);
        if let Some(listener) = promises.connect {
            let cancelled = io::Error::new(io::ErrorKind::Interrupted, "the connect was cancelled");
            self.catch_panic(|event_loop| listener(event_loop, Err(cancelled)));
        }
        for listener in promises.close {
            self.catch_panic(|event_loop| listener(event_loop, &channel));
        }
    }
}

fn log_errors(channel: &Channel) {
    let Some(extras) = &channel.extras else { return };
    let (on, peer, lost_bytes) = (channel.group().name(), channel.peer(), extras.lost_bytes);
    let reason = channel.reason.map(tracing::field::display);
    let side = if channel.role == Role::Server { "server" } else { "client" };
    let carried_data =
        channel.totals.bytes_in + channel.totals.bytes_out > extras.discounted_input.into();
    match &extras.error {
        // Port checks end with a reset as a matter of course.
        Some(error)
            if error.kind() != io::ErrorKind::BrokenPipe
                && (carried_data || channel.partner.is_some()) =>
        {
            tracing::warn!(%on, %peer, reason, %error, lost_bytes, "connection broken by the {side}");
        }
        _ if lost_bytes > 0 => {
            tracing::warn!(%on, %peer, reason, lost_bytes, "bytes to or from the {side} were lost in closing")
        }
        _ => {}
    }
}
