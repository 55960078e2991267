//! A channel's one timer, which bounds its wait to connect, to make progress or to finish closing.

use std::io;
use std::time::{Duration, Instant};

use super::flow::Pause;
use super::state::{CloseMode, Flags, Input, Phase};
use super::{Channel, ChannelId, pair};
use crate::engine::bootstrap;
use crate::engine::event_loop::EventLoop;
use crate::engine::loop_core::LoopCore;
use crate::engine::timers::Action;
use crate::engine::transport::Transport;
use crate::stats::CloseReason;

/// How long a reset, or a `GracefulBrief` close, waits without progress for the data before it.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a closing channel keeps reading from a peer that still sends. Closing a socket with
/// unread input sends a reset, which can destroy output that the peer has not read yet.
const LINGER: Duration = Duration::from_secs(2);
/// A peer that has sent nothing for this long counts as having stopped.
const QUIET_PERIOD: Duration = Duration::from_millis(50);

/// Sets the timer to call [`check`] after `delay`.
pub(in crate::engine) fn set(channel: &mut Channel, core: &mut LoopCore, delay: Duration) {
    let timer = core.timers.insert(core.now + delay, Action::Deadline(channel.id));
    if let Some(earlier) = channel.timer.replace(timer) {
        core.timers.cancel(earlier);
    }
}

/// Stops the timer. Call it before [`ensure`] when a change of state may shorten the timeout.
pub(in crate::engine) fn cancel(channel: &mut Channel, core: &mut LoopCore) {
    if let Some(timer) = channel.timer.take() {
        core.timers.cancel(timer);
    }
}

/// Starts the timer if the channel's state has a timeout and no timer is running.
pub(in crate::engine) fn ensure(channel: &mut Channel, core: &mut LoopCore) {
    if channel.timer.is_none()
        && let Some(timeout) = current_timeout(channel)
    {
        // Check a stream early to record its send queue, which later checks compare against.
        let first_check = if channel.is_datagram() { timeout } else { Duration::from_secs(1) };
        set(channel, core, timeout.min(first_check));
    }
}

/// How long the channel may go without progress in its present state.
fn current_timeout(channel: &Channel) -> Option<Duration> {
    if matches!(channel.close_mode(), CloseMode::Reset | CloseMode::GracefulBrief) {
        Some(BRIEF_TIMEOUT)
    } else if channel.is_closing() || matches!(channel.transport, Transport::Session(_)) {
        channel.timeout
    } else if channel.paused.intersects(Pause::QUEUE | Pause::CONNECTING) {
        // The daemon causes this wait, and has yet to read what the peer sent.
        None
    } else if channel.has_pending_error() {
        Some(BRIEF_TIMEOUT)
    } else {
        let half_closed =
            channel.lifecycle.is_half_closed() || channel.flags.contains(Flags::HUNG_UP);
        channel.timeout.filter(|_| half_closed)
    }
}

/// Runs when the timer fires: ends the wait if it has lasted too long, and otherwise sets the timer again.
pub(in crate::engine) fn check(event_loop: &mut EventLoop, id: ChannelId) {
    let EventLoop { channels, core, .. } = event_loop;
    let Some(channel) = channels.get_mut(id) else { return };
    channel.timer = None;
    if channel.lifecycle.phase() == Phase::Connecting {
        let error = io::Error::new(io::ErrorKind::TimedOut, "connect timed out");
        return bootstrap::finish_connect(channel, core, Err(error));
    }
    let (closing, timeout) = (channel.is_closing(), current_timeout(channel));
    if closing && has_finished_closing(channel, core.now) {
        return channel.release_soon(core);
    }
    let stalled = core.now - pair::last_progress(channels, id, core.now);
    match timeout.map(|timeout| timeout.saturating_sub(stalled)) {
        Some(Duration::ZERO) => expire(event_loop, id),
        // The kernel sends no event when its send queue empties, so poll at growing intervals.
        _ if closing => {
            let delay = (stalled / 2).clamp(QUIET_PERIOD / 5, Duration::from_secs(1));
            set(&mut channels[id], core, delay);
        }
        Some(left) => set(&mut channels[id], core, left),
        None => {}
    }
}

fn has_finished_closing(channel: &mut Channel, now: Instant) -> bool {
    if channel.poll_send_queue(now) > 0 {
        return false;
    }
    let lingered = now - channel.last_read.max(channel.last_write) >= QUIET_PERIOD
        || now - channel.last_write >= LINGER;
    channel.is_flushed() && (lingered || channel.close_mode() == CloseMode::Reset)
}

/// Releases a closing stream after a write, or sets the timer if it must still wait.
pub(in crate::engine) fn continue_closing(channel: &mut Channel, core: &mut LoopCore) {
    let flushed = channel.is_flushed();
    let done = if channel.close_mode() == CloseMode::Reset {
        flushed && channel.poll_send_queue(core.now) == 0
    } else {
        flushed && channel.lifecycle.input() == Input::Ended
    };
    if done {
        channel.release_soon(core);
    } else if flushed || channel.timer.is_none() {
        set(channel, core, QUIET_PERIOD / 5);
    }
}

fn expire(event_loop: &mut EventLoop, id: ChannelId) {
    let EventLoop { channels, core, .. } = event_loop;
    let channel = &mut channels[id];
    if channel.is_closing() {
        channel.release_soon(core);
    } else if channel.is_datagram() && channel.expects_replies() {
        set(channel, core, QUIET_PERIOD);
    } else if channel.is_datagram() {
        event_loop.close(id, CloseReason::SessionTimeout, CloseMode::Graceful);
    } else if channel.has_pending_error() {
        let unread = channel.transport.unread();
        channel.fail(core, io::ErrorKind::ConnectionReset.into());
        // The partner made no progress during this timeout either, so it gets no timeout of its own.
        pair::release_partner(channel, core);
        pair::count_lost(channels, id, unread);
    } else {
        event_loop.close(id, CloseReason::HalfCloseTimeout, CloseMode::Immediate);
    }
}
