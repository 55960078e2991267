//! The table that a loop keeps its channels in.

use std::ops::{Index, IndexMut};

use slab::Slab;

use super::{Channel, ChannelId};

#[derive(Default)]
pub(in crate::engine) struct Channels {
    slots: Slab<Channel>,
    generation: u32,
}

impl Channels {
    pub fn insert(&mut self, mut channel: Channel) -> ChannelId {
        self.generation = self.generation.wrapping_add(1);
        let id = ChannelId { slot: self.slots.vacant_key() as u32, generation: self.generation };
        channel.id = id;
        self.slots.insert(channel);
        id
    }

    pub fn remove(&mut self, id: ChannelId) -> Option<Channel> {
        self.get(id)?;
        Some(self.slots.remove(id.slot as usize))
    }

    #[inline]
    pub fn get(&self, id: ChannelId) -> Option<&Channel> {
        self.slots.get(id.slot as usize).filter(|channel| channel.id.generation == id.generation)
    }

    #[inline]
    pub fn get_mut(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.slots
            .get_mut(id.slot as usize)
            .filter(|channel| channel.id.generation == id.generation)
    }

    /// A token has no generation, so call this only before any channel has closed since the poll.
    #[inline]
    pub fn by_token(&mut self, token: mio::Token) -> Option<&mut Channel> {
        self.slots.get_mut(token.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ChannelId, &Channel)> {
        self.slots.iter().map(|(_, channel)| (channel.id, channel))
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }
}

/// For a channel known to exist: one leaves the table only when the deferred queue runs. A stale id
/// is a bug in the engine, and panics rather than reach another connection.
impl Index<ChannelId> for Channels {
    type Output = Channel;

    #[inline]
    fn index(&self, id: ChannelId) -> &Channel {
        self.get(id).expect("a stale channel id")
    }
}

impl IndexMut<ChannelId> for Channels {
    #[inline]
    fn index_mut(&mut self, id: ChannelId) -> &mut Channel {
        self.get_mut(id).expect("a stale channel id")
    }
}
