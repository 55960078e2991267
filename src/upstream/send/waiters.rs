//! Paused clients, in the order in which they are told that there may be room.

use std::collections::VecDeque;

use super::io::{Io, SenderKey};
use crate::engine::ChannelId;

/// One turn makes room for only a few clients. If these write, the next turn wakes more.
const WAKES_A_TURN: usize = 64;
/// A retry visits every link, so waking all clients costs their number times that of the links.
const VISITS_A_TURN: usize = 64_000;

pub struct Waiters {
    sender: SenderKey,
    clients: VecDeque<ChannelId>,
}

impl Waiters {
    pub fn new(sender: SenderKey) -> Self {
        Self { sender, clients: VecDeque::new() }
    }

    pub fn len(&self) -> usize {
        self.clients.len()
    }

    pub fn is_empty(&self) -> bool {
        self.clients.is_empty()
    }

    pub fn push(&mut self, client: ChannelId) {
        self.clients.push_back(client);
    }

    pub fn wake_some(&mut self, io: &mut impl Io) {
        self.wake(io, WAKES_A_TURN);
    }

    /// Wakes as many as a turn has time for, which with few links is usually all.
    pub fn wake_many(&mut self, io: &mut impl Io, links: usize) {
        self.wake(io, (VISITS_A_TURN / links.max(1)).max(1));
    }

    pub fn wake_all(&mut self, io: &mut impl Io) {
        self.wake(io, usize::MAX);
    }

    /// A client that finds no room queues again. The first is moved to the back, so that none starves.
    fn wake(&mut self, io: &mut impl Io, most: usize) {
        if !self.clients.is_empty() {
            self.clients.rotate_left(1);
        }
        self.clients
            .drain(..most.min(self.clients.len()))
            .for_each(|client| io.wake_client(self.sender, client));
    }
}
