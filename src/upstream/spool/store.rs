//! All the lanes of a spool, and when they are read, written, evicted and synced.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::account::Account;
use super::folder::{Folder, SegmentName};
use super::handle::{Command, LaneCommand, Spool};
use super::lane::{Chunk, Lane, Waker};
use super::lane_store::{LaneStore, Written};
use super::lease::Lease;
use super::recovery;
use super::state::{CALM, Leftovers, MEMORY, Settings, State};
use super::summary::Run;
use super::syncer::Syncer;
use crate::stats::Dropped;

/// Records are written together up to this size, for which the kernel needs fewer and larger pages.
const WRITE_SIZE: u64 = 1 << 20;
/// How soon a read or a write that has failed is tried again.
const RETRY: Duration = Duration::from_millis(250);
/// New frames wait until a leftover has been acknowledged, but only this long for a server that has
/// stopped reading.
const SETTLE: Duration = Duration::from_secs(5);

struct Entry {
    frames: LaneStore,
    /// The ticket of the read that waits for an answer.
    read: Option<(u64, Waker)>,
    /// For a leftover, when its frames last moved.
    left: Option<Instant>,
}

pub struct Store {
    folder: Folder,
    state: Arc<State>,
    spool: Weak<Spool>,
    lanes: BTreeMap<u64, Entry>,
    syncer: Syncer,
    write_retry: Option<Instant>,
    read_retry: Option<Instant>,
}

impl Store {
    pub fn new(folder: Folder, spool: &Arc<Spool>) -> Self {
        Self {
            folder,
            state: spool.state.clone(),
            spool: Arc::downgrade(spool),
            lanes: BTreeMap::new(),
            syncer: Syncer::default(),
            write_retry: None,
            read_retry: None,
        }
    }

    pub fn recover(&mut self, found: &[SegmentName], now: Instant) {
        let account = self.state.settings.load().account.clone();
        for names in found.chunk_by(|a, b| a.lane == b.lane) {
            if let Some(frames) = recovery::recover(&mut self.folder, names, &account, &self.state)
            {
                self.lanes
                    .insert(frames.lane.number, Entry { frames, read: None, left: Some(now) });
            }
        }
    }

    pub fn apply(&mut self, lane: Arc<Lane>, account: Account, command: LaneCommand, now: Instant) {
        let entry = self.lanes.entry(lane.number).or_insert_with(|| {
            let frames = LaneStore::new(lane.clone(), account.clone(), &self.state, Vec::new());
            Entry { frames, read: None, left: None }
        });
        entry.frames.set_account(&account);
        if let LaneCommand::Prepend(_) | LaneCommand::Leave = command {
            let unread = lane.replace_answer(None).map(|chunk| chunk.blocks).unwrap_or_default();
            self.state.add_to_memory(&unread);
            entry.frames.prepend(unread);
            entry.read = None;
        }
        match command {
            LaneCommand::Append(blocks) => entry.frames.append(blocks),
            LaneCommand::Prepend(blocks) => entry.frames.prepend(blocks),
            LaneCommand::Read { ticket, waker } => entry.read = Some((ticket, waker)),
            LaneCommand::Leave => {
                entry.left = Some(now);
                lane.disown();
                // The list may hold the lane already, and senders must see a change even so.
                let Leftovers { is_recovering, lanes } = &**self.state.leftovers.load();
                let renewed = Leftovers { is_recovering: *is_recovering, lanes: lanes.clone() };
                self.state.leftovers.store(Arc::new(renewed));
            }
        }
    }

    pub fn release(&mut self, name: SegmentName, run: Run, now: Instant) {
        let Some(entry) = self.lanes.get_mut(&name.lane) else { return };
        entry.left = entry.left.map(|_| now);
        if let Err(error) = entry.frames.release(&mut self.folder, name, run) {
            let upstream = &entry.frames.account.upstream;
            tracing::warn!(upstream, %error, "cannot mark spooled frames as sent; a restart may repeat them");
        }
    }

    /// Does all that is due, and says when there is more.
    pub fn work(&mut self, now: Instant) -> Option<Instant> {
        let settings = self.state.settings.load_full();
        // A read goes first, since frames that it takes from memory need not be written at all.
        if self.read_retry.is_none_or(|retry| retry <= now) {
            self.read(now);
        }
        let is_nearly_full =
            |state: &State| state.space_under(settings.limit()) < settings.segment_size() as usize;
        while is_nearly_full(&self.state) && self.evict(false) {}
        if self.write_retry.is_none_or(|retry| retry <= now) {
            self.write_and_sync(&settings, false, now);
        }
        while settings.evicts && self.evict_unwritten() {}
        let settles = self.publish(&settings, now);
        let syncs = self.syncer.deadline(&self.folder, settings.sync, now);
        let calms = self.state.is_still_full().then(|| now + CALM / 2);
        [self.write_retry.or(syncs), self.read_retry, settles, calms].into_iter().flatten().min()
    }

    /// Writes and syncs all that it can.
    pub fn flush(&mut self, now: Instant) {
        self.write_and_sync(&self.state.settings.load(), true, now);
    }

    /// Counts what could not be written as dropped, unless it is still in the file that it came from.
    pub fn give_up(&mut self) {
        for Entry { frames, .. } in self.lanes.values_mut() {
            let mut lost = 0;
            while let Some(block) = frames.pop_unwritten() {
                match &block.lease {
                    Some(lease) if lease.is_in(&self.folder) => lease.keep(),
                    _ => lost += block.spans.len() as u64,
                }
            }
            frames.account.count_dropped(Dropped::Shutdown, lost);
        }
    }

    fn read(&mut self, now: Instant) {
        let has_failed = self.read_retry.take().is_some();
        for entry in self.lanes.values_mut() {
            let Some((ticket, waker)) = entry.read.take() else { continue };
            self.state.set_busy(true);
            // A lease keeps the spool open, so that its release is not lost.
            let lease = |name, run, time| {
                let spool = self.spool.upgrade();
                let release = move || spool.map_or((), |it| it.send(Command::Release(name, run)));
                Lease::new(name, time, release)
            };
            match entry.frames.read(&mut self.folder, lease) {
                Ok(blocks) => {
                    let chunk = Chunk { ticket, blocks, is_last: !entry.frames.has_unread() };
                    entry.frames.lane.replace_answer(Some(chunk));
                    entry.left = entry.left.map(|_| now);
                    waker();
                }
                Err(error) => {
                    if !has_failed {
                        let (upstream, dir) = (&entry.frames.account.upstream, self.folder.path());
                        tracing::error!(upstream, dir = %dir.display(), %error, "cannot read the spool");
                    }
                    (entry.read, self.read_retry) = (Some((ticket, waker)), Some(now + RETRY));
                }
            }
        }
    }

    /// Writes all that `size` allows.
    fn write(&mut self, settings: &Settings, is_last: bool) -> io::Result<()> {
        // A write fails whole, so single records make the most of a disk that is nearly full.
        let size = if is_last || self.write_retry.is_some() { 0 } else { WRITE_SIZE };
        let mut next = 0;
        while let Some((&number, entry)) = self.lanes.range_mut(next..).next() {
            self.state.set_busy(true);
            let space = settings.size.saturating_sub(self.state.bytes.load(Relaxed));
            match entry.frames.write(&mut self.folder, settings.segment_size(), (size, space)) {
                Ok(Written::Records(size, leases)) => self.syncer.note_written(size, leases),
                // Until the last moment, such a frame may wait for a server instead.
                Ok(Written::NoSpace(size)) if size > settings.size => {
                    if !((settings.evicts || is_last) && entry.frames.drop_oversize()) {
                        next = number + 1;
                    }
                }
                Ok(Written::NoSpace(_)) => {
                    self.state.note_full();
                    if !self.evict(settings.evicts) {
                        next = number + 1;
                    }
                }
                Ok(Written::Nothing) => next = number + 1,
                Err(error) if is_out_of_space(&error) && self.evict(settings.evicts) => {
                    self.state.note_full();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn write_and_sync(&mut self, settings: &Settings, is_last: bool, now: Instant) {
        let mut outcome = self.write(settings, is_last);
        let due = self.syncer.deadline(&self.folder, settings.sync, now);
        if is_last || outcome.is_err() || due.is_some_and(|due| due <= now) {
            self.state.set_busy(true);
            outcome = outcome.and(self.syncer.sync(&mut self.folder));
        }
        self.write_retry = outcome.is_err().then(|| now + RETRY);
        self.state.note_writes(outcome);
    }

    /// Removes a segment that nothing can send, or else if `any` the oldest. False if there is none.
    fn evict(&mut self, any: bool) -> bool {
        let lanes = self.lanes.values_mut().map(|entry| &mut entry.frames);
        let ranked = lanes.filter_map(|it| Some(((!it.lane.is_stranded(), it.oldest()?), it)));
        match ranked.min_by_key(|(rank, _)| *rank) {
            Some(((false, _), frames)) => frames.evict_segment(&mut self.folder, Dropped::NoServer),
            Some((_, frames)) if any => frames.evict_segment(&mut self.folder, Dropped::Evicted),
            _ => return false,
        }
        true
    }

    /// Drops the oldest block that waits for the disk, if too many do.
    fn evict_unwritten(&mut self) -> bool {
        if self.lanes.values().map(|it| it.frames.unwritten_size()).sum::<usize>() <= MEMORY / 4 {
            return false;
        }
        let lanes = self.lanes.values_mut().map(|entry| &mut entry.frames);
        let oldest =
            lanes.filter_map(|it| Some((it.oldest_unwritten()?, it))).min_by_key(|it| it.0);
        let Some((_, frames)) = oldest else { return false };
        let dropped = frames.pop_unwritten().map_or(0, |block| block.spans.len());
        frames.account.count_dropped(Dropped::Evicted, dropped as u64);
        true
    }

    /// Returns when a leftover will stop holding up new frames.
    fn publish(&mut self, settings: &Settings, now: Instant) -> Option<Instant> {
        self.lanes.retain(|_, entry| !entry.frames.is_empty() || entry.read.is_some());
        // An idle spool holds no memory.
        while self.lanes.is_empty() && self.state.take_spare().is_some() {}
        let (mut listed, mut settles) = (Vec::new(), Vec::new());
        for Entry { frames, left, .. } in self.lanes.values_mut() {
            let Some(settled) = left.map(|moved| moved + SETTLE) else { continue };
            if frames.lane.owner().is_none() {
                frames.set_account(&settings.account);
            }
            if frames.has_unread() || now < settled {
                listed.push(frames.lane.clone());
                settles.extend((!frames.has_unread()).then_some(settled));
            }
        }
        let known = self.state.leftovers.load();
        let numbers = |lanes: &[Arc<Lane>]| lanes.iter().map(|it| it.number).collect::<Vec<_>>();
        if known.is_recovering || numbers(&known.lanes) != numbers(&listed) {
            self.state.leftovers.store(Arc::new(Leftovers { is_recovering: false, lanes: listed }));
        }
        let oldest = self.lanes.values().filter_map(|entry| entry.frames.oldest()).min();
        self.state.oldest.store(oldest.unwrap_or(0), Relaxed);
        settles.into_iter().min()
    }
}

fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
