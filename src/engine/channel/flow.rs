//! Flow control: pausing input, water marks on output, and coupling two channels.

use super::ChannelId;
use super::state::Flags;
use crate::engine::buffer_pool;
use crate::engine::event_loop::EventLoop;
use crate::engine::pipeline::dispatch::Deferred;

bitflags::bitflags! {
    /// Why a channel does not read. It reads again when every reason has gone.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Pause: u8 {
        /// The channel that its input is written to is above its water mark.
        const BACKPRESSURE = 1;
        const CONNECTING = 1 << 1;
        /// A queue that it shares with other channels is full.
        const QUEUE = 1 << 2;
        const PACING = 1 << 3;
        const MEMORY = 1 << 4;
        /// A listening channel is at its cap, or out of descriptors.
        const CAPACITY = 1 << 5;
    }
}

impl EventLoop {
    /// Datagrams for a paused session are dropped and counted, since their socket is shared.
    pub fn pause(&mut self, id: ChannelId, reason: Pause) {
        if let Some(channel) = self.channels.get_mut(id) {
            channel.paused |= reason;
        }
    }

    pub fn resume(&mut self, id: ChannelId, reason: Pause) {
        let now = self.now();
        let Some(channel) =
            self.channels.get_mut(id).filter(|channel| channel.paused.intersects(reason))
        else {
            return;
        };
        channel.paused -= reason;
        channel.last_read = now;
        if channel.paused.is_empty() && channel.flags.contains(Flags::READABLE) {
            self.make_ready(id);
        }
    }

    /// Pauses or resumes `source` according to whether `sink` is writable.
    pub fn apply_backpressure(&mut self, source: ChannelId, sink: ChannelId) {
        if self.channel(sink).is_none_or(|sink| sink.is_writable()) {
            self.resume(source, Pause::BACKPRESSURE);
        } else {
            self.pause(source, Pause::BACKPRESSURE);
        }
    }

    /// Makes two channels one connection: each closes the other, progress on either counts for
    /// both, and bytes that no handler needs may be spliced between them.
    pub fn couple(&mut self, client: ChannelId, server: ChannelId) {
        let (Some(first), Some(second)) = (self.channel(client), self.channel(server)) else {
            return;
        };
        let timeout = if first.is_datagram() { second.timeout } else { first.timeout };
        self.channels[client].partner = Some(server);
        self.channels[server].partner = Some(client);
        self.channels[server].timeout = timeout;
        self.mark_relayed(client);
        self.mark_relayed(server);
    }

    /// Makes a cut show as a reset, as it does on coupled channels. A peer takes its connection for
    /// open as soon as the kernel does, which is before the two sides can be coupled.
    pub fn mark_relayed(&mut self, id: ChannelId) {
        if let Some(channel) = self.channels.get_mut(id) {
            channel.flags |= Flags::RELAYED;
        }
    }

    /// Call after every change to an outbox, with what it held before.
    #[inline]
    pub(in crate::engine) fn outbox_changed(&mut self, id: ChannelId, before: usize) {
        let channel = &mut self.channels[id];
        let queued = channel.queued();
        let above = channel.flags.contains(Flags::ABOVE_WATER);
        // Bytes in a pipe are always past the mark: nothing more can be spliced behind them.
        let spliced = channel.outbox.as_ref().is_some_and(|outbox| outbox.pipe.is_some());
        let mark = if above { channel.profile().low_water } else { channel.profile().high_water };
        if above != (spliced || queued > mark) {
            channel.flags.toggle(Flags::ABOVE_WATER);
            self.deferred.push_back(Deferred::WritabilityChanged(id));
        }
        let mut unused_capacity = 0;
        if queued == 0
            && let Some(mut outbox) = channel.outbox.take()
        {
            unused_capacity = std::mem::take(&mut outbox.unused_capacity);
            buffer_pool::give(outbox);
            self.complete_flush(id, true);
        }
        self.charge(before + unused_capacity, queued);
    }
}
