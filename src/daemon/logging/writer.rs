//! The one thread that may block on standard error.

use std::os::fd::AsFd;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracing::Dispatch;

use super::queue::{Entry, NOTICE_TARGET, Queue};
use super::rate_limit::RateLimit;

const NOTICE_INTERVAL: Duration = Duration::from_secs(1);
/// A pipe write of up to this size is atomic, even when other processes share the pipe.
const BATCH_BYTES: usize = libc::PIPE_BUF;

pub(super) struct Writer<F> {
    output: F,
    queue: Queue,
    rate_limit: RateLimit,
    dispatch: Dispatch,
    batch: Vec<u8>,
    /// Where each line of `batch` ends.
    line_ends: Vec<usize>,
    /// The last write failed. Notices are held back meanwhile, because each lost one would cause
    /// another.
    failing: bool,
    /// The output ends in the middle of a line.
    is_mid_line: bool,
    reported_lost: u64,
}

impl<F: AsFd> Writer<F> {
    pub fn new(output: F, queue: Queue, rate_limit: RateLimit, dispatch: Dispatch) -> Self {
        Self {
            output,
            queue,
            rate_limit,
            dispatch,
            batch: Vec::new(),
            line_ends: Vec::new(),
            failing: false,
            is_mid_line: false,
            reported_lost: 0,
        }
    }

    pub fn run(mut self, entries: Receiver<Entry>) {
        let mut last_notices = Instant::now();
        loop {
            let entry = entries.try_recv().or_else(|_| {
                self.write_batch();
                entries.recv_timeout(NOTICE_INTERVAL)
            });
            match entry {
                Ok(Entry::Line(line)) => self.add(&line),
                Ok(Entry::Flush(done)) => {
                    self.write_batch();
                    self.log_notices();
                    self.queue.send(Entry::Flushed(done));
                }
                Ok(Entry::Flushed(done)) => {
                    self.write_batch();
                    let _ = done.send(());
                }
                // This is always a timeout, because this thread holds a sender too.
                Err(_) => {}
            }
            if last_notices.elapsed() >= NOTICE_INTERVAL {
                last_notices = Instant::now();
                self.log_notices();
            }
        }
    }

    fn add(&mut self, line: &[u8]) {
        if self.batch.len() + line.len() > BATCH_BYTES {
            self.write_batch();
        }
        self.batch.extend_from_slice(line);
        self.line_ends.push(self.batch.len());
        self.queue.release(line);
    }

    fn write_batch(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        self.is_mid_line = self.is_mid_line && self.write(b"\n") == 0;
        let written = if self.is_mid_line { 0 } else { self.write(&self.batch) };
        self.is_mid_line |= written > 0 && self.batch[written - 1] != b'\n';
        self.failing = written < self.batch.len();
        self.queue.count_lost(self.line_ends.drain(..).filter(|&end| end > written).count());
        self.batch.clear();
        self.batch.shrink_to(BATCH_BYTES);
    }

    /// Returns how much was written before an error. It bypasses the standard library's lock on
    /// standard error, which would stay held while the pipe is full.
    fn write(&self, bytes: &[u8]) -> usize {
        let mut written = 0;
        while written < bytes.len() {
            match nix::unistd::write(&self.output, &bytes[written..]) {
                Ok(count @ 1..) => written += count,
                Err(Errno::EINTR) => {}
                // Another process that shares the descriptor may have made it non-blocking.
                Err(Errno::EAGAIN) => {
                    let output = PollFd::new(self.output.as_fd(), PollFlags::POLLOUT);
                    let _ = poll(&mut [output], PollTimeout::NONE);
                }
                Ok(0) | Err(_) => break,
            }
        }
        written
    }

    fn log_notices(&mut self) {
        if self.failing {
            return;
        }
        let total = self.queue.lost();
        let lines = total - std::mem::replace(&mut self.reported_lost, total);
        tracing::dispatcher::with_default(&self.dispatch, || {
            if lines > 0 {
                tracing::warn!(target: NOTICE_TARGET, lines, total, "log lines were lost");
            }
            for (site, lines) in self.rate_limit.take_unreported() {
                let (from, line) = (site.target(), site.line());
                tracing::warn!(target: NOTICE_TARGET, lines, from, line, "repeated log lines were suppressed");
            }
        });
    }
}
