//! A small pool of threads for work that blocks, such as name resolution.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

type Job = Box<dyn FnOnce() + Send>;

const QUEUED_JOBS: usize = 16_384;

/// Its threads end when it is dropped. They are not joined, because a job may be stuck.
pub struct BlockingPool(SyncSender<Job>);

impl BlockingPool {
    pub fn new(name: &str, threads: usize) -> io::Result<Self> {
        let (sender, receiver) = sync_channel::<Job>(QUEUED_JOBS);
        let receiver = Arc::new(Mutex::new(receiver));
        for number in 1..=threads {
            let receiver = receiver.clone();
            let next = move || receiver.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            thread::Builder::new().name(format!("{name}-{number}")).spawn(move || {
                std::iter::from_fn(next).for_each(|job| job());
            })?;
        }
        Ok(Self(sender))
    }

    /// Returns false if the queue is full.
    pub fn try_execute(&self, job: impl FnOnce() + Send + 'static) -> bool {
        self.0.try_send(Box::new(job)).is_ok()
    }
}
