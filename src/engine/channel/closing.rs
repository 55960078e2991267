//! How a channel ends: half-close, close and failure, and then its release from the loop.

use std::io;

use super::flow::Pause;
use super::state::{CloseMode, Flags, Phase};
use super::{Channel, ChannelId, Role, deadline, pair};
use crate::engine::event_loop::EventLoop;
use crate::engine::loop_core::{Deferred, LoopCore};
use crate::engine::pipeline::dispatch;
use crate::engine::transport::{self, StreamSocket, Transport};
use crate::stats::CloseReason;

impl Channel {
    pub(in crate::engine) fn end_input_early(&mut self, core: &mut LoopCore) {
        if self.is_datagram() {
            return;
        }
        let unread = self.transport.unread();
        // How much plaintext that is shows only later, so TLS keeps the count itself.
        let tls = self.transport.tls_mut().map(|tls| tls.end_input_after(unread));
        self.extras().input_allowance = Some(tls.map_or(unread, |()| usize::MAX));
        self.lifecycle.note_reason(CloseReason::Shutdown);
        self.flags |= Flags::READABLE;
        self.make_ready(core);
    }

    pub(in crate::engine) fn shutdown_output(&mut self, core: &mut LoopCore, reason: CloseReason) {
        if self.is_datagram() {
            return;
        }
        self.lifecycle.note_reason(reason);
        if self.accepts_writes() {
            self.lifecycle.request_fin();
            self.last_write = core.now;
            self.mark_dirty(core);
        }
    }

    /// Closes at the head of the pipeline, without passing any outbound handler.
    pub(in crate::engine) fn close(
        &mut self,
        core: &mut LoopCore,
        reason: CloseReason,
        mode: CloseMode,
    ) {
        let before = self.lifecycle.phase();
        if !self.lifecycle.close(reason, mode) {
            return;
        }
        if let Some(tls) = self.transport.tls_mut() {
            tls.abandon_handshake();
        }
        if before != Phase::Closing {
            core.deferred.push_back(Deferred::Deactivate(self.id));
        }
        if mode.is_immediate() || before == Phase::Connecting {
            return self.release_soon(core);
        }
        self.paused = Pause::empty();
        self.last_write = core.now;
        self.lifecycle.request_fin();
        deadline::cancel(self, core);
        self.make_ready(core);
        self.mark_dirty(core);
    }

    /// Closes a channel whose socket can no longer be used in either direction.
    pub(in crate::engine) fn fail(&mut self, core: &mut LoopCore, error: io::Error) {
        let (reason, mode) = match (error.kind(), self.role) {
            // EPIPE means that the peer ended cleanly, and then answered our data with a reset.
            (io::ErrorKind::BrokenPipe, _) => (self.clean_end_reason(), CloseMode::Graceful),
            (_, Role::Server) => (CloseReason::ServerReset, CloseMode::Reset),
            _ => (CloseReason::ClientReset, CloseMode::Reset),
        };
        if !self.is_closing() {
            self.extras().error = Some(error);
        }
        self.close(core, reason, mode);
        self.release_soon(core);
    }

    /// Queues the [`release`] of a channel that is closing.
    pub(in crate::engine) fn release_soon(&mut self, core: &mut LoopCore) {
        if self.lifecycle.release() {
            core.deferred.push_back(Deferred::Release(self.id));
        }
    }

    /// The reason for a FIN from this channel's peer.
    pub(in crate::engine) fn clean_end_reason(&self) -> CloseReason {
        match self.role {
            Role::Server => CloseReason::ServerClosed,
            Role::Client | Role::Listener => CloseReason::ClientClosed,
        }
    }
}

/// Takes the channel off the loop, and closes its socket.
pub(in crate::engine) fn release(event_loop: &mut EventLoop, id: ChannelId) {
    let EventLoop { channels, core, .. } = event_loop;
    let Some(channel) = channels.get_mut(id) else { return };
    let reset = needs_reset(channel);
    deadline::cancel(channel, core);
    let undelivered = channel.transport.tls_mut().map_or(0, |tls| tls.release(&mut core.budget));
    let lost = undelivered + discarded_input(channel) + channel.discard_output(core);
    dispatch::drop_handlers(channel, core);
    pair::count_lost(channels, id, lost);
    transport::detach(event_loop, id, reset);
    let Some(mut channel) = event_loop.channels.remove(id) else { return };
    if let Some(reason) = channel.close_reason() {
        channel.counters().add(reason, 1);
    }
    let Some(extras) = &mut channel.extras else { return };
    let promises = std::mem::take(&mut extras.promises);
    log_errors(&channel);
    promises.complete_close(event_loop, &channel);
}

/// Whether the peer must see a reset, so that a truncated stream does not look complete.
fn needs_reset(channel: &Channel) -> bool {
    // The other end of a local stream is in this process, and would otherwise stay half open.
    let is_local = matches!(channel.transport.stream_socket(), Some(StreamSocket::Local(..)));
    channel.outbox.is_some()
        || matches!(channel.close_mode(), CloseMode::Reset | CloseMode::Abort)
        || pair::is_truncated(channel)
        || (is_local && channel.close_mode().is_immediate())
}

/// The input that an immediate close leaves in the kernel, as it does when the stream was paused.
fn discarded_input(channel: &Channel) -> usize {
    let is_stream = matches!(channel.transport, Transport::Stream(_));
    if is_stream && channel.close_mode().is_immediate() { channel.transport.unread() } else { 0 }
}

fn log_errors(channel: &Channel) {
    // The outcome of a health check is logged only when it changes the server's state.
    let is_check = channel.is_background() && channel.role == Role::Server;
    let Some(extras) = channel.extras.as_ref().filter(|_| !is_check) else { return };
    let (on, peer, lost_bytes) = (channel.group().name(), channel.peer(), extras.lost_bytes);
    let reason = channel.close_reason().map(tracing::field::display);
    let side = if channel.role == Role::Server { "server" } else { "client" };
    let carried_data =
        channel.totals.bytes_in + channel.totals.bytes_out > extras.discounted_input.into();
    match &extras.error {
        // Port checks routinely end with a reset, so a connection that was never used is not logged.
        Some(error)
            if error.kind() != io::ErrorKind::BrokenPipe
                && (carried_data || channel.partner().is_some()) =>
        {
            tracing::warn!(%on, %peer, reason, %error, lost_bytes, "connection broken by the {side}");
        }
        _ if lost_bytes > 0 => {
            tracing::warn!(%on, %peer, reason, lost_bytes, "bytes to or from the {side} were lost in closing")
        }
        _ => {}
    }
}
