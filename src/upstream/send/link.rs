//! One worker's standing connection to one server, and the frames that wait for it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::queue::{Queue, Segment};
use crate::engine::{ChannelId, EventLoop, Frames, FramingId, Message, Span};
use crate::stats::Stat;
use crate::upstream::connect::dial::ConnectHandle;
use crate::upstream::health::FIRST_BACKOFF;
use crate::upstream::pool::Pool;
use crate::upstream::server_list::Member;

/// Names a link for as long as it lives, wherever it moves in its dealer's list.
pub type LinkId = u64;

pub enum Phase {
    DialDue,
    Dialling(ConnectHandle),
    Up { channel: ChannelId, since: Instant },
    BackingOff,
}

/// A segment of which the channel holds the unsent rest.
struct InFlight {
    segment: Segment,
    /// The channel's count of written bytes when the segment began.
    began_at: u64,
}

pub struct Link {
    pub id: LinkId,
    pub member: Member,
    pub phase: Phase,
    /// From a failure until the next success. A new link is given frames before it has connected, so
    /// that the first keys hash as all later ones do.
    pub is_lost: bool,
    /// Whether its server takes traffic now.
    pub serves: bool,
    pub backoff: Duration,
    pub queue: Queue,
    /// The size at which the queue counts as full, given what other workers hold for this server.
    pub limit: usize,
    pub last_progress: Instant,
    in_flight: Option<InFlight>,
    /// The size and count that the server's gauges have from this link.
    published: (usize, usize),
}

impl Link {
    pub fn new(id: LinkId, member: Member, framing: FramingId, now: Instant) -> Self {
        Self {
            id,
            member,
            phase: Phase::DialDue,
            is_lost: false,
            serves: false,
            backoff: FIRST_BACKOFF,
            queue: Queue::new(framing),
            limit: 0,
            last_progress: now,
            in_flight: None,
            published: (0, 0),
        }
    }

    pub fn channel(&self) -> Option<ChannelId> {
        match self.phase {
            Phase::Up { channel, .. } => Some(channel),
            _ => None,
        }
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && !self.is_in_flight()
    }

    pub fn held(&self) -> usize {
        self.queue.size() + self.in_flight.as_ref().map_or(0, |flight| flight.segment.size())
    }

    /// An empty link takes a frame of any size, so that no frame and no worker waits for ever.
    #[inline]
    pub fn has_room(&self, size: usize) -> bool {
        self.queue.size() + size <= self.limit || self.is_empty()
    }

    pub fn update_limit(&mut self, queue: usize) {
        let held_by_all = self.member.server.queued_bytes.load(Relaxed);
        self.limit = self.queue.size() + queue.saturating_sub(held_by_all);
    }

    /// Brings the server's gauges and the loop's budget up to date.
    pub fn publish(&mut self, event_loop: &mut EventLoop) {
        let flying = self.in_flight.as_ref().map(|flight| &flight.segment);
        let now = (self.held(), self.queue.count() + flying.map_or(0, Segment::count));
        let before = std::mem::replace(&mut self.published, now);
        if before != now {
            self.member.server.queued_bytes.fetch_add(now.0.wrapping_sub(before.0), Relaxed);
            self.member.server.queued_frames.fetch_add(now.1.wrapping_sub(before.1), Relaxed);
            event_loop.charge(before.0, now.0);
        }
    }

    /// Lets go of the segment in flight, if the kernel has taken all of it.
    pub fn land(&mut self, event_loop: &EventLoop, pool: &Pool) {
        let Some(channel) = self.channel().and_then(|id| event_loop.channel(id)) else { return };
        // A failed channel is empty too, and what it wrote is settled by `recall`.
        if let Some(flight) =
            self.in_flight.take_if(|_| channel.accepts_writes() && channel.queued() == 0)
        {
            self.count_written(pool, flight.segment.count());
            self.last_progress = event_loop.now();
            flight.segment.recycle();
        }
    }

    /// Writes until the queue is empty or the server takes no more. True if it left output with the
    /// channel, so that the caller should ask to be told when that has gone.
    pub fn write(
        &mut self,
        event_loop: &mut EventLoop,
        pool: &Pool,
        max_datagram: Option<usize>,
        packed: &mut Vec<Span>,
    ) -> bool {
        let Some(id) = self.channel() else { return false };
        while !self.is_in_flight() && !self.queue.is_empty() {
            let Some(channel) = event_loop.channel(id).filter(|channel| channel.accepts_writes())
            else {
                break;
            };
            // A heartbeat may be ahead of it.
            let began_at = channel.totals().bytes_out + channel.queued() as u64;
            let Some(segment) = self.queue.pop() else { break };
            let frames = match max_datagram {
                Some(most) => pack(segment.frames(), most, packed),
                None => segment.frames(),
            };
            event_loop.write(id, Message::Frames(frames));
            event_loop.flush_now(id);
            self.in_flight = Some(InFlight { segment, began_at });
            self.land(event_loop, pool);
            if self.is_in_flight() {
                return true;
            }
        }
        false
    }

    /// The connection has ended with `bytes_out` written. A partly written frame queues again, whole.
    pub fn recall(&mut self, pool: &Pool, bytes_out: u64) {
        let Some(mut flight) = self.in_flight.take() else { return };
        let written = flight.frames_written(bytes_out);
        self.count_written(pool, written);
        flight.segment.next += written;
        if flight.segment.count() > 0 {
            self.queue.push_front(flight.segment);
        }
    }

    fn count_written(&self, pool: &Pool, frames: usize) {
        pool.counters.add(Stat::FramesWritten, frames);
        self.member.server.counters().add(Stat::FramesWritten, frames);
    }
}

impl InFlight {
    fn frames_written(&self, bytes_out: u64) -> usize {
        let spans = self.segment.frames().spans;
        let end = spans.first().map_or(0, |first| first.wire().start)
            + bytes_out.saturating_sub(self.began_at) as usize;
        spans.partition_point(|span| span.wire().end <= end)
    }
}

/// Joins neighbouring lines into datagrams of at most `most` bytes.
fn pack<'a>(lines: Frames<'a>, most: usize, datagrams: &'a mut Vec<Span>) -> Frames<'a> {
    datagrams.clear();
    let mut can_extend = false;
    for line in lines.spans {
        match datagrams.last_mut() {
            Some(last) if can_extend && line.wire().end - last.wire().start <= most => {
                *last = Span::bare(last.wire().start..line.wire().end);
            }
            _ => datagrams.push(Span::bare(line.wire())),
        }
        // A line that only fits without its ending has none, and so goes alone.
        can_extend = line.wire() != line.payload();
    }
    Frames::bare(lines.data, datagrams)
}
