//! An event loop that only records what it is asked to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use crate::engine::{AckState, ChannelId, Frames};
use crate::stats::CloseReason;
use crate::upstream::send::batch::Batch;
use crate::upstream::send::io::{ConnectRequest, Io, LinkId, Output, Progress, SenderKey};
use crate::upstream::spool::Waker;
use crate::upstream::{ConnectHandle, Pool, Server};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketState {
    Open,
    /// Closed in order. It still writes what it holds.
    Closed,
    Reset,
}

pub struct Socket {
    pub server: Arc<Server>,
    pub link: LinkId,
    pub state: SocketState,
    /// What the kernel has taken.
    pub written: Vec<u8>,
    /// How much of that the server has got, and how much it is known to have.
    pub delivered: usize,
    pub acknowledged: usize,
    /// Since when the server's host has answered nothing.
    pub dark_since: Option<Instant>,
    pub waits_for_ever: bool,
    /// How much more the kernel will take.
    pub window: usize,
    queued: Vec<u8>,
    awaits_flush: bool,
}

impl Socket {
    /// Up to `bytes` more reach the server. The acknowledgement of the last `lag` is still on its way.
    pub fn transmit(&mut self, bytes: usize, lag: usize) {
        if self.state != SocketState::Reset && self.dark_since.is_none() {
            self.delivered = self.delivered.saturating_add(bytes).min(self.written.len());
            if self.state == SocketState::Open {
                self.acknowledged = self.acknowledged.max(self.delivered.saturating_sub(lag));
            }
        }
    }
}

pub struct Connect {
    pub server: Arc<Server>,
    pub link: LinkId,
    handle: ConnectHandle,
}

pub struct FakeIo {
    pub now: Instant,
    pub charged: usize,
    pub budget: usize,
    /// If not, written bytes travel only in [`Socket::transmit`].
    pub acknowledges_at_once: bool,
    pub connects: Vec<Connect>,
    /// By the number of their channel.
    pub sockets: Vec<Socket>,
    pub timers: Vec<Instant>,
    pub is_poll_due: bool,
    /// Whether a timer or a flush has asked for the sender to be woken.
    pub is_wake_due: bool,
    /// The same for a spool.
    pub is_woken: Arc<AtomicBool>,
    pub woken_clients: Vec<ChannelId>,
}

impl FakeIo {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            charged: 0,
            budget: usize::MAX,
            acknowledges_at_once: true,
            connects: Vec::new(),
            sockets: Vec::new(),
            timers: Vec::new(),
            is_poll_due: false,
            is_wake_due: false,
            is_woken: Arc::default(),
            woken_clients: Vec::new(),
        }
    }

    pub fn open(&mut self, server: &Arc<Server>, link: LinkId, window: usize) -> ChannelId {
        self.sockets.push(Socket {
            server: server.clone(),
            link,
            state: SocketState::Open,
            written: Vec::new(),
            delivered: 0,
            acknowledged: 0,
            dark_since: None,
            waits_for_ever: false,
            window,
            queued: Vec::new(),
            awaits_flush: false,
        });
        ChannelId::numbered(self.sockets.len() - 1)
    }

    pub fn write_bytes(&mut self, channel: ChannelId, bytes: &[u8]) {
        let socket = &mut self.sockets[channel.number()];
        assert_eq!(socket.state, SocketState::Open, "a write to a connection that has ended");
        socket.queued.extend_from_slice(bytes);
        self.widen(channel.number(), 0);
    }

    /// The server reads, so that the kernel takes `bytes` more.
    pub fn widen(&mut self, socket: usize, bytes: usize) {
        let socket = &mut self.sockets[socket];
        socket.window = socket.window.saturating_add(bytes);
        if socket.state != SocketState::Reset {
            let taken = socket.window.min(socket.queued.len());
            socket.written.extend(socket.queued.drain(..taken));
            socket.window -= taken;
            if self.acknowledges_at_once {
                socket.transmit(usize::MAX, 0);
            }
            self.is_wake_due |=
                socket.queued.is_empty() && std::mem::take(&mut socket.awaits_flush);
        }
    }

    pub fn advance(&mut self, by: std::time::Duration) {
        self.now += by;
        let timers = self.timers.len();
        self.timers.retain(|&timer| timer > self.now);
        self.is_wake_due |= self.timers.len() < timers;
    }
}

impl Io for FakeIo {
    fn now(&self) -> Instant {
        self.now
    }

    fn charge(&mut self, before: usize, after: usize) {
        self.charged = self.charged + after - before;
    }

    fn is_over_budget(&self) -> bool {
        self.charged > self.budget
    }

    fn is_within_half_budget(&self) -> bool {
        self.charged <= self.budget / 2
    }

    fn connect(&mut self, request: ConnectRequest<'_>) -> ConnectHandle {
        let server = request.server_list.members[request.member].server.clone();
        let handle = ConnectHandle::default();
        self.connects.push(Connect { server, link: request.link, handle: handle.clone() });
        handle
    }

    fn cancel_connect(&mut self, handle: &ConnectHandle) {
        self.connects.retain(|connect| !connect.handle.is(handle));
    }

    fn report_failure(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &std::io::Error) {
        pool.note_failure(server, error);
    }

    fn eject(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &std::io::Error) {
        pool.eject(server, error);
    }

    fn progress(&self, channel: ChannelId) -> Progress {
        let written = self.sockets[channel.number()].written.len() as u64;
        Progress { written, unacknowledged: self.ack_state(channel).unacknowledged }
    }

    fn ack_state(&self, channel: ChannelId) -> AckState {
        let socket = &self.sockets[channel.number()];
        let unacknowledged = socket.written.len() - socket.acknowledged;
        let dark_since = socket.dark_since.filter(|_| unacknowledged > 0);
        AckState {
            unacknowledged: if socket.server.address.is_tcp() { unacknowledged } else { 0 },
            is_answer_due: dark_since.is_some(),
            since_last_answer: self.now.saturating_duration_since(dark_since.unwrap_or(self.now)),
        }
    }

    fn set_waits_for_ever(&mut self, channel: ChannelId, waits: bool) {
        self.sockets[channel.number()].waits_for_ever = waits;
    }

    fn output(&self, channel: ChannelId) -> Option<Output> {
        self.sockets.get(channel.number()).map(|socket| Output {
            written: socket.written.len() as u64,
            queued: socket.queued.len(),
            accepts_writes: socket.state == SocketState::Open,
        })
    }

    fn write(&mut self, channel: ChannelId, batch: &Batch) {
        self.write_bytes(channel, batch.wire());
    }

    fn write_datagrams(&mut self, channel: ChannelId, datagrams: Frames<'_>) {
        datagrams.payloads().for_each(|datagram| self.write_bytes(channel, datagram));
    }

    fn close(&mut self, channel: ChannelId, _: CloseReason) {
        let state = &mut self.sockets[channel.number()].state;
        if *state == SocketState::Open {
            *state = SocketState::Closed;
        }
    }

    fn close_as_cut(&mut self, channel: ChannelId, reason: CloseReason) {
        self.close(channel, reason);
    }

    fn abort(&mut self, channel: ChannelId, _: CloseReason) {
        self.sockets[channel.number()].state = SocketState::Reset;
    }

    fn poll_soon(&mut self, _: SenderKey) {
        self.is_poll_due = true;
    }

    fn poll_at(&mut self, _: SenderKey, deadline: Instant) {
        self.timers.push(deadline);
    }

    fn waker(&self, _: SenderKey) -> Waker {
        let is_woken = self.is_woken.clone();
        Arc::new(move || is_woken.store(true, Relaxed))
    }

    fn poll_when_flushed(&mut self, _: SenderKey, channel: ChannelId) {
        self.sockets[channel.number()].awaits_flush = true;
    }

    fn wake_client(&mut self, _: SenderKey, client: ChannelId) {
        self.woken_clients.push(client);
    }
}
