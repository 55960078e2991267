//! The spool's thread: it opens the folder, finds what an earlier process has left, and serves commands.

use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::folder::{Folder, SegmentName};
use super::handle::{Command, Spool};
use super::state::{Leftovers, Settings, State};
use super::store::Store;

/// Commands keep coming under load, and the disk must get its turn.
const COMMANDS_A_STEP: usize = 1024;

/// Locks the folder, which it makes if need be. The frames in it are not looked at until the first
/// [`Spool::configure`].
pub fn open(path: &Path, settings: Settings, timeout: Duration) -> io::Result<Arc<Spool>> {
    let (path, (opened, outcome)) = (path.to_owned(), channel());
    thread::Builder::new().name("spool".into()).spawn(move || {
        match Worker::open(&path, settings) {
            // If nobody waits any longer, the spool is dropped, and that ends the worker.
            Ok((spool, worker)) => {
                drop(opened.send(Ok(spool)));
                worker.run();
            }
            Err(error) => drop(opened.send(Err(error))),
        }
    })?;
    let hung = |_| io::Error::new(io::ErrorKind::TimedOut, "its disk does not answer");
    outcome.recv_timeout(timeout).map_err(hung)?
}

pub struct Worker {
    /// First, so that the folder is unlocked before `closed` is dropped.
    store: Store,
    state: Arc<State>,
    commands: Receiver<Command>,
    found: Vec<SegmentName>,
    watchers: Vec<Weak<dyn Fn() + Send + Sync>>,
    /// What the watchers were last woken for.
    announced: (Arc<Leftovers>, u64),
    /// The size of the blocks that have come in this step.
    arrived: usize,
    configured: Vec<Sender<()>>,
    closed: Option<Sender<()>>,
}

impl Worker {
    pub fn open(path: &Path, settings: Settings) -> io::Result<(Arc<Spool>, Self)> {
        let (folder, found) = Folder::create(path)?;
        let (state, (sender, commands)) = (Arc::new(State::new(path.into(), settings)), channel());
        state.next_lane.store(found.last().map_or(0, |last| last.lane + 1), Relaxed);
        let leftovers = Arc::new(Leftovers { is_recovering: !found.is_empty(), lanes: Vec::new() });
        state.leftovers.store(leftovers.clone());
        let spool = Arc::new(Spool { state: state.clone(), commands: sender });
        let (store, announced) = (Store::new(folder, &spool), (leftovers, 0));
        let (watchers, arrived, configured, closed) = Default::default();
        Ok((
            spool,
            Self {
                store,
                state,
                commands,
                found,
                watchers,
                announced,
                arrived,
                configured,
                closed,
            },
        ))
    }

    fn run(mut self) {
        let mut deadline: Option<Instant> = None;
        while self.closed.is_none() {
            let wait = deadline.map_or(Duration::MAX, |it| it.duration_since(Instant::now()));
            match self.commands.recv_timeout(wait) {
                Ok(command) => self.apply(command, Instant::now()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            deadline = self.step(Instant::now());
        }
        self.finish(Instant::now());
    }

    /// Serves the commands that wait, and says when it must run again.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        self.apply_waiting(COMMANDS_A_STEP, now);
        let deadline = self.store.work(now);
        self.configured.clear();
        self.state.note_arrived(std::mem::take(&mut self.arrived));
        self.state.set_busy(false);
        let (leftovers, progress) = (self.state.leftovers.load(), self.state.progress.load(SeqCst));
        let is_news = (progress != self.announced.1 && self.state.is_awaited.swap(false, SeqCst))
            || !Arc::ptr_eq(&leftovers, &self.announced.0);
        if is_news {
            self.announced = (leftovers.clone(), progress);
            self.watchers.retain(|watcher| watcher.upgrade().inspect(|wake| wake()).is_some());
        }
        deadline
    }

    pub fn finish(mut self, now: Instant) {
        // A sync releases frames that have moved, and that may give the space to move more.
        let mut before = None;
        while before.replace(self.state.progress.load(SeqCst))
            != Some(self.state.progress.load(SeqCst))
        {
            self.apply_waiting(usize::MAX, now);
            self.store.flush(now);
            self.apply_waiting(usize::MAX, now);
        }
        self.store.give_up();
        self.store.flush(now);
    }

    fn apply_waiting(&mut self, most: usize, now: Instant) {
        for _ in 0..most {
            let Ok(command) = self.commands.try_recv() else { break };
            self.apply(command, now);
        }
    }

    fn apply(&mut self, command: Command, now: Instant) {
        self.state.set_busy(true);
        match command {
            Command::Lane(lane, account, command) => {
                self.arrived += command.size();
                self.store.apply(lane, account, command, now)
            }
            Command::Release(name, run) => self.store.release(name, run, now),
            Command::Watch(watcher) => {
                // The leftovers may have changed since it looked.
                watcher.upgrade().inspect(|wake| wake());
                self.watchers.retain(|known| known.strong_count() > 0);
                self.watchers.push(watcher);
            }
            Command::Configure(done) => {
                self.store.recover(&std::mem::take(&mut self.found), now);
                self.configured.push(done);
            }
            Command::Wake => {}
            Command::Close(done) => self.closed = Some(done),
        }
    }
}
