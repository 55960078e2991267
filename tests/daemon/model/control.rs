//! The control socket, shared by more lanes than it has seats.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use pipewright::daemon::admin::report::Status;

use crate::support::*;

pub struct SharedControl<'a> {
    daemon: Mutex<&'a Daemon>,
    /// With the time at which it was asked for.
    latest: Mutex<(Instant, Arc<Status>)>,
}

impl<'a> SharedControl<'a> {
    pub fn new(daemon: &'a Daemon) -> Self {
        Self { daemon: daemon.into(), latest: (Instant::now(), Arc::default()).into() }
    }

    /// A reading begun after this call, which the lanes that wait meanwhile share.
    pub fn status(&self) -> Arc<Status> {
        let called = Instant::now();
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.0 <= called {
            let daemon = *self.lock();
            *latest = (Instant::now(), daemon.status().into());
        }
        latest.1.clone()
    }

    /// The ids of a listener's open connections, in rising order.
    pub fn open(&self, listener: &str) -> Vec<u64> {
        let all = self.lock().connections().into_iter();
        all.filter(|open| open.listener == listener).map(|open| open.id).collect()
    }

    /// The connection may have ended by itself.
    pub fn kill(&self, id: u64) {
        let _ = self.lock().control().kill(id);
    }

    /// For UDP, which has no end of its own but a timeout.
    pub fn kill_all(&self, listener: &str) {
        self.open(listener).into_iter().for_each(|id| self.kill(id));
    }

    fn lock(&self) -> MutexGuard<'_, &'a Daemon> {
        self.daemon.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
