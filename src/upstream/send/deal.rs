//! The path that every frame takes: encode it if need be, choose its link, append it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::link::Link;
use super::queue::{FRAME_OVERHEAD, Segment};
use super::table::Table;
use crate::engine::{EncodeError, EventLoop, Frames, FramingId, MAX_DATAGRAM, Span};
use crate::stats::{Dropped, Stat};
use crate::upstream::hashing::{SLOTS, Slot, slot_owner};
use crate::upstream::key::Key;
use crate::upstream::options::Balance;

/// Round robin waits this long for a full queue to move before it gives that server's turns to the
/// others. Without it, the shares of servers that are all busy would follow the scheduler's whims.
pub(super) const TURN_PATIENCE: Duration = Duration::from_millis(200);

/// Enough for all that a paused client holds, however small the queue.
const LEAST_OVERDRAFT: usize = 4 << 20;

const UNKNOWN: u32 = u32::MAX;

/// What becomes of frames for which there is no room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// They stay with the caller, who pauses its client.
    Wait,
    /// They are dropped and counted: for datagrams and mirrors.
    Drop,
    /// The dealer keeps them all: their client is leaving.
    Keep,
}

/// What happened to the frames of one batch that were taken.
#[derive(Default)]
struct Tally {
    /// Under `all`, the copies beyond the first.
    extra_copies: usize,
    unfit: usize,
    overflowed: usize,
}

impl Table {
    pub fn deal(
        &mut self,
        event_loop: &mut EventLoop,
        frames: Frames<'_>,
        client: Slot,
        when_full: WhenFull,
    ) -> usize {
        self.review(event_loop);
        let has_server = self.links.iter().any(|link| link.serves)
            || self.options().balance == Balance::Hash && !self.targets.is_empty();
        let mut tally = Tally::default();
        let mut taken = 0;
        if has_server && self.unassigned.is_empty() {
            taken = self.assign(event_loop, frames, |_| client, when_full, &mut tally);
        }
        let mut unwanted = 0;
        // Frames for a server that is about to be ejected in favour of a backup are worth keeping.
        let has_prospects =
            self.links.iter().any(|link| !link.is_lost && link.member.server.is_up());
        if when_full != WhenFull::Wait && taken < frames.len() {
            let rest = frames.starting_at(taken);
            if when_full == WhenFull::Keep || (has_prospects && self.can_set_aside(event_loop)) {
                self.set_aside(event_loop, rest, client);
            } else {
                unwanted = rest.len();
            }
            taken = frames.len();
        }
        // Received first, so that a reader of the counters never sees more leave than came.
        self.pool.counters.add(Stat::FramesReceived, taken);
        self.record(&tally);
        self.count_dropped(
            if has_prospects { Dropped::QueueFull } else { Dropped::NoServer },
            unwanted,
        );
        taken
    }

    /// Gives frames that no link has to the links that can take them now.
    pub fn redeal(&mut self, event_loop: &mut EventLoop) {
        if self.unassigned.is_empty() || self.targets.is_empty() {
            return;
        }
        let mut tally = Tally::default();
        while let Some(mut segment) = self.unassigned.pop() {
            let client = |index: usize| {
                segment.clients.get(segment.next + index).copied().unwrap_or_default()
            };
            segment.next +=
                self.assign(event_loop, segment.frames(), client, WhenFull::Keep, &mut tally);
            if segment.count() > 0 {
                self.unassigned.push_front(segment);
                break;
            }
        }
        self.record(&tally);
        self.publish_unassigned(event_loop);
    }

    fn record(&self, tally: &Tally) {
        if tally.extra_copies > 0 {
            self.pool.counters.add(Stat::FramesReceived, tally.extra_copies);
        }
        if tally.unfit > 0 {
            self.pool.counters.add(Dropped::Unencodable, tally.unfit);
        }
        self.count_dropped(Dropped::QueueFull, tally.overflowed);
    }

    /// Whether what all workers have set aside is within the pool's capacity.
    pub fn can_set_aside(&self, event_loop: &EventLoop) -> bool {
        self.pool.unassigned_bytes.load(Relaxed) < self.pool.capacity()
            && !event_loop.is_over_budget()
    }

    fn set_aside(&mut self, event_loop: &mut EventLoop, frames: Frames<'_>, client: Slot) {
        if self.unassigned.open.framing != frames.framing {
            self.unassigned.seal();
            self.unassigned.open.framing = frames.framing;
        }
        let open = &mut self.unassigned.open;
        frames.spans.iter().for_each(|span| open.push(frames.data, span));
        open.clients.resize(open.spans.len(), client);
        self.unassigned.seal_if_large();
        self.publish_unassigned(event_loop);
    }

    /// Appends frames to links, and says how many it has dealt with. It stops at the first that has
    /// no room, unless such frames are to be dropped.
    fn assign(
        &mut self,
        event_loop: &mut EventLoop,
        frames: Frames<'_>,
        client: impl Fn(usize) -> Slot,
        when_full: WhenFull,
        tally: &mut Tally,
    ) -> usize {
        let snapshot = self.snapshot.clone();
        let options = &snapshot.server_list.options;
        let queue = match (when_full, options.balance) {
            _ if event_loop.is_over_budget() => 0,
            // Set aside, frames that only one server may take would hold up those of all the others.
            (WhenFull::Keep, Balance::Hash) => {
                options.queue.0 + options.queue.0.max(LEAST_OVERDRAFT)
            }
            _ => options.queue.0,
        };
        self.links.iter_mut().for_each(|link| link.update_limit(queue));
        let as_they_are = frames.framing == self.framing()
            && frames.framing != FramingId::BARE
            && !options.is_datagram();
        let by_client = options.balance == Balance::Hash && options.key == Key::ClientIp;
        let waits_since =
            event_loop.now().checked_sub(TURN_PATIENCE).filter(|_| when_full == WhenFull::Wait);
        let mut encoded = std::mem::replace(&mut self.encoded, Segment::new(FramingId::BARE));
        let mut taken = match options.balance {
            Balance::RoundRobin if as_they_are => self.rotate(frames),
            Balance::RoundRobin if !options.is_datagram() => self.rotate_encoding(frames),
            _ => 0,
        };
        for span in &frames.spans[taken..] {
            let (data, span) = if as_they_are {
                (frames.data, *span)
            } else {
                match self.encode(frames, span, &mut encoded.data) {
                    Ok(frame) => frame,
                    Err(unfit) => {
                        tracing::warn!(
                            upstream = self.pool.name,
                            length = span.payload().len(),
                            "frame dropped: {unfit}"
                        );
                        (tally.unfit, taken) = (tally.unfit + 1, taken + 1);
                        continue;
                    }
                }
            };
            let size = span.wire().len() + FRAME_OVERHEAD;
            let link = match options.balance {
                Balance::RoundRobin => self.next_in_turn(size, waits_since),
                Balance::LeastConnections => self.least_loaded(size),
                Balance::Hash => {
                    self.owner(options.key.slot(&data[span.payload()], client(taken)), size)
                }
                Balance::All if self.copy_to_all(data, &span, when_full, tally) => {
                    taken += 1;
                    continue;
                }
                Balance::All => None,
            };
            match link {
                Some(link) => {
                    link.queue.open.push(data, &span);
                    if by_client {
                        link.queue.open.clients.resize(link.queue.open.spans.len(), client(taken));
                    }
                }
                None if when_full == WhenFull::Drop => tally.overflowed += 1,
                None => break,
            }
            taken += 1;
        }
        encoded.data.clear();
        encoded.data.shrink_to(MAX_DATAGRAM);
        self.encoded = encoded;
        for link in &mut self.links {
            link.queue.seal_if_large();
            link.publish(event_loop);
        }
        taken
    }

    /// Round robin with no check for each frame, for a batch that every queue could take whole.
    fn rotate(&mut self, frames: Frames<'_>) -> usize {
        let (Some(first), Some(last)) = (frames.spans.first(), frames.spans.last()) else {
            return 0;
        };
        let size = last.wire().end - first.wire().start + frames.len() * FRAME_OVERHEAD;
        if !self
            .targets
            .iter()
            .map(|&index| &self.links[index])
            .all(|link| link.queue.size() + size <= link.limit)
        {
            return 0;
        }
        let round = self.schedule.len();
        // With one turn each in a round, a link's frames lie at even steps.
        if round == self.targets.len() {
            for first in 0..round.min(frames.len()) {
                let link = &mut self.links[self.schedule[(self.turn + first) % round]];
                link.queue.open.extend(frames.data, frames.spans[first..].iter().step_by(round));
            }
            self.turn = (self.turn + frames.len()) % round;
            return frames.len();
        }
        let (links, schedule, mut turn) = (&mut self.links[..], &self.schedule[..], self.turn);
        for span in frames.spans {
            links[schedule[turn]].queue.open.push(frames.data, span);
            turn = turn_after(turn, schedule);
        }
        self.turn = turn;
        frames.len()
    }

    /// Round robin that encodes straight into the queues, up to the first frame that is unfit or has no room.
    fn rotate_encoding(&mut self, frames: Frames<'_>) -> usize {
        let Some(encoder) = self.encoder.as_deref() else { return 0 };
        for (taken, payload) in frames.payloads().enumerate() {
            let Some(&index) = self.schedule.get(self.turn) else { return taken };
            let link = &mut self.links[index];
            let room = link.limit.saturating_sub(link.queue.size() + FRAME_OVERHEAD);
            if payload.len() >= room || !link.queue.open.push_encoded(encoder, payload, room) {
                return taken;
            }
            self.turn = turn_after(self.turn, &self.schedule);
        }
        frames.len()
    }

    /// A frame as the servers get it.
    #[inline]
    fn encode<'a>(
        &self,
        frames: Frames<'a>,
        span: &Span,
        out: &'a mut Vec<u8>,
    ) -> Result<(&'a [u8], Span), EncodeError> {
        let options = self.options();
        let bare = (frames.data, Span::bare(span.payload()));
        let largest = options.datagram_for(span.payload().len())?;
        let Some(encoder) = &self.encoder else {
            return largest.map(|_| bare).ok_or(EncodeError("the upstream no longer has a framer"));
        };
        out.clear();
        let frame = if encoder.id() == frames.framing {
            (frames.data, *span)
        } else {
            let span = encoder.encode(&frames.data[span.payload()], out)?;
            (&out[..], span)
        };
        // The end of a datagram ends its last line too.
        Ok(if largest.is_some_and(|largest| frame.1.wire().len() > largest) { bare } else { frame })
    }

    /// A full link that has moved after `waits_since` keeps its turn.
    #[inline]
    fn next_in_turn(&mut self, size: usize, waits_since: Option<Instant>) -> Option<&mut Link> {
        // A round is as long as the sum of the weights, which is too far to look for each frame.
        for _ in 0..self.schedule.len().min(2 * self.targets.len()) {
            let index = self.schedule[self.turn];
            let link = &self.links[index];
            let has_room = link.has_room(size);
            if !has_room && waits_since.is_some_and(|since| link.last_progress > since) {
                return None;
            }
            self.turn = turn_after(self.turn, &self.schedule);
            if has_room {
                return Some(&mut self.links[index]);
            }
        }
        let index = self.targets.iter().find(|&&index| self.links[index].has_room(size))?;
        Some(&mut self.links[*index])
    }

    /// Standing connections are all alike, so the load that counts is what is waiting for each.
    fn least_loaded(&mut self, size: usize) -> Option<&mut Link> {
        self.turn = (self.turn + 1) % self.schedule.len();
        let first = self.schedule[self.turn];
        let load = |link: &Link| link.held() as u64 * 1000 / u64::from(link.member.weight);
        let candidates = std::iter::once(first).chain(self.targets.iter().copied());
        let index = candidates
            .filter(|&index| self.links[index].has_room(size))
            .min_by_key(|&index| load(&self.links[index]))?;
        Some(&mut self.links[index])
    }

    #[inline]
    fn owner(&mut self, slot: Slot, size: usize) -> Option<&mut Link> {
        if self.owners.is_empty() {
            self.owners.resize(SLOTS, UNKNOWN);
        }
        let owner = &mut self.owners[usize::from(slot)];
        if *owner == UNKNOWN {
            let hash_node = |&index: &usize| (index as u32, self.links[index].member.hash_node);
            *owner = slot_owner(slot, self.targets.iter().map(hash_node))?;
        }
        Some(&mut self.links[*owner as usize]).filter(|link| link.has_room(size))
    }

    /// A slow server is waited for. One that is down is not: it misses what its queue cannot hold.
    fn copy_to_all(
        &mut self,
        data: &[u8],
        span: &Span,
        when_full: WhenFull,
        tally: &mut Tally,
    ) -> bool {
        let size = span.wire().len() + FRAME_OVERHEAD;
        if when_full != WhenFull::Drop
            && self.links.iter().any(|link| link.serves && !link.has_room(size))
        {
            return false;
        }
        for &index in &self.targets {
            match &mut self.links[index] {
                link if link.has_room(size) => link.queue.open.push(data, span),
                _ => tally.overflowed += 1,
            }
        }
        tally.extra_copies += self.targets.len() - 1;
        true
    }
}

/// A comparison, since a remainder would cost a division for each frame.
#[inline(always)]
fn turn_after(turn: usize, schedule: &[usize]) -> usize {
    if turn + 1 == schedule.len() { 0 } else { turn + 1 }
}
