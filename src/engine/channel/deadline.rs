//! The deadline that bounds each wait of a channel: to connect, to make progress, to finish closing.

use std::io;
use std::time::{Duration, Instant};

use super::flow::Pause;
use super::state::{CloseMode, Flags, Input, Phase};
use super::{Channel, ChannelId};
use crate::engine::event_loop::EventLoop;
use crate::engine::timers::Action;
use crate::engine::transport::Transport;
use crate::stats::CloseReason;

/// How long a reset waits, without progress, for the data that came before it.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(5);
/// Closing a socket with unread input sends a reset, which can destroy output that the peer has not
/// read yet. So a peer that still sends is listened to for this long.
const LINGER: Duration = Duration::from_secs(2);
/// A peer that has sent nothing for this long is not still sending.
const QUIET_PERIOD: Duration = Duration::from_millis(50);

impl Channel {
    /// Keeps what is written in this turn, such as a heartbeat, from extending its deadline.
    pub fn discount_write(&mut self, now: Instant) {
        self.extras().discounted_write = Some((now, self.last_real_write()));
    }

    pub fn last_real_write(&self) -> Instant {
        match self.extras.as_ref().and_then(|extras| extras.discounted_write) {
            Some((at, before)) if at == self.last_write => before,
            _ => self.last_write,
        }
    }

    /// How long it may now go without progress.
    fn current_timeout(&self) -> Option<Duration> {
        let half_closed = self.lifecycle.is_half_closed() || self.flags.contains(Flags::HUNG_UP);
        if self.ends_with_reset() || self.lifecycle.close_mode() == CloseMode::GracefulBrief {
            Some(BRIEF_TIMEOUT)
        } else if self.is_closing() || matches!(self.transport, Transport::Session(_)) {
            self.timeout
        } else if self.paused.intersects(Pause::QUEUE | Pause::CONNECTING) {
            // It waits for us, and what it sent is still to be read.
            None
        } else if self.has_pending_error() {
            Some(BRIEF_TIMEOUT)
        } else {
            self.timeout.filter(|_| half_closed)
        }
    }
}

impl EventLoop {
    /// Sees to it that [`Self::supervise`] runs within `delay`.
    pub(in crate::engine) fn supervise_in(&mut self, id: ChannelId, delay: Duration) {
        let timer = self.timers.insert(self.now() + delay, Action::Deadline(id));
        if let Some(earlier) = self.channels[id].timer.replace(timer) {
            self.cancel(earlier);
        }
    }

    /// For a change of state that may shorten the deadline, which has then to be started again.
    pub(in crate::engine) fn stop_supervising(&mut self, id: ChannelId) {
        if let Some(timer) = self.channels[id].timer.take() {
            self.cancel(timer);
        }
    }

    /// Starts the deadline that the channel's state calls for, unless one is running.
    pub(in crate::engine) fn watch_progress(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        if channel.timer.is_none()
            && let Some(timeout) = channel.current_timeout()
        {
            // An early look at a stream notes its send queue, against which later ones see progress.
            let first_look = if channel.is_datagram() { timeout } else { Duration::from_secs(1) };
            self.supervise_in(id, timeout.min(first_look));
        }
    }

    /// A slow reader can drain the kernel's buffer for long without making room for a write.
    /// This counts that as a write, and returns what the peer has still to acknowledge.
    pub fn notice_slow_reader(&mut self, id: ChannelId) -> usize {
        let now = self.now();
        let Some(channel) = self.channels.get_mut(id) else { return 0 };
        let unacknowledged = channel.transport.unacknowledged();
        let before = channel.extras.as_ref().map_or(0, |extras| extras.unacknowledged);
        if unacknowledged != before {
            channel.extras().unacknowledged = unacknowledged;
            if unacknowledged > 0 {
                channel.last_write = now;
            }
        }
        unacknowledged
    }

    fn last_progress(&mut self, id: ChannelId) -> Option<Instant> {
        self.notice_slow_reader(id);
        let channel = self.channel(id)?;
        Some(if channel.is_closing() {
            channel.last_write
        } else {
            channel.last_real_write().max(channel.last_read)
        })
    }

    pub(in crate::engine) fn supervise(&mut self, id: ChannelId) {
        let now = self.now();
        let Some(channel) = self.channels.get_mut(id) else { return };
        channel.timer = None;
        if channel.lifecycle.phase() == Phase::Connecting {
            return self.finish_connect(
                id,
                Err(io::Error::new(io::ErrorKind::TimedOut, "connect timed out")),
            );
        }
        let (closing, partner, timeout) =
            (channel.is_closing(), channel.partner, channel.current_timeout());
        if closing && self.has_finished_closing(id) {
            return self.release_soon(id);
        }
        let partner_progress =
            partner.filter(|_| !closing).and_then(|partner| self.last_progress(partner));
        let stalled = self
            .last_progress(id)
            .max(partner_progress)
            .map_or(Duration::ZERO, |progress| now - progress);
        let left = timeout.map(|timeout| timeout.saturating_sub(stalled));
        match left {
            Some(Duration::ZERO) => self.expire(id),
            // The kernel sends no event when its queue empties, so look, ever less often.
            _ if closing => {
                self.supervise_in(id, (stalled / 2).clamp(QUIET_PERIOD / 5, Duration::from_secs(1)))
            }
            Some(left) => self.supervise_in(id, left),
            None => {}
        }
    }

    fn has_finished_closing(&mut self, id: ChannelId) -> bool {
        let now = self.now();
        if self.notice_slow_reader(id) > 0 {
            return false;
        }
        let channel = &self.channels[id];
        let lingered = now - channel.last_read.max(channel.last_write) >= QUIET_PERIOD
            || now - channel.last_write >= LINGER;
        channel.outbox.is_none() && (lingered || channel.ends_with_reset())
    }

    /// Called when a closing stream has been written as far as it goes for now.
    pub(in crate::engine) fn continue_closing(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        let flushed = channel.outbox.is_none();
        let done = if channel.ends_with_reset() {
            flushed && self.notice_slow_reader(id) == 0
        } else {
            flushed && channel.lifecycle.input() == Input::Ended
        };
        if done {
            self.release_soon(id);
        } else if flushed || self.channels[id].timer.is_none() {
            self.supervise_in(id, QUIET_PERIOD / 5);
        }
    }

    fn expire(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        if channel.is_closing() {
            self.release_soon(id);
        } else if channel.is_datagram() {
            self.close(id, CloseReason::SessionTimeout, CloseMode::Graceful);
        } else if channel.has_pending_error() {
            let partner = channel.partner;
            self.count_lost(id, channel.transport.unread());
            self.fail(id, io::ErrorKind::ConnectionReset.into());
            // The partner has had its time already.
            if let Some(partner) = partner {
                self.defer(move |event_loop| {
                    if event_loop.channel(partner).is_some() {
                        event_loop.release_soon(partner);
                    }
                });
            }
        } else {
            self.close(id, CloseReason::HalfCloseTimeout, CloseMode::Immediate);
        }
    }
}
