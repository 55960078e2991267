//! The state of one thread's loop, as handlers, timers and tasks see it.

use std::any::Any;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use mio::Poll;

use super::budget::Budget;
use super::channel::buffers::READ_BUFFER;
use super::channel::state::Flags;
use super::channel::table::Channels;
use super::channel::{Channel, ChannelId};
use super::group::LoopHandle;
use super::pipeline::dispatch::Deferred;
use super::timers::Timers;
use super::transport::{DatagramBatch, PipePool};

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
    pub(super) paused_for_memory: Vec<ChannelId>,
    pub(super) awaiting_keepalive: Vec<(ChannelId, Duration)>,
    pub(super) read_buffer: Box<[u8]>,
    pub(super) datagram_batch: Option<Box<DatagramBatch>>,
    pub(super) pipes: PipePool,
    pub(super) settings: Arc<LoopSettings>,
    pub(super) unpublished: isize,
    pub(super) now: Instant,
    pub(super) turn_end: VecDeque<Rc<dyn TurnEnd>>,
    locals: Vec<Rc<dyn Any>>,
    handle: LoopHandle,
}

impl EventLoop {
    pub(super) fn new(poll: Poll, handle: LoopHandle, settings: Arc<LoopSettings>) -> Self {
        Self {
            poll,
            channels: Channels::default(),
            timers: Timers::default(),
            deferred: VecDeque::new(),
            ready: VecDeque::new(),
            dirty: VecDeque::new(),
            paused_for_memory: Vec::new(),
            awaiting_keepalive: Vec::new(),
            read_buffer: vec![0; READ_BUFFER].into(),
            datagram_batch: None,
            pipes: PipePool::default(),
            settings,
            unpublished: 0,
            now: Instant::now(),
            turn_end: VecDeque::new(),
            locals: Vec::new(),
            handle,
        }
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

    #[inline]
    pub(super) fn make_ready(&mut self, id: ChannelId) {
        let flags = &mut self.channels[id].flags;
        if !flags.contains(Flags::IN_READY_LIST) {
            *flags |= Flags::IN_READY_LIST;
            self.ready.push_back(id);
        }
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, id: ChannelId) {
        let flags = &mut self.channels[id].flags;
        if !flags.contains(Flags::IN_DIRTY_LIST) {
            *flags |= Flags::IN_DIRTY_LIST;
            self.dirty.push_back(id);
        }
    }
}
