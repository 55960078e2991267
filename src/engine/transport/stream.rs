//! Reading and writing TCP and Unix streams.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::rc::Rc;

use bytes::Buf;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Socket;

use super::Transport;
use super::local::ResetFlag;
use super::memory::Memory;
use crate::engine::buffer_pool;
use crate::engine::channel::buffers::DEFAULT_MAX_READ;
use crate::engine::channel::pacing::Direction;
use crate::engine::channel::state::{CloseMode, Flags, Input, Output, Phase};
use crate::engine::channel::{Channel, ChannelId};
use crate::engine::event_loop::EventLoop;
use crate::engine::pipeline::message::Message;
use crate::stats::CloseReason;

/// What one channel may read in a turn before the others have had theirs.
const TURN_BYTES: usize = DEFAULT_MAX_READ;
const TURN_READS: usize = 16;
/// From this size a write goes to the socket at once: batching would gain less than the copy costs.
const WRITE_THROUGH: usize = 32 << 10;

pub(in crate::engine) enum Stream {
    Tcp(Socket),
    Unix(Socket),
    Local(Socket, ResetFlag),
    Memory(Rc<RefCell<Memory>>),
}

/// The two calls that every message costs go straight to the kernel: in a threaded process, libc
/// wraps each in atomic operations for thread cancellation.
impl Stream {
    pub fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Tcp(socket) | Self::Unix(socket) | Self::Local(socket, _) => Some(socket),
            Self::Memory(_) => None,
        }
    }

    #[inline]
    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) | Self::Unix(socket) => {
                Ok(recv(socket, buffer, RecvFlags::empty())?.0)
            }
            Self::Local(socket, reset) => match recv(socket, buffer, RecvFlags::empty())?.0 {
                0 if reset.is_raised() => Err(io::ErrorKind::ConnectionReset.into()),
                read => Ok(read),
            },
            Self::Memory(memory) => memory.borrow_mut().receive(buffer),
        }
    }

    #[inline]
    fn send(&self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        let parts = [IoSlice::new(first), IoSlice::new(second)];
        match self {
            Self::Tcp(socket) | Self::Unix(socket) | Self::Local(socket, _)
                if second.is_empty() =>
            {
                Ok(send(socket, first, SendFlags::NOSIGNAL)?)
            }
            Self::Tcp(socket) | Self::Unix(socket) | Self::Local(socket, _) => {
                socket.send_vectored(&parts)
            }
            Self::Memory(memory) => memory.borrow_mut().send(&parts),
        }
    }
}

impl Channel {
    /// Whether a short read proves that nothing is left, which saves the call that would block. On
    /// a Unix socket, or after any of these flags, it can leave a FIN or more data behind.
    pub(super) fn trusts_short_reads(&self) -> bool {
        matches!(self.transport, Transport::Stream(Stream::Tcp(_)))
            && !self.flags.intersects(Flags::HUNG_UP | Flags::ERROR_PENDING | Flags::SAW_URGENT)
    }

    fn input_allowance(&mut self) -> Option<&mut usize> {
        self.extras.as_mut()?.input_allowance.as_mut()
    }
}

impl EventLoop {
    /// Ends a stream's input after what the kernel has already received, as if the peer had ended it there.
    pub fn end_input_early(&mut self, id: ChannelId) {
        let Some(channel) = self.channels.get_mut(id).filter(|channel| !channel.is_datagram())
        else {
            return;
        };
        channel.extras().input_allowance = Some(channel.transport.unread());
        channel.lifecycle.note_reason(CloseReason::Shutdown);
        channel.flags |= Flags::READABLE;
        self.make_ready(id);
    }

    pub(super) fn read_stream(&mut self, id: ChannelId) {
        let mut bytes = 0;
        for reads in 0.. {
            let Some(channel) = self.channels.get(id) else { return };
            if !channel.wants_input() {
                break;
            }
            if bytes >= TURN_BYTES || reads == TURN_READS {
                return self.make_ready(id);
            }
            bytes += self.try_splice(id).unwrap_or_else(|| self.read_once(id));
            self.run_deferred();
        }
        let channel = &self.channels[id];
        if channel.lifecycle.input() == Input::Ended && channel.flags.contains(Flags::ERROR_PENDING)
        {
            // No read is left to report it.
            let error = channel.transport.take_error();
            self.fail(id, error.unwrap_or_else(|| io::ErrorKind::BrokenPipe.into()));
        } else if channel.flags.intersects(Flags::HUNG_UP | Flags::ERROR_PENDING)
            && channel.is_paused()
        {
            if channel.has_pending_error() {
                self.stop_supervising(id);
            }
            self.watch_progress(id);
        }
    }

    fn read_once(&mut self, id: ChannelId) -> usize {
        let now = self.now();
        let mut wanted = self.channels[id].sizer.next();
        if !self.channels[id].is_closing() {
            wanted = self.affordable_read(id, wanted);
            if self.channels[id].extras.is_some() && wanted > 0 {
                wanted = self.limited_read(id, wanted);
            }
        }
        let channel = &mut self.channels[id];
        let Transport::Stream(stream) = &channel.transport else { return 0 };
        if wanted == 0 {
            return 0;
        }
        match stream.receive(&mut self.read_buffer[..wanted]) {
            Ok(0) if channel.lifecycle.input() == Input::Reset => {
                self.fail(id, io::ErrorKind::ConnectionReset.into())
            }
            Ok(0) => self.end_input(id),
            Ok(read) => {
                let allowance =
                    channel.input_allowance().map(|left| *left = left.saturating_sub(read));
                if read < wanted && allowance.is_none() && channel.trusts_short_reads() {
                    channel.flags -= Flags::READABLE;
                }
                channel.sizer.record(read);
                channel.count_read(read, now);
                if channel.is_closing() {
                    self.count_lost(id, read);
                } else {
                    if channel.extras.is_some() {
                        self.spend_pace(id, Direction::Read, read);
                    }
                    let buffer = std::mem::take(&mut self.read_buffer);
                    self.deliver(id, Message::Bytes(&buffer[..read]));
                    self.read_buffer = buffer;
                }
                return read;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                channel.flags -= Flags::READABLE
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.fail(id, error),
        }
        0
    }

    /// Applies an early end and a pace. At 0 the channel has ended its input, or has been paused.
    fn limited_read(&mut self, id: ChannelId, wanted: usize) -> usize {
        match self.channels[id].input_allowance().copied() {
            Some(0) => {
                self.end_input(id);
                0
            }
            Some(left) => wanted.min(left),
            None => self.paced(id, Direction::Read, wanted),
        }
    }

    #[inline]
    pub(super) fn queue_bytes(&mut self, id: ChannelId, mut bytes: &[u8]) {
        let channel = &self.channels[id];
        let before = channel.queued();
        if bytes.len() >= WRITE_THROUGH || before + bytes.len() > channel.profile().high_water {
            match self.send(id, bytes) {
                Ok(taken) => bytes = &bytes[taken..],
                Err(error) => {
                    self.outbox_changed(id, before);
                    self.count_lost(id, bytes.len());
                    return self.write_failed(id, error);
                }
            }
        }
        if !bytes.is_empty() {
            let outbox = self.channels[id].outbox.get_or_insert_with(buffer_pool::take);
            outbox.bytes.extend_from_slice(bytes);
        }
        self.outbox_changed(id, before);
    }

    /// Makes one write of the queued output and then of `more`, and says how much of `more` was taken.
    #[inline]
    fn send(&mut self, id: ChannelId, more: &[u8]) -> io::Result<usize> {
        let now = self.now();
        if !self.channels[id].flags.contains(Flags::WRITABLE) || !self.drain_pipe(id)? {
            return Ok(0);
        }
        let channel = &self.channels[id];
        let may_be_paced = channel.extras.is_some();
        let total = channel.queued() + more.len();
        let offered =
            if may_be_paced && total > 0 { self.paced(id, Direction::Write, total) } else { total };
        let channel = &mut self.channels[id];
        let Transport::Stream(stream) = &channel.transport else { return Ok(0) };
        if offered == 0 {
            return Ok(0);
        }
        let queued = channel
            .outbox
            .as_ref()
            .map_or(&[][..], |outbox| &outbox.bytes[..offered.min(outbox.bytes.len())]);
        let written = match stream.send(queued, &more[..offered - queued.len()]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            outcome => outcome?,
        };
        let from_queue = written.min(queued.len());
        if let Some(outbox) = &mut channel.outbox {
            outbox.bytes.advance(from_queue);
        }
        if written > 0 {
            channel.count_written(written, now);
        }
        if written < offered {
            // A short write means a full buffer, after which the kernel owes us an edge.
            channel.flags -= Flags::WRITABLE;
        } else if offered < total {
            self.mark_dirty(id);
        }
        if may_be_paced {
            self.spend_pace(id, Direction::Write, written);
        }
        Ok(written - from_queue)
    }

    #[inline]
    pub(super) fn write_stream(&mut self, id: ChannelId) {
        let before = self.channels[id].queued();
        if before > 0 {
            let outcome = self.send(id, &[]);
            self.outbox_changed(id, before);
            if let Err(error) = outcome {
                self.write_failed(id, error);
            }
            if let Some(outbox) = &mut self.channels[id].outbox {
                let (before, after) = outbox.shrink();
                self.charge(before, after);
            }
        }
        if self.channels[id].lifecycle.is_half_closed() {
            self.advance_close(id);
        }
    }

    /// A failed write ends that direction only, since a reply may still be readable.
    pub(super) fn write_failed(&mut self, id: ChannelId, error: io::Error) {
        let channel = &mut self.channels[id];
        channel.lifecycle.end_output();
        channel.flags |= Flags::READABLE;
        if error.kind() != io::ErrorKind::BrokenPipe {
            channel.lifecycle.note_reset();
        }
        let input_done = channel.lifecycle.input() == Input::Ended;
        self.discard_output(id);
        if input_done {
            self.fail(id, error);
        } else {
            self.make_ready(id);
        }
    }

    /// Takes a stream of which one direction has ended, or is to end, as far as it can go.
    fn advance_close(&mut self, id: ChannelId) {
        let channel = &mut self.channels[id];
        if channel.lifecycle.phase() == Phase::Releasing {
            return;
        }
        let fin_is_due = channel.lifecycle.output() == Output::Ending;
        if fin_is_due && channel.outbox.is_none() && !channel.ends_with_reset() {
            channel.lifecycle.end_output();
            // With the input done, the close that comes next sends the FIN.
            if channel.lifecycle.input() != Input::Ended
                && let Some(socket) = channel.transport.socket()
            {
                // It fails only after a reset, which the next read reports.
                let _ = socket.shutdown(Shutdown::Write);
            }
        }
        if channel.is_closing() {
            self.continue_closing(id);
        } else if channel.lifecycle.input() == Input::Ended
            && channel.lifecycle.output() == Output::Ended
        {
            let reason = channel.by_side(CloseReason::ClientClosed, CloseReason::ServerClosed);
            self.close_at_head(id, reason, CloseMode::Graceful);
            self.release_soon(id);
        } else {
            self.watch_progress(id);
        }
    }
}
