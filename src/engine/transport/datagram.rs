//! Receiving and sending datagrams, in batches.

use std::io;
use std::time::Duration;

use bytes::Buf;

use super::Transport;
use super::sys::{DatagramBatch, DatagramInfo, kernel_drops};
use crate::engine::buffer_pool;
use crate::engine::channel::flow::Pause;
use crate::engine::channel::state::{CloseMode, Flags};
use crate::engine::channel::{ChannelId, Role};
use crate::engine::event_loop::EventLoop;
use crate::engine::pipeline::message::{Frames, Message, Span};
use crate::stats::{CloseReason, Dropped};

/// The largest payload that UDP carries over IPv4.
pub const MAX_DATAGRAM: usize = 65_507;
const MAX_IPV6_DATAGRAM: usize = 65_527;

const BATCHES_A_TURN: usize = 4;
/// What all sessions of one socket may have waiting to be sent.
const SHARED_QUEUE: usize = 4 << 20;
const DROP_CHECK_DELAY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(1);

/// A router has asked for smaller packets. The kernel fragments from now on, and the server is fine.
fn is_path_mtu_notice(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMSGSIZE)
}

impl EventLoop {
    pub(super) fn read_datagrams(&mut self, id: ChannelId) {
        let mut batch = self.datagram_batch.take().unwrap_or_else(DatagramBatch::new);
        for _ in 0..BATCHES_A_TURN {
            if self
                .channel(id)
                .is_some_and(|channel| channel.wants_input() && !channel.is_closing())
            {
                self.read_batch(id, &mut batch);
            }
        }
        self.datagram_batch = Some(batch);
        if self.channel(id).is_some_and(|channel| channel.wants_input() && !channel.is_closing()) {
            self.make_ready(id);
        }
    }

    fn read_batch(&mut self, id: ChannelId, batch: &mut DatagramBatch) {
        let channel = &mut self.channels[id];
        let Some(socket) = channel.transport.socket() else { return };
        let is_shared = channel.transport.is_listening();
        let most = if is_shared { DatagramBatch::CAPACITY } else { 8 };
        let count = match batch.receive(socket, most) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return channel.flags -= Flags::READABLE;
            }
            Err(error) if is_shared => {
                tracing::warn!(listener = %channel.group().name(), %error, "cannot receive datagrams");
                // No edge is owed for the datagrams that still wait.
                self.pause(id, Pause::CAPACITY);
                self.schedule(RETRY, move |event_loop| event_loop.resume(id, Pause::CAPACITY));
                return;
            }
            Err(error) if is_path_mtu_notice(&error) => {
                return channel.flags -= Flags::ERROR_PENDING;
            }
            Err(error) => return self.fail(id, error),
        };
        // A short batch has emptied the queue, unless an error cut it short.
        if count < most && !channel.flags.contains(Flags::ERROR_PENDING) {
            channel.flags -= Flags::READABLE;
        }
        if channel.partner.is_some() {
            self.watch_kernel_drops(id);
        }
        for index in 0..count {
            let payload = batch.payload(index);
            let receiver =
                if is_shared { self.session_for(id, batch.route(index)) } else { Some(id) };
            if let Some(receiver) = receiver {
                self.deliver_datagram(
                    receiver,
                    Frames::bare(payload, &[Span::bare(0..payload.len())]),
                );
            }
        }
    }

    /// The kernel announces no drop, so a server's socket is asked a while after it had replies.
    fn watch_kernel_drops(&mut self, id: ChannelId) {
        if !std::mem::replace(&mut self.channels[id].extras().is_watching_drops, true) {
            self.schedule(DROP_CHECK_DELAY, move |event_loop| event_loop.collect_kernel_drops(id));
        }
    }

    pub(super) fn collect_kernel_drops(&mut self, id: ChannelId) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        let (Some(socket), Some(extras)) = (channel.transport.socket(), &mut channel.extras) else {
            return;
        };
        if !std::mem::take(&mut extras.is_watching_drops) {
            return;
        }
        let total = kernel_drops(socket);
        let datagrams = total.wrapping_sub(std::mem::replace(&mut extras.kernel_drops, total));
        if datagrams > 0 {
            let server = channel.group().name();
            tracing::warn!(%server, datagrams, "the kernel dropped replies; a larger recv_buffer takes larger bursts");
            self.count_for_client(id, Dropped::Kernel, datagrams as usize);
        }
    }

    pub(in crate::engine) fn deliver_datagram(&mut self, id: ChannelId, datagram: Frames<'_>) {
        let now = self.now();
        let over_budget = self.is_over_budget() && self.held_by_pair(id) > 0;
        let Some(channel) = self.channels.get_mut(id) else { return };
        channel.count_read(datagram.data.len(), now);
        // A connected socket stops reading when it is paused, and what it has read is within bounds.
        let is_full = (channel.is_paused() || over_budget) && channel.role != Role::Server;
        if channel.is_closing() || is_full {
            let reason = if is_full { Dropped::QueueFull } else { Dropped::Closed };
            tracing::warn!(on = %channel.group().name(), peer = %channel.peer(), %reason, "datagram dropped");
            return self.count_for_client(id, reason, 1);
        }
        self.deliver(id, Message::Frames(datagram));
        self.run_deferred();
    }

    pub(super) fn queue_datagram(&mut self, id: ChannelId, payload: &[u8]) {
        let now = self.now();
        let channel = &self.channels[id];
        let is_ipv6 = || channel.peer.is_some_and(|peer| peer.ip().to_canonical().is_ipv6());
        if payload.len() > MAX_DATAGRAM && (payload.len() > MAX_IPV6_DATAGRAM || !is_ipv6()) {
            tracing::warn!(peer = %channel.peer(), length = payload.len(), "frame dropped: too large for a datagram");
            self.count_for_client(id, Dropped::Unencodable, 1);
            return self.close_at_head(id, CloseReason::Unencodable, CloseMode::Graceful);
        }
        let (owner, route) = match &channel.transport {
            _ if !channel.accepts_writes() => return self.count_for_client(id, Dropped::Closed, 1),
            Transport::Session(session) => (session.table, Some(session.route)),
            _ => (id, None),
        };
        let before = self.channel(owner).map_or(usize::MAX, |owner| owner.queued());
        if route.is_some() {
            if before > SHARED_QUEUE {
                tracing::warn!(peer = %channel.peer(), "reply dropped: the socket cannot send");
                return self.count_for_client(id, Dropped::QueueFull, 1);
            }
            // The shared socket keeps no account of whose datagrams it holds.
            self.channels[id].count_written(payload.len(), now);
            self.mark_dirty(owner);
        }
        self.channels[id].count_frames_out(1);
        let outbox = self.channels[owner].outbox.get_or_insert_with(buffer_pool::take);
        outbox.bytes.extend_from_slice(payload);
        outbox.datagrams.push(DatagramInfo { length: payload.len(), route });
        self.outbox_changed(owner, before);
    }

    pub(super) fn send_datagrams(&mut self, id: ChannelId) {
        let now = self.now();
        let channel = &mut self.channels[id];
        let before = channel.queued();
        let Some(mut outbox) = channel.outbox.take_if(|_| channel.flags.contains(Flags::WRITABLE))
        else {
            return;
        };
        let batch = self.datagram_batch.get_or_insert_with(DatagramBatch::new);
        let (mut done, mut failure, mut has_retried) = (0, None, false);
        while let rest @ [first, ..] = &outbox.datagrams[done..] {
            let payload = &outbox.bytes[..first.length];
            let outcome = match (&channel.transport, channel.transport.socket()) {
                (Transport::MemoryDatagram(memory), _) => {
                    memory.borrow_mut().send(&[io::IoSlice::new(payload)]).map(|_| 1)
                }
                (Transport::Datagram(socket), _) if rest.len() == 1 => {
                    socket.send(payload).map(|_| 1)
                }
                (_, Some(socket)) => batch.send(socket, &outbox.bytes, rest),
                (_, None) => break,
            };
            let sent = match (outcome, &channel.transport) {
                (Ok(sent), _) => sent,
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => break,
                (Err(error), _) if is_path_mtu_notice(&error) && !has_retried => {
                    has_retried = true;
                    continue;
                }
                // One unreachable client must not hold up the others.
                (Err(error), Transport::Sessions(table)) => {
                    tracing::warn!(listener = %channel.group().name(), %error, "reply dropped");
                    table.bootstrap.child_profile.group.counters().add(Dropped::SendFailed, 1);
                    1
                }
                (Err(error), _) => {
                    failure = Some(error);
                    break;
                }
            };
            let length = rest[..sent].iter().map(|datagram| datagram.length).sum();
            outbox.bytes.advance(length);
            channel.count_written(length, now);
            done += sent;
        }
        outbox.datagrams.drain(..done);
        let unsent = outbox.datagrams.len();
        channel.outbox = Some(outbox);
        self.outbox_changed(id, before);
        if let Some(error) = failure {
            if !self.channels[id].flags.contains(Flags::EXPENDABLE) {
                self.count_for_client(id, Dropped::SendFailed, unsent);
            }
            self.fail(id, error);
        } else if unsent > 0 {
            self.channels[id].flags -= Flags::WRITABLE;
            self.schedule(RETRY, move |event_loop| {
                if let Some(channel) = event_loop.channels.get_mut(id) {
                    channel.flags |= Flags::WRITABLE;
                    event_loop.mark_dirty(id);
                }
            });
        }
    }
}
