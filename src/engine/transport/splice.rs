//! Moving bulk streams between coupled sockets through a pipe, with no copy.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};

use super::Transport;
use crate::engine::buffer_pool;
use crate::engine::channel::state::Flags;
use crate::engine::channel::{Channel, ChannelId};
use crate::engine::event_loop::EventLoop;
use crate::stats::Stat;

const PIPE_SIZE: usize = 1 << 20;
/// An unprivileged user may have 64 MiB of pipes before the kernel makes new ones tiny.
const PIPES_A_LOOP: usize = 16;
const KEEP_UNUSED: Duration = Duration::from_millis(500);
const FLAGS: SpliceFFlags = SpliceFFlags::SPLICE_F_NONBLOCK.union(SpliceFFlags::SPLICE_F_MOVE);

pub(in crate::engine) struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    length: usize,
    _counted: Rc<()>,
}

impl Pipe {
    pub fn len(&self) -> usize {
        self.length
    }
}

/// Holds empty pipes only. One that still has bytes in it is closed, never pooled.
#[derive(Default)]
pub(in crate::engine) struct PipePool {
    free: Vec<Pipe>,
    /// Each pipe holds a clone, so the count of clones is the count of pipes.
    live_count: Rc<()>,
    /// After the kernel has refused a pipe, copying goes on until then.
    refused_until: Option<Instant>,
    is_trim_scheduled: bool,
    was_used: bool,
}

impl PipePool {
    fn take(&mut self, now: Instant) -> Option<Pipe> {
        self.was_used = true;
        if let Some(pipe) = self.free.pop() {
            return Some(pipe);
        }
        if Rc::strong_count(&self.live_count) > PIPES_A_LOOP
            || self.refused_until.is_some_and(|until| now < until)
        {
            return None;
        }
        let made = nix::unistd::pipe2(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC).and_then(
            |(reader, writer)| {
                fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32))?;
                Ok(Pipe { reader, writer, length: 0, _counted: self.live_count.clone() })
            },
        );
        self.refused_until = made.is_err().then(|| now + Duration::from_secs(1));
        made.ok()
    }
}

impl Channel {
    fn is_spliceable(&self) -> bool {
        matches!(&self.transport, Transport::Stream(stream) if stream.socket().is_some())
            && !self.is_closing()
            && self
                .extras
                .as_ref()
                .is_none_or(|extras| extras.pacer.is_none() && extras.input_allowance.is_none())
            && self.pipeline.as_ref().is_some_and(|pipeline| !pipeline.needs_bytes())
    }
}

impl EventLoop {
    /// Splices once from a bulk stream to its partner, and says how much. `None` asks for a plain read.
    #[inline]
    pub(super) fn try_splice(&mut self, id: ChannelId) -> Option<usize> {
        let source = &self.channels[id];
        // splice stops at an urgent byte, and cannot get past it.
        if !source.sizer.is_bulk()
            || source.flags.intersects(Flags::SAW_URGENT | Flags::ERROR_PENDING)
        {
            return None;
        }
        let sink_id = source.partner?;
        let sink = self.channel(sink_id)?;
        let sink_is_free = sink.outbox.is_none() && sink.accepts_writes();
        if !(sink_is_free && source.is_spliceable() && sink.is_spliceable())
            || self.is_over_budget()
        {
            return None;
        }
        self.splice(id, sink_id)
    }

    fn splice(&mut self, id: ChannelId, sink_id: ChannelId) -> Option<usize> {
        let now = self.now();
        let mut pipe = self.pipes.take(now)?;
        let source = &mut self.channels[id];
        let moved =
            match splice(source.transport.socket()?, None, &pipe.writer, None, PIPE_SIZE, FLAGS) {
                Ok(moved) if moved > 0 => moved,
                outcome => {
                    self.return_pipe(pipe);
                    match outcome {
                        // An end is left to a plain read, which can tell it from an urgent byte.
                        Ok(_) | Err(Errno::EINTR | Errno::EINVAL | Errno::ENOMEM) => return None,
                        Err(Errno::EAGAIN) => self.channels[id].flags -= Flags::READABLE,
                        Err(errno) => self.fail(id, errno.into()),
                    }
                    return Some(0);
                }
            };
        // A short splice may only mean that the pipe has no slots left. Asking now, and not after the
        // write, leaves what arrives meanwhile to gather into a larger splice.
        if moved < PIPE_SIZE && source.trusts_short_reads() && source.transport.unread() == 0 {
            source.flags -= Flags::READABLE;
        }
        source.sizer.record(moved);
        source.count_read(moved, now);
        self.count_for_client(id, Stat::SplicedBytes, moved);
        pipe.length = moved;
        self.channels[sink_id].outbox.insert(buffer_pool::take()).pipe = Some(pipe);
        let outcome = self.drain_pipe(sink_id);
        self.outbox_changed(sink_id, 0);
        if let Err(error) = outcome {
            self.write_failed(sink_id, error);
        }
        Some(moved)
    }

    /// Writes out a channel's spliced bytes, and says whether none are left.
    #[inline]
    pub(super) fn drain_pipe(&mut self, id: ChannelId) -> io::Result<bool> {
        let (now, mut was_cut_short) = (self.now(), false);
        loop {
            let channel = &mut self.channels[id];
            let Some(outbox) = &mut channel.outbox else { return Ok(true) };
            let (Some(pipe), Some(socket)) = (&mut outbox.pipe, channel.transport.socket()) else {
                return Ok(true);
            };
            // Each round moves bytes or ends the loop, and a pipe holds a bounded number.
            let written = match splice(&pipe.reader, None, socket, None, pipe.length, FLAGS) {
                Ok(0) | Err(Errno::EAGAIN) => {
                    channel.flags -= Flags::WRITABLE;
                    return Ok(false);
                }
                // A splice that meets a reset midway reports its bytes and swallows the error. What
                // is left cannot be told from a clean end, and an abort must not pass for one.
                Err(Errno::EPIPE) if was_cut_short && !channel.flags.contains(Flags::HUNG_UP) => {
                    return Err(Errno::ECONNRESET.into());
                }
                outcome => outcome?,
            };
            was_cut_short = true;
            pipe.length -= written;
            let emptied = outbox.pipe.take_if(|pipe| pipe.length == 0);
            channel.count_written(written, now);
            if let Some(pipe) = emptied {
                self.return_pipe(pipe);
            }
        }
    }

    fn return_pipe(&mut self, pipe: Pipe) {
        self.pipes.free.push(pipe);
        if !std::mem::replace(&mut self.pipes.is_trim_scheduled, true) {
            self.schedule(KEEP_UNUSED, Self::trim_pipes);
        }
    }

    /// Gives descriptors back once the bulk traffic has stopped.
    fn trim_pipes(&mut self) {
        self.pipes.is_trim_scheduled = std::mem::take(&mut self.pipes.was_used);
        if self.pipes.is_trim_scheduled {
            self.schedule(KEEP_UNUSED, Self::trim_pipes);
        } else {
            self.pipes.free.clear();
        }
    }
}
