//! A channel with no socket and a hand-driven clock, for testing handlers. It runs the real engine.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::channel::addresses::Addresses;
use super::channel::group::{Membership, Profile};
use super::channel::state::Flags;
use super::channel::{Channel, ChannelId, Role};
use super::driver::LoopDriver;
use super::event_loop::EventLoop;
use super::pipeline::Pipeline;
use super::pipeline::message::{Frames, Message, Span};
use super::transport::{SharedMemory, StreamSocket, Transport, datagram};
use crate::stats::{CloseReason, Counters};

pub struct EmbeddedChannel {
    pub event_loop: EventLoop,
    driver: LoopDriver,
    id: ChannelId,
    profile: Arc<Profile>,
    memory: SharedMemory,
    closed: Rc<RefCell<Option<CloseReason>>>,
}

impl EmbeddedChannel {
    /// The address that the channel's peer appears to have.
    pub const PEER: &str = "192.0.2.1:40000";

    pub fn stream(build: impl FnOnce(&mut Pipeline)) -> Self {
        Self::new(|memory| Transport::from(StreamSocket::Memory(memory)), build)
    }

    pub fn datagram(build: impl FnOnce(&mut Pipeline)) -> Self {
        Self::new(Transport::MemoryDatagram, build)
    }

    fn new(transport: fn(SharedMemory) -> Transport, build: impl FnOnce(&mut Pipeline)) -> Self {
        let (driver, mut event_loop) =
            LoopDriver::new("embedded".into(), Arc::default()).expect("an epoll descriptor");
        let (memory, closed) =
            (SharedMemory::default(), Rc::<RefCell<Option<CloseReason>>>::default());
        let profile = Profile::standalone("embedded");
        let mut channel = Channel::new(
            Role::Client,
            transport(memory.clone()),
            Membership::new(&profile),
            event_loop.now(),
        );
        channel.set_addresses(Addresses {
            peer: Self::PEER.parse().ok(),
            local: "192.0.2.2:80".parse().ok(),
        });
        let id = event_loop.channels.insert(channel);
        let mut pipeline = Pipeline::default();
        build(&mut pipeline);
        event_loop.start(id, pipeline);
        let mut embedded = Self { event_loop, driver, id, profile, memory, closed: closed.clone() };
        embedded
            .event_loop
            .on_closed(id, move |_, channel| *closed.borrow_mut() = channel.close_reason());
        embedded.run();
        embedded
    }

    /// Starts another stream on the same loop and in the same group. Its peer sends nothing.
    pub fn add_neighbour(&mut self, pipeline: Pipeline) -> ChannelId {
        let transport = Transport::from(StreamSocket::Memory(Rc::default()));
        let channel = Channel::new(
            Role::Client,
            transport,
            Membership::new(&self.profile),
            self.event_loop.now(),
        );
        let id = self.event_loop.channels.insert(channel);
        self.event_loop.start(id, pipeline);
        self.run();
        id
    }

    pub fn id(&self) -> ChannelId {
        self.id
    }

    /// Delivers bytes as if the peer had sent them: one read, or one datagram. A paused stream takes
    /// them when it resumes.
    pub fn feed(&mut self, bytes: &[u8]) {
        if self.channel().is_some_and(Channel::is_datagram) {
            datagram::deliver(
                &mut self.event_loop,
                self.id,
                Frames::bare(bytes, &[Span::bare(0..bytes.len())]),
            );
        } else {
            self.memory.borrow_mut().input.extend(bytes);
        }
        self.wake();
    }

    /// The peer sends FIN.
    pub fn end_input(&mut self) {
        self.memory.borrow_mut().input_ended = true;
        self.wake();
    }

    /// Writes and flushes from the tail of the pipeline.
    pub fn write(&mut self, message: Message<'_>) {
        self.event_loop.write(self.id, message);
        self.event_loop.flush(self.id);
        self.run();
    }

    /// Makes the peer stop reading, or read again.
    pub fn set_stalled(&mut self, stalled: bool) {
        self.memory.borrow_mut().room = stalled.then_some(0);
        self.wake();
    }

    /// Moves the clock, running each timer at its own deadline.
    pub fn advance(&mut self, by: Duration) {
        let end = self.event_loop.core.now + by;
        while let Some(deadline) =
            self.event_loop.core.timers.next_deadline().filter(|&deadline| deadline <= end)
        {
            self.event_loop.core.now = self.event_loop.core.now.max(deadline);
            self.run();
        }
        self.event_loop.core.now = end;
    }

    /// Turns the loop until it has nothing left to do.
    pub fn run(&mut self) {
        self.driver.work(&mut self.event_loop);
        while self.driver.has_work(&self.event_loop) {
            self.driver.work(&mut self.event_loop);
        }
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        self.take_writes().concat()
    }

    /// The output, one item for each write or datagram.
    pub fn take_writes(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.memory.borrow_mut().writes)
    }

    /// `None` once it has closed completely.
    pub fn channel(&self) -> Option<&Channel> {
        self.event_loop.channel(self.id)
    }

    pub fn counters(&self) -> &Counters {
        self.profile.group.counters()
    }

    /// Why it is closing or has closed; `None` while it is open.
    pub fn close_reason(&self) -> Option<CloseReason> {
        match self.channel() {
            Some(channel) => channel.close_reason().filter(|_| channel.is_closing()),
            None => *self.closed.borrow(),
        }
    }

    fn wake(&mut self) {
        if let Some(channel) = self.event_loop.channels.get_mut(self.id) {
            channel.flags |= Flags::READABLE | Flags::WRITABLE;
            channel.make_ready(&mut self.event_loop.core);
            channel.mark_dirty(&mut self.event_loop.core);
        }
        self.run();
    }
}
