//! Queueing and writing a stream's output, and sending its FIN.

use std::io;
use std::net::Shutdown;

use bytes::Buf;

use super::{Transport, splice};
use crate::engine::buffer_pool;
use crate::engine::channel::pacing::{self, Direction};
use crate::engine::channel::state::{CloseMode, Flags, Input, Output, Phase};
use crate::engine::channel::{Channel, deadline};
use crate::engine::loop_core::LoopCore;

/// From this size a write goes to the socket at once: batching would gain less than the copy costs.
const WRITE_THROUGH: usize = 32 << 10;

/// One stream's output. The methods that can fail return the number of bytes lost, for the caller to count.
pub(super) struct StreamOutput<'a> {
    pub channel: &'a mut Channel,
    pub core: &'a mut LoopCore,
}

impl StreamOutput<'_> {
    /// Adds `bytes` to the outbox. It writes first if they are many, or would pass the high-water mark.
    #[inline]
    #[must_use]
    pub fn queue(&mut self, mut bytes: &[u8]) -> usize {
        let before = self.channel.queued();
        if bytes.len() >= WRITE_THROUGH || before + bytes.len() > self.channel.profile().high_water
        {
            match self.send(bytes) {
                Ok(taken) => bytes = &bytes[taken..],
                Err(error) => {
                    self.channel.outbox_changed(self.core, before);
                    return bytes.len() + self.fail(error);
                }
            }
        }
        if !bytes.is_empty() {
            self.channel
                .outbox
                .get_or_insert_with(buffer_pool::take)
                .bytes
                .extend_from_slice(bytes);
        }
        self.channel.outbox_changed(self.core, before);
        0
    }

    /// Writes the outbox, and then advances a close or half-close that waits for it.
    #[inline]
    #[must_use]
    pub fn write(&mut self) -> usize {
        let (before, mut lost) = (self.channel.queued(), 0);
        if before > 0 {
            let outcome = self.send(&[]);
            self.channel.outbox_changed(self.core, before);
            if let Err(error) = outcome {
                lost = self.fail(error);
            }
            if let Some(outbox) = &mut self.channel.outbox {
                let (before, after) = outbox.shrink();
                self.core.budget.charge(before, after);
            }
        }
        if self.channel.transport.tls().is_some()
            && let Err(error) = self.flush_records()
        {
            lost += self.fail(error);
        }
        if self.channel.lifecycle.is_half_closed() {
            self.advance_close();
        }
        lost
    }

    /// Makes one write of the outbox followed by `more`, and returns how much of `more` was taken.
    #[inline]
    fn send(&mut self, more: &[u8]) -> io::Result<usize> {
        let Self { channel, core } = self;
        if !channel.flags.contains(Flags::WRITABLE)
            || channel.transport.is_handshaking()
            || !splice::drain_pipe(channel, core)?
        {
            return Ok(0);
        }
        let total = channel.queued() + more.len();
        let offered = if channel.extras.is_some() && total > 0 {
            pacing::allow(channel, core, Direction::Write, total)
        } else {
            total
        };
        let Transport::Stream(stream) = &mut channel.transport else { return Ok(0) };
        if offered == 0 {
            return Ok(0);
        }
        let queued = channel
            .outbox
            .as_ref()
            .map_or(&[][..], |outbox| &outbox.bytes[..offered.min(outbox.bytes.len())]);
        let written = match stream.send(queued, &more[..offered - queued.len()], &mut core.budget) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            outcome => outcome?,
        };
        let from_queue = written.min(queued.len());
        if let Some(outbox) = &mut channel.outbox {
            outbox.bytes.advance(from_queue);
        }
        if written > 0 {
            channel.count_written(written, core.now);
        }
        if written < offered {
            // A short write means a full buffer, so the kernel will report when there is room.
            channel.flags -= Flags::WRITABLE;
        } else if offered < total {
            channel.mark_dirty(core);
        }
        pacing::spend(channel, Direction::Write, written);
        Ok(written - from_queue)
    }

    /// Writes the TLS records that no output waits behind: those of a handshake, and alerts.
    fn flush_records(&mut self) -> io::Result<()> {
        let Self { channel, core } = self;
        if let Some(tls) = channel.transport.tls_mut()
            && channel.flags.contains(Flags::WRITABLE)
            && !tls.flush(&mut core.budget)?
        {
            channel.flags -= Flags::WRITABLE;
        }
        Ok(())
    }

    /// Ends the output after a failed write. The input stays open, since a reply may still be readable.
    #[must_use]
    pub fn fail(&mut self, error: io::Error) -> usize {
        let Self { channel, core } = self;
        channel.lifecycle.end_output();
        channel.flags |= Flags::READABLE;
        if error.kind() != io::ErrorKind::BrokenPipe {
            channel.lifecycle.note_reset();
        }
        let lost = channel.discard_output(core);
        if channel.lifecycle.input() == Input::Ended {
            channel.fail(core, error);
        } else {
            channel.make_ready(core);
        }
        lost
    }

    /// Sends `close_notify` and FIN if they are due, and closes the stream once both directions have ended.
    fn advance_close(&mut self) {
        if self.channel.lifecycle.phase() == Phase::Releasing {
            return;
        }
        let is_end_due = self.channel.lifecycle.output() == Output::Ending
            && self.channel.outbox.is_none()
            && self.channel.close_mode() != CloseMode::Reset;
        if is_end_due && let Some(tls) = self.channel.transport.tls_mut() {
            tls.end_output();
            // No payload depends on it, and a peer often closes without waiting for it.
            let _ = self.flush_records();
        }
        let Self { channel, core } = self;
        let input_ended = channel.lifecycle.input() == Input::Ended;
        if is_end_due && channel.is_flushed() {
            channel.lifecycle.end_output();
            // If the input has ended too, the close that follows sends the FIN.
            if !input_ended && let Some(socket) = channel.transport.socket() {
                channel.flags |= Flags::SENT_FIN;
                // It fails only after a reset, which the next read reports.
                let _ = socket.shutdown(Shutdown::Write);
            }
        }
        if channel.is_closing() {
            deadline::continue_closing(channel, core);
        } else if input_ended && channel.lifecycle.output() == Output::Ended {
            channel.close(core, channel.clean_end_reason(), CloseMode::Graceful);
            channel.release_soon(core);
        } else {
            deadline::ensure(channel, core);
        }
    }
}
