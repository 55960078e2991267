//! The thread that keeps the state file up to date, since a failover happens on an event loop.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use arc_swap::ArcSwap;

use super::state_file::{self, States};
use crate::upstream::{Pool, PoolState};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const SAVE_TIMEOUT: Duration = Duration::from_secs(3);
/// Any one of the waiting requests saves the latest state.
const QUEUED_REQUESTS: usize = 64;

type Reply = SyncSender<Result<(), String>>;

pub struct StateWriter {
    requests: SyncSender<Option<Reply>>,
    target: Arc<ArcSwap<Target>>,
}

#[derive(Default)]
struct Target {
    path: Option<PathBuf>,
    pools: Vec<Weak<Pool>>,
}

impl StateWriter {
    /// It writes nothing until [`Self::follow`].
    pub fn start() -> io::Result<Arc<Self>> {
        let (requests, queue) = sync_channel(QUEUED_REQUESTS);
        let target = Arc::<ArcSwap<Target>>::default();
        let shared = target.clone();
        thread::Builder::new().name("state-file".into()).spawn(move || run(&queue, &shared))?;
        Ok(Arc::new(Self { requests, target }))
    }

    /// Takes the file and the pools of a config that has been applied.
    pub fn follow(&self, path: Option<PathBuf>, pools: &[Arc<Pool>]) {
        self.target
            .store(Target { path, pools: pools.iter().map(Arc::downgrade).collect() }.into());
        self.save_soon();
    }

    /// It never blocks.
    pub fn save_soon(&self) {
        let _ = self.requests.try_send(None);
    }

    /// Returns once the present state is on disk. With no `state_dir` that is at once.
    pub fn save(&self) -> Result<(), String> {
        let (reply, outcome) = sync_channel(1);
        let outcome = self
            .requests
            .try_send(Some(reply))
            .ok()
            .and_then(|()| outcome.recv_timeout(SAVE_TIMEOUT).ok());
        outcome.unwrap_or_else(|| Err("the state file was not written in time".into()))
    }
}

fn run(requests: &Receiver<Option<Reply>>, target: &ArcSwap<Target>) {
    let (mut written, mut has_failed) = (None, false);
    loop {
        let reply =
            match requests.recv_timeout(if has_failed { RETRY_INTERVAL } else { Duration::MAX }) {
                Err(RecvTimeoutError::Disconnected) => return,
                request => request.ok().flatten(),
            };
        let outcome = save(&target.load(), &mut written);
        if let (Err(error), false) =
            (&outcome, std::mem::replace(&mut has_failed, outcome.is_err()))
        {
            tracing::error!(
                "{error}; until that works, a restart forgets failovers and drained servers"
            );
        }
        reply.inspect(|reply| _ = reply.try_send(outcome));
    }
}

fn save(target: &Target, written: &mut Option<(PathBuf, States)>) -> Result<(), String> {
    let Some(path) = &target.path else { return Ok(()) };
    let pools = target.pools.iter().filter_map(Weak::upgrade);
    let states = pools
        .map(|pool| (pool.name.clone(), pool.state()))
        .filter(|it| it.1 != PoolState::default());
    let wanted = (path.clone(), States::from_iter(states));
    // A daemon with nothing to keep needs no folder that it can write to.
    if written.as_ref() != Some(&wanted) && (!wanted.1.is_empty() || path.exists()) {
        *written = None;
        state_file::write(path, &wanted.1)
            .map_err(|error| format!("cannot write the state file {}: {error}", path.display()))?;
        *written = Some(wanted);
    }
    Ok(())
}
