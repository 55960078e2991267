//! Groups of loop threads, and the handle by which other threads reach a loop.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use mio::{Poll, Token, Waker};

use super::driver::LoopDriver;
use super::event_loop::{EventLoop, LoopSettings};
use super::promise::Pending;

pub(super) type RemoteTask = Box<dyn FnOnce(&mut EventLoop) + Send>;

/// Never a channel's slot.
const WAKER: Token = Token(usize::MAX);

/// Time for the log to write out a panic.
const LAST_WORDS: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct LoopHandle(Arc<Mailbox>);

struct Mailbox {
    name: String,
    /// Bounded by its senders: a task stands for a connection within `max_connections`, or for a
    /// control request.
    tasks: Sender<RemoteTask>,
    /// Set from a send until the loop looks, so that a batch of tasks costs one wake-up.
    has_mail: AtomicBool,
    waker: Waker,
}

impl LoopHandle {
    pub(super) fn new(name: String, poll: &Poll) -> io::Result<(Self, Receiver<RemoteTask>)> {
        let (tasks, receiver) = channel();
        let waker = Waker::new(poll.registry(), WAKER)?;
        Ok((Self(Arc::new(Mailbox { name, tasks, has_mail: false.into(), waker })), receiver))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn execute(&self, task: impl FnOnce(&mut EventLoop) + Send + 'static) {
        if self.0.tasks.send(Box::new(task)).is_ok()
            && !self.0.has_mail.swap(true, Ordering::SeqCst)
        {
            // An eventfd refuses a write only when it is already due to wake its reader.
            let _ = self.0.waker.wake();
        }
    }

    pub fn submit<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut EventLoop) -> T + Send + 'static,
    ) -> Pending<T> {
        let (promise, pending) = Pending::new();
        // Nobody is left to tell if the waiter has given up.
        self.execute(move |event_loop| drop(promise.try_send(task(event_loop))));
        pending
    }

    #[inline]
    pub(super) fn take_mail_flag(&self) -> bool {
        self.0.has_mail.load(Ordering::Relaxed) && self.0.has_mail.swap(false, Ordering::SeqCst)
    }
}

/// Its threads start at once, and run until the process ends.
#[derive(Clone)]
pub struct EventLoopGroup {
    loops: Arc<[LoopHandle]>,
    next: Arc<AtomicUsize>,
}

impl EventLoopGroup {
    pub fn start(name: &str, threads: usize, settings: &Arc<LoopSettings>) -> io::Result<Self> {
        let start_one = |number| {
            let (name, settings) = (format!("{name}-{number}"), settings.clone());
            let (started, outcome) = channel();
            thread::Builder::new().name(name.clone()).spawn(move || {
                match LoopDriver::new(name, settings) {
                    Ok((driver, event_loop)) => {
                        let _ = started.send(Ok(event_loop.handle().clone()));
                        let _ = catch_unwind(AssertUnwindSafe(|| driver.run(event_loop)));
                        // Only the engine's own panic gets here. Clients would go on being dealt
                        // to the dead loop, and a supervisor can restart only a process that ends.
                        thread::sleep(LAST_WORDS);
                        std::process::exit(1);
                    }
                    Err(error) => drop(started.send(Err(error))),
                }
            })?;
            outcome.recv().map_err(io::Error::other)?
        };
        (1..=threads.max(1)).map(start_one).collect::<io::Result<_>>().map(Self::of)
    }

    /// A group of loops that exist already. There must be at least one.
    pub fn of(loops: Vec<LoopHandle>) -> Self {
        Self { loops: loops.into(), next: Arc::default() }
    }

    pub fn loops(&self) -> &[LoopHandle] {
        &self.loops
    }

    /// Each loop in turn.
    pub fn next(&self) -> &LoopHandle {
        &self.loops[self.next.fetch_add(1, Ordering::Relaxed) % self.loops.len()]
    }

    /// Runs `question` on every loop at once. The answer of one that takes longer than `patience` is `None`.
    pub fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut EventLoop) -> T + Clone + Send + 'static,
        patience: Duration,
    ) -> Vec<Option<T>> {
        let deadline = Instant::now() + patience;
        let pending: Vec<_> =
            self.loops.iter().map(|handle| handle.submit(question.clone())).collect();
        pending
            .into_iter()
            .map(|pending| pending.wait(deadline.saturating_duration_since(Instant::now())).ok())
            .collect()
    }

    pub fn broadcast(&self, task: impl FnOnce(&mut EventLoop) + Clone + Send + 'static) {
        self.loops.iter().for_each(|handle| handle.execute(task.clone()));
    }
}
