//! The frames of one lane, in order: in segments, or in memory until they can be written.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;

use super::account::Account;
use super::block::Block;
use super::folder::{Folder, SegmentName};
use super::lane::Lane;
use super::lease::Lease;
use super::record::{self, Label};
use super::segment::Segment;
use super::state::State;
use super::summary::{Run, SUMMARY};
use crate::stats::Dropped;

/// Damage of a few sectors touches two records at most, which then hold under 1 MiB.
const RECORD_SIZE: u64 = 384 << 10;
/// Segments are numbered from the middle, since older frames can be put in front.
const FIRST_NUMBER: u64 = 1 << 63;
/// More numbers than the frames that are put in front at one time can need.
const FRONT_NUMBERS: u64 = 1 << 24;

enum Part {
    Written(Segment),
    /// With the number of its frames that have been written already.
    Unwritten(Block, usize),
}

impl Part {
    fn segment(&self) -> Option<&Segment> {
        match self {
            Self::Written(segment) => Some(segment),
            Self::Unwritten(..) => None,
        }
    }

    fn unwritten(&self) -> Option<(&Block, usize)> {
        match self {
            Self::Written(_) => None,
            Self::Unwritten(block, written) => Some((block, *written)),
        }
    }

    fn unread(&self) -> u64 {
        match self {
            Self::Written(segment) => segment.unread(),
            Self::Unwritten(block, written) => (block.spans.len() - written) as u64,
        }
    }
}

/// What an attempt to write came to.
pub enum Written {
    Nothing,
    /// Their size, and the leases of the blocks that are now written whole.
    Records(u64, Vec<Arc<Lease>>),
    /// The first would take this much.
    NoSpace(u64),
}

pub struct LaneStore {
    pub lane: Arc<Lane>,
    pub account: Account,
    state: Arc<State>,
    parts: VecDeque<Part>,
    unwritten_parts: usize,
    unwritten_size: usize,
}

impl LaneStore {
    pub fn new(lane: Arc<Lane>, account: Account, state: &Arc<State>, found: Vec<Segment>) -> Self {
        found.iter().for_each(|segment| state.add_to_files(segment.length(), segment.frames()));
        Self {
            lane,
            account,
            state: state.clone(),
            parts: found.into_iter().map(Part::Written).collect(),
            unwritten_parts: 0,
            unwritten_size: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn has_unread(&self) -> bool {
        self.parts.iter().any(|part| part.unread() > 0)
    }

    pub fn unread(&self) -> u64 {
        self.parts.iter().map(Part::unread).sum()
    }

    /// When the oldest of the frames in its segments was spooled.
    pub fn oldest(&self) -> Option<u64> {
        self.parts.iter().find_map(Part::segment).map(Segment::time)
    }

    pub fn unwritten_size(&self) -> usize {
        self.unwritten_size
    }

    /// Makes its frames those of an upstream that has not counted them yet.
    pub fn set_account(&mut self, account: &Account) {
        if !self.account.is(account) {
            self.account.hand_over(account, self.unread());
            self.account = account.clone();
        }
    }

    pub fn oldest_unwritten(&self) -> Option<u64> {
        self.parts[self.first_unwritten()?].unwritten().map(|(block, _)| block.time)
    }

    pub fn append(&mut self, blocks: Vec<Block>) {
        self.note_unwritten(&blocks);
        self.parts.extend(blocks.into_iter().map(|block| Part::Unwritten(block, 0)));
    }

    pub fn prepend(&mut self, mut blocks: Vec<Block>) {
        // They are older than all that the lane holds, though they may be new to the spool.
        let oldest = self.oldest().into_iter().chain(self.oldest_unwritten()).min();
        blocks.iter_mut().for_each(|block| block.time = block.time.min(oldest.unwrap_or(u64::MAX)));
        self.note_unwritten(&blocks);
        blocks.into_iter().rev().for_each(|block| self.parts.push_front(Part::Unwritten(block, 0)));
    }

    /// Writes the first of the unwritten frames, as far as they fit in `space`: one record, and more
    /// while they have not reached `size`.
    pub fn write(
        &mut self,
        folder: &mut Folder,
        segment_size: u64,
        (size, space): (u64, u64),
    ) -> io::Result<Written> {
        let Some(mut at) = self.first_unwritten() else { return Ok(Written::Nothing) };
        let before = at.checked_sub(1).and_then(|before| self.parts[before].segment());
        let open = before.and_then(|it| Some((it.name, it.next_frame(segment_size)?, it.length())));
        let (name, mut first, length) = open.unwrap_or_else(|| (self.new_name(at), 0, 0));
        let mut total = if open.is_some() { 0 } else { SUMMARY as u64 };
        let mut records = Vec::new();
        for (block, written) in self.parts.range(at..).map_while(Part::unwritten) {
            let count = block.frames_within(written, RECORD_SIZE.min(segment_size) as usize);
            let Lane { destination, inherited, .. } = &*self.lane;
            let label =
                Label { first, destination: destination.clone(), inherited: inherited.clone() };
            let frames = written..written + count;
            let (head, data) = record::encode(label, block, frames.clone(), name.salt)?;
            let with_it = total + (head.len() + data.len()) as u64;
            match with_it > space {
                true if records.is_empty() => return Ok(Written::NoSpace(with_it)),
                true => break,
                false => (total, first) = (with_it, first + count as u64),
            }
            let is_last = frames.end < block.spans.len() || length + total >= segment_size;
            records.push((head, frames));
            if is_last || total >= size {
                break;
            }
        }
        if let (None, Some((block, _))) = (open, self.parts[at].unwritten()) {
            self.parts.insert(at, Part::Written(Segment::create(folder, name, block.time)?));
            at += 1;
        }
        let frames = self.append_records(folder, at, &records)?;
        self.state.add_to_files(total, frames);
        let leases = records.iter().filter_map(|(_, frames)| self.note_written(at, frames.end));
        Ok(Written::Records(total, leases.collect()))
    }

    /// The next frames, or none if all have been read. `lease` makes the lease for those of a segment.
    pub fn read(
        &mut self,
        folder: &mut Folder,
        lease: impl FnOnce(SegmentName, Run, u64) -> Lease,
    ) -> io::Result<Vec<Block>> {
        while let Some(at) = self.parts.iter().position(|part| part.unread() > 0) {
            let Part::Written(segment) = &mut self.parts[at] else {
                return Ok(self.take_unwritten(at).into_iter().collect());
            };
            let read = segment.read(
                folder,
                || self.state.take_spare().unwrap_or_default(),
                &mut |damage| {
                    self.state.take_from_files(0, damage.frames);
                    self.account.count_damage(damage);
                },
            );
            let Some(mut read) = read? else {
                self.remove_if_released(at, folder);
                continue;
            };
            let lease = Arc::new(lease(segment.name, read.run, segment.time()));
            read.blocks.iter_mut().for_each(|block| block.lease = Some(lease.clone()));
            return Ok(read.blocks);
        }
        Ok(Vec::new())
    }

    /// Does nothing if the segment has been evicted.
    pub fn release(&mut self, folder: &mut Folder, name: SegmentName, run: Run) -> io::Result<()> {
        // Segments that have been read lie at the front, or behind a few that were put there since.
        let found = self.parts.iter_mut().enumerate().find_map(|(at, part)| match part {
            Part::Written(segment) if segment.name == name => Some((at, segment)),
            _ => None,
        });
        let Some((at, segment)) = found else { return Ok(()) };
        let frames = run.frames.end - run.frames.start;
        self.state.take_from_files(0, frames);
        segment.release(run);
        if segment.frames() > 0 {
            return segment.write_summary(folder);
        }
        self.remove_if_released(at, folder);
        Ok(())
    }

    /// Removes the oldest segment. Those of its frames that have been read are still in memory.
    pub fn evict_segment(&mut self, folder: &mut Folder, reason: Dropped) {
        if let Some(at) = self.parts.iter().position(|part| part.segment().is_some()) {
            self.account.count_dropped(reason, self.parts[at].unread());
            self.remove_segment(at, folder);
        }
    }

    /// Drops the first unwritten frame, unless it is in a file already. Says whether it has.
    pub fn drop_oversize(&mut self) -> bool {
        let Some(at) = self.first_unwritten() else { return false };
        let Part::Unwritten(block @ Block { lease: None, .. }, written) = &mut self.parts[at]
        else {
            return false;
        };
        *written += 1;
        if *written == block.spans.len() {
            self.take_unwritten(at);
        }
        self.account.count_dropped(Dropped::Oversize, 1);
        true
    }

    /// Removes the first of the unwritten blocks.
    pub fn pop_unwritten(&mut self) -> Option<Block> {
        self.take_unwritten(self.first_unwritten()?)
    }

    /// The records are of the blocks from `at` on, one of each, and go to the segment before those.
    /// Says how many frames they have.
    fn append_records(
        &mut self,
        folder: &mut Folder,
        at: usize,
        records: &[(Vec<u8>, Range<usize>)],
    ) -> io::Result<u64> {
        let mut parts = self.parts.range_mut(at - 1..);
        let Some(Part::Written(segment)) = parts.next() else { return Ok(0) };
        let blocks = parts.map_while(|part| Part::unwritten(part));
        let pieces = records.iter().zip(blocks).flat_map(|((head, frames), (block, _))| {
            [IoSlice::new(head), IoSlice::new(block.wire(frames.clone()))]
        });
        let frames = records.iter().map(|(_, frames)| frames.len() as u64).sum();
        let outcome = segment.append(folder, &mut Vec::from_iter(pieces), frames);
        outcome.map(|()| frames).inspect_err(|_| self.remove_if_released(at - 1, folder))
    }

    /// Removes the block at `at` if that is all its frames, and then returns its lease.
    fn note_written(&mut self, at: usize, frames: usize) -> Option<Arc<Lease>> {
        let Part::Unwritten(block, written) = &mut self.parts[at] else { return None };
        *written = frames;
        if frames < block.spans.len() {
            return None;
        }
        let mut block = self.take_unwritten(at)?;
        let lease = block.lease.take();
        self.state.give_spare(block);
        lease
    }

    fn note_unwritten(&mut self, blocks: &[Block]) {
        self.unwritten_parts += blocks.len();
        self.unwritten_size += blocks.iter().map(Block::size).sum::<usize>();
    }

    /// They lie at the back, and at times near the front. The segments between are not visited.
    fn first_unwritten(&self) -> Option<usize> {
        let is_unwritten = |part: &Part| part.segment().is_none();
        let at_back = self.parts.iter().rev().take_while(|part| is_unwritten(part)).count();
        match self.unwritten_parts {
            0 => None,
            all if all == at_back => Some(self.parts.len() - at_back),
            _ => self.parts.iter().position(is_unwritten),
        }
    }

    /// Returns those of its frames that are not written.
    fn take_unwritten(&mut self, at: usize) -> Option<Block> {
        let Part::Unwritten(mut block, written) = self.parts.remove(at)? else { return None };
        self.unwritten_parts -= 1;
        self.unwritten_size -= block.size();
        self.state.take_from_memory(&block);
        block.discard_first(written);
        Some(block)
    }

    /// For a segment that goes in before the part at `at`.
    fn new_name(&self, at: usize) -> SegmentName {
        let before = self.parts.range(..at).rev().find_map(Part::segment);
        let number = match (before, self.parts.range(at..).find_map(Part::segment)) {
            (Some(before), _) => before.name.number.saturating_add(1),
            (None, Some(after)) => after.name.number.saturating_sub(FRONT_NUMBERS),
            (None, None) => FIRST_NUMBER,
        };
        SegmentName { lane: self.lane.number, number, salt: RandomState::new().hash_one(number) }
    }

    fn remove_if_released(&mut self, at: usize, folder: &mut Folder) {
        if self.parts[at].segment().is_some_and(|segment| segment.frames() == 0) {
            self.remove_segment(at, folder);
        }
    }

    fn remove_segment(&mut self, at: usize, folder: &mut Folder) {
        let Some(Part::Written(segment)) = self.parts.remove(at) else { return };
        self.state.take_from_files(segment.length(), segment.frames());
        if let Err(error) = folder.remove(segment.name) {
            let (upstream, file) = (&self.account.upstream, folder.path_of(segment.name));
            tracing::warn!(upstream, file = %file.display(), %error, "cannot remove a spool file");
        }
    }
}
