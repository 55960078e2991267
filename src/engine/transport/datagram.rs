//! Receiving and sending datagrams, in batches.

use std::io;
use std::time::Duration;

use bytes::Buf;

use super::sys::{DatagramBatch, DatagramInfo, kernel_drops};
use super::{Transport, sessions};
use crate::engine::buffer_pool;
use crate::engine::channel::flow::Pause;
use crate::engine::channel::state::{CloseMode, Flags};
use crate::engine::channel::table::Channels;
use crate::engine::channel::{Channel, ChannelId, Role, pair};
use crate::engine::event_loop::EventLoop;
use crate::engine::loop_core::LoopCore;
use crate::engine::pipeline::dispatch;
use crate::engine::pipeline::message::{Frames, Message, Span};
use crate::stats::{CloseReason, Dropped};

/// The largest payload that UDP carries over IPv4.
pub const MAX_DATAGRAM: usize = 65_507;
const MAX_IPV6_DATAGRAM: usize = 65_527;

const BATCHES_A_TURN: usize = 4;
/// The most output that all sessions of one socket may have queued.
const SHARED_QUEUE: usize = 4 << 20;
const DROP_CHECK_DELAY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(1);

/// Whether a router has asked for smaller packets. The kernel fragments from then on, so this is
/// not a failure of the server.
fn is_path_mtu_notice(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMSGSIZE)
}

/// A connected socket also queues each error, and the queue takes room from its receive buffer.
fn clear_error_queue(channel: &Channel) {
    let Transport::Datagram(socket) = &channel.transport else { return };
    while socket.recv_with_flags(&mut [], libc::MSG_ERRQUEUE).is_ok() {}
}

/// The device's queue is full, which a socket that asks for all errors is told.
fn is_device_full(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOBUFS)
}

impl Channel {
    #[inline]
    pub fn fits_datagram(&self, length: usize) -> bool {
        let is_ipv6 = || self.peer.is_some_and(|peer| peer.ip().to_canonical().is_ipv6());
        length <= MAX_DATAGRAM || (length <= MAX_IPV6_DATAGRAM && is_ipv6())
    }
}

pub(super) fn read(event_loop: &mut EventLoop, id: ChannelId) {
    let can_read = |channel: &Channel| channel.wants_input() && !channel.is_closing();
    let mut batch = event_loop.core.datagram_batch.take().unwrap_or_else(DatagramBatch::new);
    for _ in 0..BATCHES_A_TURN {
        if event_loop.channel(id).is_some_and(can_read) {
            read_batch(event_loop, id, &mut batch);
        }
    }
    event_loop.core.datagram_batch = Some(batch);
    if let Some(channel) = event_loop.channels.get_mut(id).filter(|channel| can_read(channel)) {
        channel.make_ready(&mut event_loop.core);
    }
}

fn read_batch(event_loop: &mut EventLoop, id: ChannelId, batch: &mut DatagramBatch) {
    let channel = &mut event_loop.channels[id];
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
            // Retry on a timer, because no new event will report the datagrams that still wait.
            event_loop.pause(id, Pause::CAPACITY);
            event_loop.schedule(RETRY, move |event_loop| event_loop.resume(id, Pause::CAPACITY));
            return;
        }
        Err(error) if is_path_mtu_notice(&error) => {
            clear_error_queue(channel);
            return channel.flags -= Flags::ERROR_PENDING;
        }
        Err(error) => return channel.fail(&mut event_loop.core, error),
    };
    // A short batch has emptied the queue, unless an error cut it short.
    if count < most && !channel.flags.contains(Flags::ERROR_PENDING) {
        channel.flags -= Flags::READABLE;
    }
    if channel.partner().is_some() {
        watch_kernel_drops(channel, &mut event_loop.core);
    }
    for index in 0..count {
        let payload = batch.payload(index);
        let receiver = if is_shared {
            sessions::find_or_open(event_loop, id, batch.route(index))
        } else {
            Some(id)
        };
        if let Some(receiver) = receiver {
            deliver(event_loop, receiver, Frames::bare(payload, &[Span::bare(0..payload.len())]));
        }
    }
}

/// Schedules a check of a server socket that has had replies, because the kernel reports no drop by itself.
fn watch_kernel_drops(channel: &mut Channel, core: &mut LoopCore) {
    if !std::mem::replace(&mut channel.extras().is_watching_drops, true) {
        let id = channel.id;
        core.schedule(DROP_CHECK_DELAY, move |event_loop| {
            collect_kernel_drops(&mut event_loop.channels, id)
        });
    }
}

pub(super) fn collect_kernel_drops(channels: &mut Channels, id: ChannelId) {
    let Some(channel) = channels.get_mut(id) else { return };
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
        pair::count_for_client(channels, id, Dropped::Kernel, datagrams as usize);
    }
}

pub(in crate::engine) fn deliver(event_loop: &mut EventLoop, id: ChannelId, datagram: Frames<'_>) {
    let now = event_loop.now();
    let over_budget = event_loop.is_over_budget() && event_loop.held_by_pair(id) > 0;
    let Some(channel) = event_loop.channels.get_mut(id) else { return };
    channel.count_read(datagram.data.len(), now);
    // Only a session drops. A connected socket stops reading when paused, so its excess is bounded.
    let is_full = (channel.is_paused() || over_budget) && channel.role != Role::Server;
    if channel.is_closing() || is_full {
        let reason = if is_full { Dropped::QueueFull } else { Dropped::Closed };
        tracing::warn!(on = %channel.group().name(), peer = %channel.peer(), %reason, "datagram dropped");
        return event_loop.count_for_client(id, reason, 1);
    }
    dispatch::deliver(event_loop, id, Message::Frames(datagram));
    dispatch::run_deferred(event_loop);
}

pub(super) fn queue(channels: &mut Channels, core: &mut LoopCore, id: ChannelId, payload: &[u8]) {
    let channel = &channels[id];
    if !channel.fits_datagram(payload.len()) {
        tracing::warn!(peer = %channel.peer(), length = payload.len(), "frame dropped: too large for a datagram");
        pair::count_for_client(channels, id, Dropped::Unencodable, 1);
        return channels[id].close(core, CloseReason::Unencodable, CloseMode::Graceful);
    }
    let (owner, route) = match &channel.transport {
        _ if !channel.accepts_writes() => {
            return pair::count_for_client(channels, id, Dropped::Closed, 1);
        }
        Transport::Session(session) => (session.table, Some(session.route)),
        _ => (id, None),
    };
    let before = channels.get(owner).map_or(usize::MAX, |owner| owner.queued());
    if route.is_some() {
        if before > SHARED_QUEUE {
            tracing::warn!(peer = %channel.peer(), "reply dropped: the socket cannot send");
            return pair::count_for_client(channels, id, Dropped::QueueFull, 1);
        }
        // Count it now, because the shared socket does not record which session queued a datagram.
        channels[id].count_written(payload.len(), core.now);
        channels[owner].mark_dirty(core);
    }
    channels[id].count_frames_out(1);
    let outbox = channels[owner].outbox.get_or_insert_with(buffer_pool::take);
    outbox.bytes.extend_from_slice(payload);
    outbox.datagrams.push(DatagramInfo { length: payload.len(), route });
    channels[owner].outbox_changed(core, before);
}

pub(super) fn write(channels: &mut Channels, core: &mut LoopCore, id: ChannelId) {
    let channel = &mut channels[id];
    let before = channel.queued();
    let Some(mut outbox) = channel.outbox.take_if(|_| channel.flags.contains(Flags::WRITABLE))
    else {
        return;
    };
    let batch = core.datagram_batch.get_or_insert_with(DatagramBatch::new);
    let (mut done, mut failure, mut has_retried) = (0, None, false);
    while let rest @ [first, ..] = &outbox.datagrams[done..] {
        let payload = &outbox.bytes[..first.length];
        let outcome = match (&channel.transport, channel.transport.socket()) {
            #[cfg(test)]
            (Transport::MemoryDatagram(memory), _) => {
                memory.borrow_mut().send(&[io::IoSlice::new(payload)]).map(|_| 1)
            }
            (Transport::Datagram(socket), _) if rest.len() == 1 => socket.send(payload).map(|_| 1),
            (_, Some(socket)) => batch.send(socket, &outbox.bytes, rest),
            (_, None) => break,
        };
        let sent = match (outcome, &channel.transport) {
            (Ok(sent), _) => sent,
            (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => break,
            (Err(error), Transport::Datagram(_)) if is_device_full(&error) => break,
            (Err(error), _) if is_path_mtu_notice(&error) && !has_retried => {
                clear_error_queue(channel);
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
        channel.count_written(length, core.now);
        done += sent;
    }
    outbox.datagrams.drain(..done);
    let unsent = outbox.datagrams.len();
    channel.outbox = Some(outbox);
    channel.outbox_changed(core, before);
    if let Some(error) = failure {
        if !channels[id].flags.contains(Flags::EXPENDABLE) {
            pair::count_for_client(channels, id, Dropped::SendFailed, unsent);
        }
        channels[id].fail(core, error);
    } else if unsent > 0 {
        channels[id].flags -= Flags::WRITABLE;
        core.schedule(RETRY, move |event_loop| {
            if let Some(channel) = event_loop.channels.get_mut(id) {
                channel.flags |= Flags::WRITABLE;
                channel.mark_dirty(&mut event_loop.core);
            }
        });
    }
}
