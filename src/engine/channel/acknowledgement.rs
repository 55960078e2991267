//! Notices a TCP peer that has stopped acknowledging, which the kernel takes a quarter of an hour to do.
//!
//! `TCP_USER_TIMEOUT` cannot do this job: it also ends a connection whose peer keeps its window shut
//! and answers every probe, and such a peer is only slow.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use super::state::{CloseMode, Flags};
use super::{Channel, ChannelId, pair};
use crate::engine::event_loop::EventLoop;
use crate::stats::CloseReason;

const SWEEP_INTERVAL: Duration = Duration::from_millis(200);
/// The most that `TCP_USER_TIMEOUT` takes, which is 24 days.
const LONGEST_USER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// What the kernel knows of a peer's answers.
#[derive(Clone, Copy, Debug, Default)]
pub struct AckState {
    /// Bytes that the kernel has taken and the peer has not acknowledged.
    pub unacknowledged: usize,
    /// Whether data or probes have been sent that a live peer would have answered.
    pub is_answer_due: bool,
    pub since_last_answer: Duration,
}

/// Measures how long a peer has owed an answer.
#[derive(Default)]
pub struct AckWatch {
    due_since: Option<Instant>,
}

impl AckWatch {
    /// The last answer may be old only because nothing was sent, so the time starts no earlier than
    /// the first call that found an answer due.
    pub fn silence(&mut self, now: Instant, state: &AckState) -> Duration {
        self.due_since = state.is_answer_due.then(|| self.due_since.unwrap_or(now));
        self.due_since.map_or(Duration::ZERO, |since| (now - since).min(state.since_last_answer))
    }
}

impl Channel {
    /// Written bytes that a TCP peer has not acknowledged. This stays known after a reset.
    pub fn unacknowledged(&self) -> usize {
        self.written_among(self.send_queue())
    }

    pub fn ack_state(&self) -> AckState {
        let queue = self.send_queue();
        let answers = (queue > 0).then(|| self.transport.tcp_answers()).flatten();
        let (is_answer_due, since_last_answer) = answers.unwrap_or_default();
        AckState { unacknowledged: self.written_among(queue), is_answer_due, since_last_answer }
    }

    fn send_queue(&self) -> usize {
        // The kernel counts a FIN as one byte.
        self.transport.unacknowledged().saturating_sub(self.flags.contains(Flags::SENT_FIN).into())
    }

    /// The written bytes that a send queue of this length stands for.
    fn written_among(&self, queue: usize) -> usize {
        match self.tls() {
            None => queue,
            // A server's kernel acknowledges them even if the server is about to refuse them all.
            Some(tls) if tls.is_unconfirmed() => self.totals.bytes_out as usize,
            Some(tls) => tls.plaintext_in_last(queue),
        }
    }

    /// Whether it was closed for the silence of its own peer, and not of its partner's.
    pub fn is_peer_silent(&self) -> bool {
        self.flags.contains(Flags::PEER_SILENT)
    }

    /// Stops the kernel from giving up on a silent peer, or lets it again. Keepalive cannot end the
    /// connection meanwhile.
    pub fn set_waits_for_ever(&self, waits: bool) {
        if let Some(socket) = self.transport.socket() {
            // If this fails, the kernel gives up as usual, and the loss is counted then.
            let _ = socket.set_tcp_user_timeout(waits.then_some(LONGEST_USER_TIMEOUT));
        }
    }
}

/// The channels of one loop whose profile has an `ack_timeout`.
#[derive(Default)]
struct Watched(RefCell<Vec<Entry>>);

struct Entry {
    id: ChannelId,
    watch: AckWatch,
    /// The bytes known to be acknowledged, so that an idle connection costs no system call.
    acknowledged: u64,
}

/// From now on the channel is closed if its peer is silent for its profile's `ack_timeout`.
pub(in crate::engine) fn enforce_timeout(event_loop: &mut EventLoop, id: ChannelId) {
    let channel = &event_loop.channels[id];
    if channel.profile().ack_timeout.is_none() || !channel.transport.is_tcp() {
        return;
    }
    let watched = event_loop.local::<Watched>();
    let entries = &mut *watched.0.borrow_mut();
    if entries.is_empty() {
        event_loop.schedule(SWEEP_INTERVAL, sweep);
    }
    entries.push(Entry { id, watch: AckWatch::default(), acknowledged: 0 });
}

fn sweep(event_loop: &mut EventLoop) {
    let watched = event_loop.local::<Watched>();
    let entries = &mut *watched.0.borrow_mut();
    entries.retain_mut(|entry| entry.check(event_loop));
    if !entries.is_empty() {
        event_loop.schedule(SWEEP_INTERVAL, sweep);
    }
}

impl Entry {
    /// False once the channel has gone.
    fn check(&mut self, event_loop: &mut EventLoop) -> bool {
        let Some(channel) = event_loop.channel(self.id) else { return false };
        if channel.totals.bytes_out == self.acknowledged && channel.is_flushed() {
            return true;
        }
        let state = channel.ack_state();
        self.acknowledged = channel.totals.bytes_out.saturating_sub(state.unacknowledged as u64);
        let silence = self.watch.silence(event_loop.now(), &state);
        if channel.profile().ack_timeout.is_some_and(|timeout| silence >= timeout) {
            let (on, peer) = (channel.group().name(), channel.peer());
            tracing::warn!(%on, %peer, ?silence, "the peer acknowledges nothing, and is given up");
            event_loop.channels[self.id].flags |= Flags::PEER_SILENT;
            pair::count_lost(&mut event_loop.channels, self.id, state.unacknowledged);
            event_loop.close(self.id, CloseReason::AckTimeout, CloseMode::Abort);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_from_the_later_of_the_last_answer_and_the_first_unanswered_send() {
        let (mut watch, start) = (AckWatch::default(), Instant::now());
        let mut silence_at = |seconds, is_answer_due, since_last_answer| {
            let since_last_answer = Duration::from_secs(since_last_answer);
            let state = AckState { unacknowledged: 1, is_answer_due, since_last_answer };
            watch.silence(start + Duration::from_secs(seconds), &state).as_secs()
        };
        // Idle for an hour, then unanswered for 5 s.
        assert_eq!([silence_at(0, true, 3600), silence_at(5, true, 3605)], [0, 5]);
        // Always something in flight, and always answered.
        assert_eq!(silence_at(100, true, 0), 0);
        // A shut window, whose probes are rare.
        assert_eq!([silence_at(200, false, 100), silence_at(201, true, 101)], [0, 0]);
    }
}
