//! One connection to one server, and the frames that wait for it. A link never chooses its server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::accounting::count_written;
use super::frame_queue::FrameQueue;
use super::in_flight::InFlight;
use super::io::{Io, LinkId};
use crate::engine::{ChannelId, Message, buffer_pool};
use crate::stats::CloseReason;
use crate::upstream::connect::dial::ConnectHandle;
use crate::upstream::frame_encoder::pack_lines;
use crate::upstream::gauge::Gauge;
use crate::upstream::health::{FIRST_BACKOFF, LONGEST_BACKOFF};
use crate::upstream::pool::Pool;
use crate::upstream::server::Server;

/// How long a draining link's server has to take the rest of the batch in flight.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

enum State {
    /// Waiting to connect. A new link waits until now.
    Backoff {
        until: Instant,
    },
    Connecting(ConnectHandle),
    Open {
        channel: ChannelId,
        since: Instant,
    },
    /// It finishes the batch in flight, begins no other, and then closes.
    Draining {
        channel: ChannelId,
        deadline: Instant,
    },
    Closed,
}

/// What is to become of unsent frames when the connection is lost.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnLoss {
    /// The link keeps the bytes in flight, and so gives its connection one batch at a time.
    Requeue,
    /// The link gives its connection everything at once, and keeps only the frames' boundaries.
    Drop,
}

pub struct Link {
    id: LinkId,
    server: Arc<Server>,
    state: State,
    on_loss: OnLoss,
    max_datagram: Option<usize>,
    queue: FrameQueue,
    in_flight: InFlight,
    /// The size at which `queue` is full, given what other workers hold for this server.
    limit: usize,
    /// Set from a failure until the next connect that works. A new link is not lost, and is given
    /// frames before it has connected, so that the first keys hash as all later ones do.
    is_lost: bool,
    next_backoff: Duration,
    last_progress: Instant,
}

impl Link {
    /// A sender's link, which connects at once and again whenever it is lost.
    pub fn shared(server: &Arc<Server>, max_datagram: Option<usize>, now: Instant) -> Self {
        Self { max_datagram, ..Self::new(server, &server.queued, now) }
    }

    /// A link that lasts as long as one connection, which is open already.
    pub fn single_use(
        server: &Arc<Server>,
        gauge: &Arc<Gauge>,
        channel: ChannelId,
        now: Instant,
    ) -> Self {
        let state = State::Open { channel, since: now };
        Self { state, on_loss: OnLoss::Drop, ..Self::new(server, gauge, now) }
    }

    fn new(server: &Arc<Server>, gauge: &Arc<Gauge>, now: Instant) -> Self {
        Self {
            id: LinkId::unique(),
            server: server.clone(),
            state: State::Backoff { until: now },
            on_loss: OnLoss::Requeue,
            max_datagram: None,
            queue: FrameQueue::charged_to(gauge),
            in_flight: InFlight::charged_to(gauge),
            limit: 0,
            is_lost: false,
            next_backoff: FIRST_BACKOFF,
            last_progress: now,
        }
    }

    pub fn id(&self) -> LinkId {
        self.id
    }

    pub fn server(&self) -> &Arc<Server> {
        &self.server
    }

    pub fn channel(&self) -> Option<ChannelId> {
        match self.state {
            State::Open { channel, .. } | State::Draining { channel, .. } => Some(channel),
            _ => None,
        }
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    /// When a backoff or the time for draining ends.
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Backoff { until: deadline } | State::Draining { deadline, .. } => Some(deadline),
            _ => None,
        }
    }

    #[inline]
    pub fn has_progressed_since(&self, time: Instant) -> bool {
        self.last_progress > time
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_empty()
    }

    #[inline]
    pub fn held(&self) -> usize {
        self.queue.size() + self.in_flight.size()
    }

    /// The frames that have not been given to the connection.
    #[inline(always)]
    pub fn queue(&mut self) -> &mut FrameQueue {
        &mut self.queue
    }

    #[cfg(test)]
    pub fn batches(&self) -> impl Iterator<Item = &super::batch::Batch> {
        self.in_flight.batches().chain(self.queue.batches())
    }

    /// `limit` is the most that all workers together may hold for the server.
    #[inline]
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = self.queue.size() + limit.saturating_sub(self.server.queued.bytes());
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.queue.size())
    }

    /// An empty link takes a frame of any size, so that no frame and no worker waits for ever.
    #[inline(always)]
    pub fn has_room(&self, size: usize) -> bool {
        self.queue.size() + size <= self.limit || self.is_empty()
    }

    #[inline]
    pub fn has_full_batch_ready(&self) -> bool {
        self.queue.has_sealed() && self.in_flight.is_empty()
    }

    /// Brings the server's gauge and the loop's budget up to date.
    #[inline]
    pub fn publish(&mut self, io: &mut impl Io) {
        self.queue.publish(io);
        self.in_flight.publish(io);
    }

    /// Calls `connect` if the backoff has ended.
    pub fn connect_if_due(&mut self, now: Instant, connect: impl FnOnce(LinkId) -> ConnectHandle) {
        if matches!(self.state, State::Backoff { until } if until <= now) {
            self.state = State::Connecting(connect(self.id));
        }
    }

    pub fn opened(&mut self, channel: ChannelId, now: Instant) {
        self.state = State::Open { channel, since: now };
        (self.is_lost, self.last_progress) = (false, now);
    }

    /// Writes until the queue is empty or the server takes no more. If this call left output with
    /// the connection, it returns the channel, and [`Self::confirm_written`] is due once that has flushed.
    pub fn write(&mut self, io: &mut impl Io, pool: &Pool) -> Option<ChannelId> {
        let State::Open { channel, .. } = self.state else { return None };
        let was_idle = self.in_flight.is_empty();
        while !self.queue.is_empty() && (self.in_flight.is_empty() || self.on_loss == OnLoss::Drop)
        {
            let Some(before) = io.output(channel).filter(|output| output.accepts_writes) else {
                break;
            };
            let Some(batch) = self.queue.pop() else { break };
            match self.max_datagram {
                Some(most) => {
                    let mut datagrams = buffer_pool::take();
                    let packed = pack_lines(batch.frames(), most, &mut datagrams);
                    io.write(channel, Message::Frames(packed));
                    buffer_pool::give(datagrams);
                }
                None => io.write(channel, batch.message()),
            }
            self.in_flight.push(batch, before);
            self.confirm_written(io, pool);
            if self.on_loss == OnLoss::Drop {
                self.in_flight.release_newest();
            }
        }
        (was_idle && !self.in_flight.is_empty()).then_some(channel)
    }

    /// Counts the batches that the kernel has taken whole, and lets go of them.
    pub fn confirm_written(&mut self, io: &impl Io, pool: &Pool) {
        let channel = self.channel().filter(|_| !self.in_flight.is_empty());
        let Some(output) = channel.and_then(|channel| io.output(channel)) else { return };
        let written = match output.accepts_writes && output.queued == 0 {
            true => u64::MAX,
            // A count of bytes does not tell which datagrams have gone, since some may be empty.
            false if self.server.address.is_datagram() => return,
            false => output.written,
        };
        let before = self.in_flight.size();
        count_written(pool, &self.server, self.in_flight.confirm(written));
        if self.in_flight.size() < before {
            self.last_progress = io.now();
        }
    }

    /// The connect has failed, or the connection has ended with `written` bytes taken by the kernel.
    pub fn lost(&mut self, pool: &Pool, written: u64, now: Instant) {
        self.requeue_unsent(pool, written);
        self.is_lost = true;
        match self.state {
            State::Draining { .. } | State::Closed => return self.state = State::Closed,
            // A server that accepts and hangs up is not redialled any faster than one that refuses.
            State::Open { since, .. } if now - since >= LONGEST_BACKOFF => {
                self.next_backoff = FIRST_BACKOFF
            }
            _ => {}
        }
        self.state = State::Backoff { until: now + self.next_backoff };
        self.next_backoff = (self.next_backoff * 2).min(LONGEST_BACKOFF);
    }

    /// Takes the link out of use. The caller takes the queue, and calls [`Self::finish_draining`]
    /// until the link has closed.
    pub fn drain(&mut self, io: &mut impl Io, pool: &Pool) {
        match self.state {
            State::Open { channel, .. } => {
                self.state = State::Draining { channel, deadline: io.now() + DRAIN_TIMEOUT }
            }
            _ => self.close(io, pool, CloseReason::Finished),
        }
    }

    pub fn finish_draining(&mut self, io: &mut impl Io, pool: &Pool) {
        self.confirm_written(io, pool);
        if self.in_flight.is_empty() || self.deadline().is_some_and(|end| end <= io.now()) {
            self.close(io, pool, CloseReason::ServerDown);
        }
    }

    /// Closes now. If a batch is in flight, the connection is reset for `reason`, and the unsent
    /// frames are back in the queue.
    pub fn close(&mut self, io: &mut impl Io, pool: &Pool, reason: CloseReason) {
        match std::mem::replace(&mut self.state, State::Closed) {
            State::Open { channel, .. } | State::Draining { channel, .. } => {
                if self.in_flight.is_empty() {
                    return io.close(channel, CloseReason::Finished);
                }
                let written = io.output(channel).unwrap_or_default().written;
                io.abort(channel, reason);
                self.requeue_unsent(pool, written);
            }
            State::Connecting(handle) => io.cancel_connect(&handle),
            State::Backoff { .. } | State::Closed => {}
        }
    }

    /// For a connection that has ended at `written`. Discards what is left, and says how many frames
    /// that was, and how many bytes of it the connection had been given.
    #[must_use]
    pub fn drop_unsent(&mut self, pool: &Pool, written: u64) -> (usize, u64) {
        let (mut frames, bytes) = (self.queue.clear(), self.in_flight.bytes_after(written));
        let whole = self.in_flight.settle(written, |batch| frames += batch.count());
        count_written(pool, &self.server, whole);
        self.state = State::Closed;
        (frames, bytes)
    }

    /// A frame that was only partly written is queued again, whole.
    fn requeue_unsent(&mut self, pool: &Pool, written: u64) {
        let whole = self.in_flight.settle(written, |batch| self.queue.push_front(batch));
        count_written(pool, &self.server, whole);
    }
}
