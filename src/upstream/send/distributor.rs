//! The path that every frame takes: encode it if need be, choose its link, and append it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::accounting::Tally;
use super::batch::{Batch, Content, FRAME_OVERHEAD};
use super::io::Io;
use super::link::Link;
use super::link_set::LinkSet;
use super::overflow::{self, NoRoom, WhenFull};
use crate::engine::{Frames, Span, buffer_pool};
use crate::upstream::balancer::{Balancer, Cursor, Readiness};
use crate::upstream::frame_encoder::FrameEncoder;
use crate::upstream::hashing::Slot;
use crate::upstream::key::Key;
use crate::upstream::options::{Balance, UpstreamOptions};
use crate::upstream::pool::Pool;
use crate::upstream::server_list::ServerProtocol;

/// Round robin waits this long for a full queue to move before it gives that server's turns to the
/// others. Without the wait, the shares of servers that are all busy would depend on scheduling.
pub const TURN_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Distributor {
    pool: Arc<Pool>,
    options: Arc<UpstreamOptions>,
    encoder: FrameEncoder,
    balancer: Balancer,
    cursor: Cursor,
}

impl Distributor {
    /// It has no servers until it is refreshed.
    pub fn new(pool: &Arc<Pool>, inherited: &ServerProtocol) -> Self {
        let server_list = pool.server_list();
        Self {
            pool: pool.clone(),
            options: server_list.options.clone(),
            encoder: FrameEncoder::new(&server_list, inherited),
            balancer: Balancer::new(Balance::default(), Vec::new()),
            cursor: Cursor::default(),
        }
    }

    /// Follows a refresh of the links.
    pub fn refresh(&mut self, links: &mut LinkSet, inherited: &ServerProtocol) {
        self.options = links.server_list().options.clone();
        self.encoder = FrameEncoder::new(links.server_list(), inherited);
        let targets = links.targets();
        if !self.balancer.is_built_from(self.options.balance, &targets) {
            self.balancer = Balancer::new(self.options.balance, targets);
            self.cursor = self.balancer.cursor_after(&self.cursor);
        }
        links.active().iter_mut().for_each(|link| link.queue().expect(self.content()));
    }

    /// Appends frames to links, and says how many it has taken, those that it dropped included.
    /// The caller counts these as received. `origin` gives the hash slot of a frame's client.
    pub fn assign(
        &mut self,
        io: &mut impl Io,
        links: &mut LinkSet,
        frames: Frames<'_>,
        origin: impl Fn(usize) -> Slot,
        when_full: WhenFull,
        tally: &mut Tally,
    ) -> usize {
        let (links, serves) = links.with_serves();
        let limit = overflow::queue_limit(when_full, &self.options, io.is_over_budget());
        links.iter_mut().for_each(|link| link.set_limit(limit));
        let passes = self.encoder.passes(frames.framing);
        let mut taken = match self.options.balance {
            Balance::RoundRobin if passes => self.rotate(links, frames),
            Balance::RoundRobin => self.rotate_encoding(links, frames),
            _ => 0,
        };
        let drops = overflow::decide(when_full, NoRoom::QueueFull).is_drop();
        let waits_since =
            io.now().checked_sub(TURN_TIMEOUT).filter(|_| when_full == WhenFull::Refuse);
        let by_client = self.options.balance == Balance::Hash && self.options.key == Key::ClientIp;
        let mut scratch =
            if passes || taken == frames.len() { Vec::new() } else { buffer_pool::take() };
        for span in &frames.spans[taken..] {
            let encoded = match passes {
                true => Some((frames.data, *span)),
                false => self.encode(frames, span, &mut scratch, tally),
            };
            if let Some((data, span)) = encoded {
                if self.options.balance == Balance::All {
                    if !self.copy_to_all(links, serves, (data, span), when_full, tally) {
                        break;
                    }
                } else if let Some(at) =
                    self.pick(links, data, &span, || origin(taken), waits_since)
                {
                    let batch = links[at].queue().tail();
                    batch.push(data, &span);
                    if by_client {
                        batch.set_origin(origin(taken));
                    }
                } else if drops {
                    tally.add_queue_full();
                } else {
                    break;
                }
            }
            taken += 1;
        }
        buffer_pool::give(scratch);
        for link in links {
            link.queue().seal_if_large();
            link.publish(io);
        }
        taken
    }

    /// Moves a replaced link's batches to the front of its successor's queue, whatever the limit.
    /// They are encoded again if the framing has changed.
    pub fn transfer(&self, batches: Vec<Batch>, successor: &mut Link, tally: &mut Tally) {
        let mut scratch = Vec::new();
        for batch in batches.into_iter().rev() {
            let frames = batch.frames();
            if self.encoder.passes(frames.framing) {
                successor.queue().push_front(batch);
                continue;
            }
            let mut encoded = Batch::new(batch.content().with_framing(self.encoder.framing()));
            for (index, span) in frames.spans.iter().enumerate() {
                if let Some((data, span)) = self.encode(frames, span, &mut scratch, tally) {
                    encoded.push(data, &span);
                    encoded.set_origin(batch.origin(index));
                }
            }
            if !encoded.is_empty() {
                successor.queue().push_front(encoded);
            }
        }
    }

    fn content(&self) -> Content {
        match self.options.balance {
            Balance::All => Content::Copies(self.encoder.framing()),
            _ => Content::Frames(self.encoder.framing()),
        }
    }

    #[inline]
    fn encode<'a>(
        &self,
        frames: Frames<'a>,
        span: &Span,
        scratch: &'a mut Vec<u8>,
        tally: &mut Tally,
    ) -> Option<(&'a [u8], Span)> {
        let report = |error: &_| {
            let (upstream, length) = (&self.pool.name, span.payload().len());
            tracing::warn!(upstream, length, "frame dropped: {error}");
            tally.add_unencodable();
        };
        self.encoder.encode(frames, span, scratch).inspect_err(report).ok()
    }

    /// Waits for a full link if it made write progress after `waits_since`; otherwise skips it.
    /// Hashing always waits, since no other server may have the key.
    #[inline]
    fn pick(
        &mut self,
        links: &[Link],
        data: &[u8],
        span: &Span,
        origin: impl FnOnce() -> Slot,
        waits_since: Option<Instant>,
    ) -> Option<usize> {
        let size = span.wire().len() + FRAME_OVERHEAD;
        let readiness = |at: usize| match &links[at] {
            link if link.has_room(size) => Readiness::Ready,
            _ if self.options.balance == Balance::Hash => Readiness::Busy,
            link if waits_since.is_some_and(|since| link.last_progress() > since) => {
                Readiness::Busy
            }
            _ => Readiness::Skip,
        };
        let slot = || self.options.key.slot(&data[span.payload()], origin());
        // Every server has one link, so its load is what waits for it.
        self.balancer.pick(&mut self.cursor, slot, readiness, |at| links[at].held())
    }

    /// False if the frame must wait, and then no server has been given a copy.
    fn copy_to_all(
        &self,
        links: &mut [Link],
        serves: &[bool],
        (data, span): (&[u8], Span),
        when_full: WhenFull,
        tally: &mut Tally,
    ) -> bool {
        let size = span.wire().len() + FRAME_OVERHEAD;
        let is_full = |at: usize| !links[at].has_room(size);
        let must_wait = |no_room| !overflow::decide(when_full, no_room).is_drop();
        let no_room =
            |at: usize| if serves[at] { NoRoom::QueueFull } else { NoRoom::CopyForDownServer };
        if self.balancer.indexes().any(|at| is_full(at) && must_wait(no_room(at)))
            || (self.balancer.indexes().all(is_full) && must_wait(NoRoom::QueueFull))
        {
            return false;
        }
        for at in self.balancer.indexes() {
            match &mut links[at] {
                link if link.has_room(size) => link.queue().tail().push(data, &span),
                _ => tally.add_queue_full(),
            }
        }
        // Each copy counts as received. The caller counts the first.
        tally.add_received(self.balancer.indexes().len().saturating_sub(1));
        true
    }

    /// Round robin with no check for each frame, if every queue could take the whole batch.
    fn rotate(&mut self, links: &mut [Link], frames: Frames<'_>) -> usize {
        let (Some(first), Some(last)) = (frames.spans.first(), frames.spans.last()) else {
            return 0;
        };
        let size = last.wire().end - first.wire().start + frames.len() * FRAME_OVERHEAD;
        let Self { balancer, cursor, .. } = self;
        if balancer.indexes().any(|at| links[at].room() < size) {
            return 0;
        }
        let interval = balancer.indexes().len();
        if let Some(turns) = balancer.take_equal_turns(cursor, frames.len()) {
            for (at, first) in turns {
                let spans = frames.spans[first..].iter().step_by(interval);
                links[at].queue().tail().extend(frames.data, spans);
            }
            return frames.len();
        }
        for (taken, span) in frames.spans.iter().enumerate() {
            let Some(at) = balancer.current(cursor) else { return taken };
            links[at].queue().tail().push(frames.data, span);
            balancer.advance(cursor);
        }
        frames.len()
    }

    /// Round robin that encodes straight into the queues, up to the first frame that cannot be
    /// encoded or has no room.
    fn rotate_encoding(&mut self, links: &mut [Link], frames: Frames<'_>) -> usize {
        let Some(framer) = self.encoder.stream_framer() else { return 0 };
        for (taken, payload) in frames.payloads().enumerate() {
            let Some(at) = self.balancer.current(&self.cursor) else { return taken };
            let link = &mut links[at];
            let room = link.room().saturating_sub(FRAME_OVERHEAD);
            if payload.len() >= room || !link.queue().tail().push_encoded(framer, payload, room) {
                return taken;
            }
            self.balancer.advance(&mut self.cursor);
        }
        frames.len()
    }
}
