//! Servers, and the connections to them, as a dispatcher sees them.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;

use super::client::{ID, name_of};
use crate::engine::{ChannelId, CloseMode, Frames, FramingId};
use crate::stats::CloseReason;
use crate::upstream::connect::dial::ConnectHandle;
use crate::upstream::pool::Pool;
use crate::upstream::requests::io::{ChannelState, ConnectRequest, ConnectionId, Io};
use crate::upstream::requests::lane::Lane;
use crate::upstream::server::Server;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Healthy,
    Refusing,
    /// It accepts and reads, and answers nothing.
    Hung,
    /// Its connects hang.
    Dark,
}

pub struct Connection {
    pub lane: Lane,
    pub id: ConnectionId,
    pub server: String,
    pub framing: FramingId,
    pub has_ids: bool,
    pub is_datagram: bool,
    /// `None` once it is open.
    pub connecting: Option<ConnectHandle>,
    pub is_closed: bool,
    pub written: u64,
    /// What the kernel has not taken, because the server does not read. Each with its size.
    pub queued: VecDeque<(Vec<u8>, usize)>,
    pub is_stalled: bool,
    /// The requests that the server has got and not answered.
    pub unanswered: VecDeque<Vec<u8>>,
    pub last_reply: Option<Vec<u8>>,
    /// For each client, the number of its last request here.
    latest: HashMap<u16, u32>,
}

pub struct Network {
    pub now: Instant,
    /// By channel number.
    pub connections: Vec<Connection>,
    pub conditions: HashMap<String, Condition>,
    pub due_soon: Vec<Lane>,
    pub timers: Vec<(Instant, Lane)>,
    /// How often each request has reached a server.
    pub arrivals: HashMap<(u16, u32), u32>,
    /// Whether a client's requests must come in order, as they do while none is tried again.
    pub checks_order: bool,
    pub has_coalesced: bool,
    pub error: Option<String>,
    /// A planted fault.
    pub swaps_replies: bool,
}

impl Network {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            connections: Vec::new(),
            conditions: HashMap::new(),
            due_soon: Vec::new(),
            timers: Vec::new(),
            arrivals: HashMap::new(),
            checks_order: false,
            has_coalesced: false,
            error: None,
            swaps_replies: false,
        }
    }

    pub fn condition(&self, channel: usize) -> Condition {
        self.conditions.get(&self.connections[channel].server).copied().unwrap_or_default()
    }

    pub fn open(&self) -> impl Iterator<Item = (usize, &Connection)> {
        self.connections.iter().enumerate().filter(|(_, connection)| !connection.is_closed)
    }

    /// The kernel takes all that is queued, and the server reads it.
    pub fn transmit(&mut self, channel: usize) {
        let connection = &mut self.connections[channel];
        for (request, size) in std::mem::take(&mut connection.queued) {
            let (client, number) = name_of(&request);
            if connection.has_ids
                && connection.unanswered.iter().any(|other| other[ID] == request[ID])
            {
                self.error = Some("an id was used again while its reply could still come".into());
            }
            if connection.latest.insert(client, number) > Some(number) && self.checks_order {
                self.error = Some(format!("request {number} of client {client} was overtaken"));
            }
            *self.arrivals.entry((client, number)).or_default() += 1;
            connection.written += size as u64;
            connection.unanswered.push_back(request);
        }
    }

    /// Some of a server's replies, with a stray one now and then where that can be told from a real one.
    pub fn replies(&mut self, channel: usize, rng: &mut Rng, is_faulty: bool) -> Vec<Vec<u8>> {
        let (connection, mut replies) = (&mut self.connections[channel], Vec::new());
        for _ in 0..if is_faulty { rng.usize(1..8) } else { connection.unanswered.len() } {
            let is_any_order = connection.has_ids || self.swaps_replies;
            let at = if is_any_order { rng.usize(..connection.unanswered.len().max(1)) } else { 0 };
            replies.extend(connection.unanswered.remove(at));
        }
        connection.last_reply = replies.last().cloned().or(connection.last_reply.take());
        let is_quiet = connection.unanswered.is_empty() && connection.queued.is_empty();
        if is_faulty && is_quiet && rng.u8(..20) == 0 {
            replies.extend(connection.last_reply.clone());
        }
        replies
    }
}

impl Io for Network {
    fn now(&self) -> Instant {
        self.now
    }

    fn connect(&mut self, request: ConnectRequest<'_>) -> ConnectHandle {
        let (ConnectRequest { lane, id, settings, member, .. }, handle) =
            (request, ConnectHandle::default());
        self.connections.push(Connection {
            lane,
            id,
            server: settings.members()[member].server.identity().into(),
            framing: settings.framing(false).framer.0,
            has_ids: settings.id.is_some(),
            is_datagram: settings.framing(false).is_datagram,
            connecting: Some(handle.clone()),
            is_closed: false,
            written: 0,
            queued: VecDeque::new(),
            is_stalled: false,
            unanswered: VecDeque::new(),
            last_reply: None,
            latest: HashMap::new(),
        });
        handle
    }

    fn cancel_connect(&mut self, handle: &ConnectHandle) {
        let is_it = |it: &&mut Connection| it.connecting.as_ref().is_some_and(|it| it.is(handle));
        self.connections
            .iter_mut()
            .filter(is_it)
            .for_each(|connection| connection.is_closed = true);
    }

    fn state(&self, channel: ChannelId) -> ChannelState {
        let Connection { written, queued, .. } = &self.connections[channel.number()];
        let size = queued.iter().map(|request| request.1).sum();
        ChannelState {
            written: *written,
            queued: size,
            is_writable: queued.len() < 8,
            ..ChannelState::default()
        }
    }

    fn write(&mut self, channel: ChannelId, frames: Frames<'_>) {
        let connection = &mut self.connections[channel.number()];
        assert!(!connection.is_closed);
        let requests = frames
            .spans
            .iter()
            .map(|span| (frames.data[span.payload()].to_vec(), span.wire().len()));
        connection.queued.extend(requests);
        if !connection.is_stalled {
            self.transmit(channel.number());
        }
    }

    fn end_output(&mut self, _: ChannelId) {
        unreachable!("no client has a connection of its own");
    }

    fn set_paused(&mut self, _: ChannelId, _: bool) {
        unreachable!("a shared connection is never paused");
    }

    fn close(&mut self, channel: ChannelId, _: CloseReason, mode: CloseMode) {
        if mode != CloseMode::Abort {
            self.transmit(channel.number());
        }
        self.connections[channel.number()].is_closed = true;
    }

    fn report_unreachable(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &io::Error) {
        pool.note_failure(server, error);
    }

    fn report_unanswered(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &io::Error) {
        pool.note_unanswered(server, error);
    }

    fn coalesce(&mut self) {
        self.has_coalesced = true;
    }

    fn poll_soon(&mut self, lane: Lane) {
        self.due_soon.push(lane);
    }

    fn poll_at(&mut self, lane: Lane, deadline: Instant) {
        self.timers.push((deadline, lane));
    }
}
