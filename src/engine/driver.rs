//! Runs a loop's turns: poll, handle I/O, run timers and tasks, write.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use mio::{Events, Poll};

use super::channel::state::Flags;
use super::event_loop::{EventLoop, LoopSettings};
use super::group::{LoopHandle, RemoteTask};
use super::pipeline::dispatch::{run_deferred, run_task};
use super::transport::tls::handshake;
use super::{timers, transport};

const EVENTS_A_TURN: usize = 256;
/// The loop checks the clock after this many tasks, and runs at least one such batch a turn.
const TASK_BATCH: usize = 64;

/// Turns the [`EventLoop`] that it was made with. Handlers and tasks get only the loop, so they
/// cannot start a turn inside a turn.
pub struct LoopDriver {
    events: Events,
    tasks: Receiver<RemoteTask>,
    has_tasks: bool,
    settings: Arc<LoopSettings>,
}

impl LoopDriver {
    pub fn new(name: String, settings: Arc<LoopSettings>) -> io::Result<(Self, EventLoop)> {
        let poll = Poll::new()?;
        let (handle, tasks) = LoopHandle::new(name, &poll)?;
        let event_loop = EventLoop::new(poll, handle, settings.clone());
        Ok((
            Self {
                events: Events::with_capacity(EVENTS_A_TURN),
                tasks,
                has_tasks: false,
                settings,
            },
            event_loop,
        ))
    }

    pub(super) fn run(mut self, mut event_loop: EventLoop) -> ! {
        crate::stats::claim_shard();
        loop {
            self.turn(&mut event_loop, None);
        }
    }

    /// Waits for work, no longer than `longest`, and does it.
    pub fn turn(&mut self, event_loop: &mut EventLoop, longest: Option<Duration>) {
        let has_work = self.has_work(event_loop);
        if let Some(wait) =
            event_loop.core.coalescing.end_turn(event_loop.core.now).filter(|_| !has_work)
        {
            std::thread::sleep(wait);
        }
        let timeout = if has_work {
            Some(Duration::ZERO)
        } else {
            let next_timer = event_loop
                .core
                .timers
                .next_deadline()
                .map(|deadline| deadline.saturating_duration_since(Instant::now()));
            next_timer.into_iter().chain(longest).min()
        };
        if let Err(error) = event_loop.poll.poll(&mut self.events, timeout)
            && error.kind() != io::ErrorKind::Interrupted
        {
            tracing::error!(%error, "cannot poll for events");
        }
        event_loop.core.now = Instant::now();
        // Record all events before any handler runs, because a close could give a token to another
        // channel.
        for event in &self.events {
            if let Some(channel) = event_loop.channels.by_token(event.token()) {
                transport::note_readiness(channel, &mut event_loop.core, event);
            }
        }
        self.work(event_loop);
    }

    pub(super) fn has_work(&self, event_loop: &EventLoop) -> bool {
        self.has_tasks || event_loop.core.has_work() || !event_loop.turn_end.is_empty()
    }

    /// Runs the part of a turn that follows the poll.
    pub(super) fn work(&mut self, event_loop: &mut EventLoop) {
        run_deferred(event_loop);
        // A channel that uses up its share rejoins the back of the list, and waits for the next
        // turn.
        let (ready, handshakes) = (event_loop.core.ready.len(), event_loop.core.handshakes.len());
        for _ in 0..ready {
            let Some(id) = event_loop.core.ready.pop_front() else { break };
            if let Some(channel) = event_loop.channels.get_mut(id) {
                channel.flags -= Flags::IN_READY_LIST;
                event_loop.core.coalescing.note_served(channel, event_loop.core.now);
                transport::serve(event_loop, id);
                run_deferred(event_loop);
            }
        }
        Self::write_dirty(event_loop);
        if event_loop.core.handshakes.len() > 0 {
            let has_served_others = handshakes + ready > event_loop.core.handshakes.len();
            handshake::run_waiting(event_loop, has_served_others);
            Self::write_dirty(event_loop);
        }
        self.has_tasks |= event_loop.handle().take_notification();
        if self.has_tasks
            || event_loop
                .core
                .timers
                .next_deadline()
                .is_some_and(|deadline| deadline <= event_loop.core.now)
        {
            self.run_tasks(event_loop);
            Self::write_dirty(event_loop);
        }
        event_loop.core.budget.publish();
    }

    fn write_dirty(event_loop: &mut EventLoop) {
        for _ in 0..event_loop.turn_end.len() {
            let Some(hook) = event_loop.turn_end.pop_front() else { break };
            run_task(event_loop, |event_loop| hook.turn_end(event_loop));
            run_deferred(event_loop);
        }
        while let Some(id) = event_loop.core.dirty.pop_front() {
            if let Some(channel) = event_loop.channels.get_mut(id) {
                channel.flags -= Flags::IN_DIRTY_LIST;
                transport::write(&mut event_loop.channels, &mut event_loop.core, id);
                run_deferred(event_loop);
            }
        }
    }

    fn run_tasks(&mut self, event_loop: &mut EventLoop) {
        let io_ratio = self.settings.io_ratio.load(Ordering::Relaxed).clamp(1, 100);
        let started = Instant::now();
        let allowed =
            started.saturating_duration_since(event_loop.core.now) * (100 - io_ratio) / io_ratio;
        loop {
            for _ in 0..TASK_BATCH {
                let ran_timer = timers::run_due(event_loop);
                run_deferred(event_loop);
                let task = self.tasks.try_recv().ok();
                self.has_tasks = task.is_some();
                match task {
                    Some(task) => run_task(event_loop, task),
                    None if ran_timer => {}
                    None => return,
                }
                run_deferred(event_loop);
            }
            if io_ratio < 100 && started.elapsed() >= allowed {
                return;
            }
        }
    }
}
