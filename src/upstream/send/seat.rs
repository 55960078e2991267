//! A client's way to its dealer.

use std::rc::Rc;
use std::sync::Arc;

use super::deal::WhenFull;
use super::dealers::Dealers;
use super::table::Dealer;
use crate::engine::{Backlog, Channel, ChannelId, EventLoop, Frames};
use crate::stats::{Dropped, Stat};
use crate::upstream::hashing::{Slot, client_slot};
use crate::upstream::pool::{Pool, Watcher};
use crate::upstream::server_list::ServerProtocol;

/// One client's use of a dealer.
pub struct Seat {
    dealer: Rc<Dealer>,
    client: Slot,
}

impl Seat {
    /// The first seat on a loop opens the standing connections.
    pub fn take(
        event_loop: &mut EventLoop,
        pool: &Arc<Pool>,
        inherited: &ServerProtocol,
        client: ChannelId,
    ) -> Self {
        event_loop.local::<Watcher>().0.set(Some(pool_changed));
        let dealers = event_loop.local::<Dealers>();
        let key = Dealers::key(pool, inherited);
        let known = dealers.all.borrow().get(&key).cloned();
        let dealer = known.unwrap_or_else(|| {
            let dealer = Dealer::new(pool, inherited);
            dealer.wake(event_loop);
            dealers.all.borrow_mut().insert(key, dealer.clone());
            dealer
        });
        dealer.table().seats += 1;
        let client = event_loop.channel(client);
        // A client that waited to be routed may hold a pipeline that no later client will get.
        let predates_reload = client.map(Channel::opened) < dealers.last_reload.get();
        dealer.table().closes_when_idle = dealers.is_stopping.get() || predates_reload;
        dealer.table().listener = client.map(Channel::group).cloned();
        let ip = client.and_then(|client| client.peer().0).map(|peer| peer.ip());
        Self { dealer, client: client_slot(ip) }
    }

    /// For a client whose frames go nowhere else, so that a stop waits for their server.
    pub fn for_originals(self) -> Self {
        self.dealer.table().has_originals = true;
        self
    }

    /// Says how many of the frames it took. Only [`WhenFull::Wait`] leaves any.
    #[inline]
    pub fn deal(
        &self,
        event_loop: &mut EventLoop,
        frames: Frames<'_>,
        when_full: WhenFull,
    ) -> usize {
        self.dealer.wake(event_loop);
        let table = &mut *self.dealer.table();
        let taken = table.deal(event_loop, frames, self.client, when_full);
        // Written now, a full segment is still in the processor's cache.
        if table.links.iter().any(|link| link.queue.has_sealed() && !link.is_in_flight()) {
            table.has_made_room |= self.dealer.write(event_loop, table);
        }
        taken
    }

    /// Deals copies, which nothing waits for. They leave half of the buffer limit alone, since
    /// reaching that limit would pause the main path.
    #[inline]
    pub fn deal_copies(&self, event_loop: &mut EventLoop, frames: Frames<'_>) {
        if event_loop.is_within_half_budget() {
            self.deal(event_loop, frames, WhenFull::Drop);
        } else {
            self.dealer.pool.counters.add(Stat::FramesReceived, frames.len());
            self.dealer.table().count_dropped(Dropped::QueueFull, frames.len());
        }
    }

    /// Sends `channel` the user event [`Room`](super::Room) once it is worth dealing again.
    pub fn wait(&self, channel: ChannelId) {
        self.dealer.table().waiters.push_back(channel);
    }

    /// Hands over what a closing client still holds.
    pub fn leave(self, event_loop: &mut EventLoop, backlog: &mut Backlog) {
        // Asked once, so that the frames before a fault all arrive, however small the queue.
        let has_room = self.dealer.table().can_set_aside(event_loop);
        let when_full = if has_room { WhenFull::Keep } else { WhenFull::Drop };
        backlog.offer_frames(|frames| self.deal(event_loop, frames, when_full));
        self.dealer.table().seats -= 1;
        self.dealer.wake(event_loop);
    }
}

fn pool_changed(event_loop: &mut EventLoop, pool: &Arc<Pool>) {
    for dealer in Dealers::list(event_loop).iter().filter(|dealer| Arc::ptr_eq(&dealer.pool, pool))
    {
        dealer.wake(event_loop);
    }
}
