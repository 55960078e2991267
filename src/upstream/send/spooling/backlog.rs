//! A sender's end of one lane. Its frames are, from the oldest: `ready`, those in the spool, `gathered`.

use std::sync::Arc;
use std::time::Instant;

use super::disk::Disk;
use super::pace::Pace;
use crate::upstream::send::batch::Batch;
use crate::upstream::send::frame_queue::FrameQueue;
use crate::upstream::send::io::Io;
use crate::upstream::spool::Lane;

/// Gathered frames go to the disk at this size if no server is up.
const GATHER_SIZE: usize = 256 << 10;
/// Otherwise at this one, since the links may yet take them. If new frames always went to the disk
/// before the last ones were read, a lane under load would never end.
const CATCH_UP_SIZE: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Read {
    None,
    Asked,
    /// Frames have been appended since, so its answer cannot be the last.
    Overtaken,
}

pub struct Backlog {
    pub lane: Arc<Lane>,
    /// Another sender filled it, and this one only drains it.
    pub is_leftover: bool,
    /// Frames that wait for the links.
    pub ready: FrameQueue,
    /// `None` only while it is lent to a link.
    pub gathered: Option<Box<FrameQueue>>,
    pub pace: Pace,
    gathered_since: Option<Instant>,
    has_unread: bool,
    read: Read,
    ticket: u64,
}

impl Backlog {
    pub fn new(lane: Arc<Lane>, is_leftover: bool, disk: &Disk) -> Self {
        Self {
            lane,
            is_leftover,
            ready: FrameQueue::charged_to(&disk.pool.unassigned),
            gathered: Some(Box::new(FrameQueue::charged_to(disk.spool.gathered()))),
            pace: Pace::default(),
            gathered_since: None,
            has_unread: is_leftover,
            read: Read::None,
            ticket: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && !self.has_unread && self.gathered_since.is_none()
    }

    /// Call it after each addition to `gathered`.
    pub fn note_gathered(&mut self, io: &mut impl Io) {
        if let Some(gathered) = self.gathered.as_mut().filter(|it| !it.is_empty()) {
            gathered.publish(io);
            self.gathered_since.get_or_insert(io.now());
        }
    }

    /// When the gathered frames must go to the disk.
    pub fn deadline(&self, disk: &Disk) -> Option<Instant> {
        self.gathered_since.map(|since| since + disk.spool.gather_time())
    }

    /// Sends the gathered frames to the disk if they are old enough or many enough.
    pub fn append_if_due(&mut self, io: &mut impl Io, disk: &Disk, has_server: bool) {
        let (Some(deadline), Some(gathered)) = (self.deadline(disk), &self.gathered) else {
            return;
        };
        if deadline <= io.now()
            || gathered.size() >= if has_server { CATCH_UP_SIZE } else { GATHER_SIZE }
            || disk.spool.has_gathered_much()
            || !io.is_within_half_budget()
        {
            self.append(io, disk);
        }
    }

    /// `older` go in front of all its frames.
    pub fn prepend(&mut self, io: &mut impl Io, disk: &Disk, mut older: Vec<Batch>) {
        older.extend(self.ready.extract(|_| true));
        if !older.is_empty() {
            disk.prepend(&self.lane, older);
            self.ready.publish(io);
            (self.has_unread, self.read) = (true, Read::None);
        }
    }

    /// Takes the answer to its read, if that has come.
    pub fn receive(&mut self, io: &mut impl Io, disk: &Disk) {
        if self.read != Read::None
            && let Some(chunk) = self.lane.take_answer(self.ticket)
        {
            self.has_unread = !chunk.is_last || self.read == Read::Overtaken;
            self.read = Read::None;
            for block in chunk.blocks {
                self.ready.push_back(disk.batch(&self.lane, block));
            }
            self.ready.publish(io);
        }
    }

    /// If `ready` is empty, gets its next frames: at once, or else by asking the spool.
    pub fn refill(&mut self, io: &mut impl Io, disk: &Disk) {
        if !self.ready.is_empty() || self.read != Read::None {
            return;
        }
        if self.has_unread {
            (self.ticket, self.read) = (self.ticket + 1, Read::Asked);
            return disk.read(&self.lane, self.ticket);
        }
        self.take_gathered(io).into_iter().for_each(|batch| self.ready.push_back(batch));
        self.ready.publish(io);
    }

    /// Puts all its frames into the spool, for any sender.
    pub fn leave(mut self, io: &mut impl Io, disk: &Disk) {
        self.prepend(io, disk, Vec::new());
        self.append(io, disk);
        disk.leave(&self.lane);
    }

    fn append(&mut self, io: &mut impl Io, disk: &Disk) {
        let batches = self.take_gathered(io);
        if !batches.is_empty() {
            disk.append(&self.lane, batches);
            self.has_unread = true;
            if self.read == Read::Asked {
                self.read = Read::Overtaken;
            }
        }
    }

    fn take_gathered(&mut self, io: &mut impl Io) -> Vec<Batch> {
        self.gathered_since = None;
        let Some(gathered) = &mut self.gathered else { return Vec::new() };
        let batches = gathered.extract(|_| true);
        gathered.publish(io);
        batches
    }
}
