//! A spool as other threads use it. Nothing here touches the disk, or waits.

use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::account::Account;
use super::block::Block;
use super::folder::SegmentName;
use super::lane::{Destination, Lane, Waker};
use super::state::{Leftovers, MEMORY, Room, Settings, SpoolStats, State};
use super::summary::Run;
use crate::upstream::gauge::Gauge;

/// Senders gather frames for at most this long, so that records are not tiny.
const GATHER_TIME: Duration = Duration::from_millis(100);

pub(super) enum LaneCommand {
    Append(Vec<Block>),
    /// It also cancels the lane's read, whose frames then follow these.
    Prepend(Vec<Block>),
    Read {
        ticket: u64,
        waker: Waker,
    },
    /// The lane becomes a leftover.
    Leave,
}

impl LaneCommand {
    pub fn size(&self) -> usize {
        match self {
            Self::Append(blocks) | Self::Prepend(blocks) => blocks.iter().map(Block::size).sum(),
            Self::Read { .. } | Self::Leave => 0,
        }
    }
}

pub(super) enum Command {
    Lane(Arc<Lane>, Account, LaneCommand),
    Release(SegmentName, Run),
    Watch(Weak<dyn Fn() + Send + Sync>),
    /// The sender is dropped once the new settings have been acted on.
    Configure(Sender<()>),
    Wake,
    /// The sender is dropped once all is on disk, and the lock is free.
    Close(Sender<()>),
}

pub struct Spool {
    pub(super) state: Arc<State>,
    /// The frames in it are bounded by `MEMORY`, and the other commands by the lanes and the leases.
    pub(super) commands: Sender<Command>,
}

impl Spool {
    pub fn path(&self) -> &Path {
        &self.state.path
    }

    /// The receiver disconnects once the leftovers are known, and counted for the settings' upstream.
    pub fn configure(&self, settings: Settings) -> Receiver<()> {
        self.state.settings.store(Arc::new(settings));
        let (done, receiver) = channel();
        self.send(Command::Configure(done));
        receiver
    }

    pub fn stats(&self) -> SpoolStats {
        self.state.stats()
    }

    pub fn leftovers(&self) -> Arc<Leftovers> {
        self.state.leftovers.load_full()
    }

    #[inline]
    pub fn has_leftovers(&self, known: &Arc<Leftovers>) -> bool {
        Arc::ptr_eq(&self.state.leftovers.load(), known)
    }

    /// Calls `waker` whenever the leftovers change, and after [`Self::await_progress`].
    pub fn watch(&self, waker: &Waker) {
        self.send(Command::Watch(Arc::downgrade(waker)));
    }

    /// What senders charge the frames to that they gather.
    pub fn gathered(&self) -> &Arc<Gauge> {
        &self.state.gathered
    }

    pub fn gather_time(&self) -> Duration {
        GATHER_TIME.min(self.state.settings.load().sync / 4)
    }

    /// Whether so much has been gathered that it should all go to the disk.
    pub fn has_gathered_much(&self) -> bool {
        self.state.gathered.bytes() >= MEMORY / 2
    }

    /// The reserve is for frames that have been accepted already, and for all frames at shutdown. `held`
    /// is what the upstream has in memory, which a stop must be able to add.
    pub fn room(&self, uses_reserve: bool, held: usize) -> Room {
        self.state.room(uses_reserve, held)
    }

    /// Whether clients that can wait should let the disk catch up.
    pub fn is_behind(&self) -> bool {
        self.state.is_behind()
    }

    /// For the memory of a later read. It must have no lease.
    pub fn give_spare(&self, block: Block) {
        self.state.give_spare(block);
    }

    /// A block that has been written, for its memory.
    pub fn take_spare(&self) -> Option<Block> {
        self.state.take_spare()
    }

    pub fn size(&self) -> u64 {
        self.state.settings.load().size
    }

    /// False once a reload has given the spool to another upstream.
    pub fn belongs_to(&self, account: &Account) -> bool {
        self.state.settings.load().account.is(account)
    }

    /// Whether all that waits for the disk can be written, and so many bytes more.
    pub fn can_take(&self, bytes: usize) -> bool {
        self.state.can_take(bytes)
    }

    /// Whether memory is left for the frames of a client that has closed, whatever the room.
    pub fn can_keep(&self) -> bool {
        self.state.memory() < 2 * MEMORY
    }

    pub fn note_full(&self) {
        if self.state.note_full() {
            self.send(Command::Wake);
        }
    }

    /// It changes whenever memory or space has been freed.
    pub fn progress(&self) -> u64 {
        self.state.progress.load(SeqCst)
    }

    pub fn await_progress(&self) {
        self.state.is_awaited.store(true, SeqCst);
    }

    pub fn new_lane(&self, destination: Destination, inherited: &Arc<str>) -> Arc<Lane> {
        Lane::new(self.state.next_lane.fetch_add(1, Relaxed), destination, inherited.clone())
    }

    pub fn append(&self, lane: &Arc<Lane>, account: &Account, blocks: Vec<Block>) {
        self.state.add_to_memory(&blocks);
        self.send_for(lane, account, LaneCommand::Append(blocks));
    }

    /// For frames that are older than all in the lane. It cancels the lane's read.
    pub fn prepend(&self, lane: &Arc<Lane>, account: &Account, blocks: Vec<Block>) {
        self.state.add_to_memory(&blocks);
        self.send_for(lane, account, LaneCommand::Prepend(blocks));
    }

    /// The answer is for [`Lane::take_answer`]. A lane has one read at a time.
    pub fn read(&self, lane: &Arc<Lane>, account: &Account, ticket: u64, waker: &Waker) {
        self.send_for(lane, account, LaneCommand::Read { ticket, waker: waker.clone() });
    }

    /// Leaves the lane to any sender.
    pub fn leave(&self, lane: &Arc<Lane>, account: &Account) {
        self.send_for(lane, account, LaneCommand::Leave);
    }

    /// The receiver disconnects once all is on disk, and the folder is unlocked.
    pub fn close(&self) -> Receiver<()> {
        let (done, receiver) = channel();
        self.send(Command::Close(done));
        receiver
    }

    fn send_for(&self, lane: &Arc<Lane>, account: &Account, command: LaneCommand) {
        self.state.in_transit.fetch_add(command.size(), Relaxed);
        self.send(Command::Lane(lane.clone(), account.clone(), command));
    }

    pub(super) fn send(&self, command: Command) {
        // The thread ends only after the last sender has closed.
        let _ = self.commands.send(command);
    }
}
