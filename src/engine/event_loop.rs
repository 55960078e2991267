//! One thread's loop: poll, handle I/O, run timers and tasks, write.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use mio::{Events, Poll};

use super::budget::Budget;
use super::buffers::READ_BUFFER;
use super::channel::{Channel, ChannelId, State};
use super::channel_table::Channels;
use super::dispatch::Deferred;
use super::group::{LoopHandle, RemoteTask};
use super::timers::Timers;
use super::transport::{DatagramBatch, PipePool};

const EVENTS_A_TURN: usize = 256;
/// Tasks run in batches of this many between looks at the clock, and at least one batch a turn.
const TASK_BATCH: usize = 64;

/// What all loops share. A reload may change the values.
pub struct LoopSettings {
    /// The share of a busy loop's time that goes to I/O, in percent.
    pub io_ratio: AtomicU32,
    pub budget: Budget,
}

impl Default for LoopSettings {
    fn default() -> Self {
        Self { io_ratio: 50.into(), budget: Budget::new(usize::MAX, || ()) }
    }
}

/// Gathers output during a turn, and is called once before the turn's writes.
pub trait TurnEnd {
    fn turn_end(self: Rc<Self>, event_loop: &mut EventLoop);
}

pub struct EventLoop {
    pub(super) poll: Poll,
    pub(super) channels: Channels,
    pub(super) timers: Timers,
    pub(super) deferred: VecDeque<Deferred>,
    /// Channels that may read without a new edge.
    pub(super) ready: VecDeque<ChannelId>,
    pub(super) dirty: VecDeque<ChannelId>,
    /// Channels paused by the buffer limit.
    pub(super) starved: Vec<ChannelId>,
    pub(super) awaiting_keepalive: Vec<(ChannelId, Duration)>,
    pub(super) read_buffer: Box<[u8]>,
    pub(super) datagram_batch: Option<Box<DatagramBatch>>,
    pub(super) pipes: PipePool,
    pub(super) settings: Arc<LoopSettings>,
    pub(super) unpublished: isize,
    pub(super) now: Instant,
    events: Option<Events>,
    turn_end: VecDeque<Rc<dyn TurnEnd>>,
    locals: Vec<Rc<dyn Any>>,
    handle: LoopHandle,
    tasks: Receiver<RemoteTask>,
    has_tasks: bool,
}

impl EventLoop {
    pub fn new(name: String, settings: Arc<LoopSettings>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (handle, tasks) = LoopHandle::new(name, &poll)?;
        Ok(Self {
            poll,
            channels: Channels::default(),
            timers: Timers::default(),
            deferred: VecDeque::new(),
            ready: VecDeque::new(),
            dirty: VecDeque::new(),
            starved: Vec::new(),
            awaiting_keepalive: Vec::new(),
            read_buffer: vec![0; READ_BUFFER].into(),
            datagram_batch: None,
            pipes: PipePool::default(),
            settings,
            unpublished: 0,
            now: Instant::now(),
            events: Some(Events::with_capacity(EVENTS_A_TURN)),
            turn_end: VecDeque::new(),
            locals: Vec::new(),
            handle,
            tasks,
            has_tasks: false,
        })
    }

    /// The time at which this turn began.
    #[inline]
    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn handle(&self) -> &LoopHandle {
        &self.handle
    }

    #[inline]
    pub fn channel(&self, id: ChannelId) -> Option<&Channel> {
        self.channels.get(id)
    }

    pub fn channel_mut(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.channels.get_mut(id)
    }

    pub fn channels(&self) -> impl Iterator<Item = (ChannelId, &Channel)> {
        self.channels.iter()
    }

    pub fn channel_count(&self) -> usize {
        self.channels.len()
    }

    /// This loop's one value of a type, for state that its channels share.
    pub fn local<T: Default + 'static>(&mut self) -> Rc<T> {
        self.locals.iter().find_map(|local| local.clone().downcast().ok()).unwrap_or_else(|| {
            let local = Rc::new(T::default());
            self.locals.push(local.clone());
            local
        })
    }

    pub fn at_turn_end(&mut self, hook: Rc<dyn TurnEnd>) {
        self.turn_end.push_back(hook);
    }

    pub(super) fn run(mut self) -> ! {
        crate::stats::claim_shard();
        loop {
            self.turn(None);
        }
    }

    /// Waits for work, no longer than `longest`, and does it.
    pub fn turn(&mut self, longest: Option<Duration>) {
        let timeout = if self.has_work() {
            Some(Duration::ZERO)
        } else {
            let next_timer = self
                .timers
                .next_deadline()
                .map(|deadline| deadline.saturating_duration_since(Instant::now()));
            next_timer.into_iter().chain(longest).min()
        };
        let Some(mut events) = self.events.take() else { return };
        if let Err(error) = self.poll.poll(&mut events, timeout)
            && error.kind() != io::ErrorKind::Interrupted
        {
            tracing::error!(%error, "cannot poll for events");
        }
        self.now = Instant::now();
        // All readiness is noted before any handler runs, so no token can have changed its owner.
        for event in &events {
            self.note_readiness(event);
        }
        self.events = Some(events);
        self.work();
    }

    pub(super) fn has_work(&self) -> bool {
        self.has_tasks
            || !(self.ready.is_empty()
                && self.dirty.is_empty()
                && self.deferred.is_empty()
                && self.turn_end.is_empty())
    }

    /// A turn, after its poll.
    pub(super) fn work(&mut self) {
        self.settle();
        // A channel that uses up its budget goes to the back, and waits for the next turn.
        for _ in 0..self.ready.len() {
            let Some(id) = self.ready.pop_front() else { break };
            if let Some(channel) = self.channels.get_mut(id) {
                channel.state -= State::IN_READY_LIST;
                self.serve(id);
                self.settle();
            }
        }
        self.write_dirty();
        self.has_tasks |= self.handle.take_mail_flag();
        if self.has_tasks
            || self.timers.next_deadline().is_some_and(|deadline| deadline <= self.now)
        {
            self.run_tasks();
            self.write_dirty();
        }
        self.publish_charges();
    }

    fn write_dirty(&mut self) {
        for _ in 0..self.turn_end.len() {
            let Some(hook) = self.turn_end.pop_front() else { break };
            self.shielded(|event_loop| hook.turn_end(event_loop));
            self.settle();
        }
        while let Some(id) = self.dirty.pop_front() {
            if let Some(channel) = self.channels.get_mut(id) {
                channel.state -= State::IN_DIRTY_LIST;
                self.write_out(id);
                self.settle();
            }
        }
    }

    fn run_tasks(&mut self) {
        let io_ratio = self.settings.io_ratio.load(Ordering::Relaxed).clamp(1, 100);
        let started = Instant::now();
        let allowed = started.saturating_duration_since(self.now) * (100 - io_ratio) / io_ratio;
        loop {
            for _ in 0..TASK_BATCH {
                let ran_timer = self.run_due_timer();
                self.settle();
                let task = self.tasks.try_recv().ok();
                self.has_tasks = task.is_some();
                match task {
                    Some(task) => self.shielded(task),
                    None if ran_timer => {}
                    None => return,
                }
                self.settle();
            }
            if io_ratio < 100 && started.elapsed() >= allowed {
                return;
            }
        }
    }

    #[inline]
    pub(super) fn make_ready(&mut self, id: ChannelId) {
        let state = &mut self.channels[id].state;
        if !state.contains(State::IN_READY_LIST) {
            *state |= State::IN_READY_LIST;
            self.ready.push_back(id);
        }
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, id: ChannelId) {
        let state = &mut self.channels[id].state;
        if !state.contains(State::IN_DIRTY_LIST) {
            *state |= State::IN_DIRTY_LIST;
            self.dirty.push_back(id);
        }
    }
}
