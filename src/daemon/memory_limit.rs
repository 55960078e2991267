//! Past `buffer_limit`, when pausing producers has freed nothing: closes the clients that hold the most.

use std::cmp::Reverse;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use crate::engine::{
    Budget, Channel, ChannelId, CloseMode, EventLoop, EventLoopGroup, Role, release_free_memory,
};
use crate::stats::CloseReason;

/// How long paused producers give their readers to free something.
const GRACE: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(1);
const DRAINING_WITHIN: Duration = Duration::from_secs(1);
const DRAINING_DISCOUNT: usize = 16;

pub fn run(alarms: &Receiver<()>, workers: &EventLoopGroup, budget: &Budget) {
    for () in alarms {
        let before = budget.used();
        thread::sleep(GRACE);
        if budget.used() > budget.limit() && budget.used() >= before {
            shed(workers, budget);
            // Each loop has its own heap, which would keep what was freed while another's grows.
            workers.ask(|_| (), PATIENCE);
            release_free_memory();
        }
    }
}

struct Holder {
    id: ChannelId,
    held: usize,
    is_draining: bool,
}

impl Holder {
    /// A burst that is being read can briefly outweigh any one of a crowd that will never let go.
    fn blame(&self) -> usize {
        if self.is_draining { self.held / DRAINING_DISCOUNT } else { self.held }
    }
}

fn holders(event_loop: &mut EventLoop) -> Vec<Holder> {
    let is_draining = |channel: &Channel| {
        channel.queued() > 0
            && channel.totals().bytes_out > 0
            && event_loop.now() < channel.last_real_write() + DRAINING_WITHIN
    };
    // A server's channel whose client has gone stands for that client.
    let clients = event_loop.channels().filter(|(_, channel)| {
        channel.role() == Role::Client
            || channel.partner().is_some_and(|client| event_loop.channel(client).is_none())
    });
    let holder = |(id, channel): (ChannelId, &Channel)| Holder {
        id,
        held: event_loop.held_by_pair(id),
        is_draining: is_draining(channel)
            || channel.partner().and_then(|id| event_loop.channel(id)).is_some_and(is_draining),
    };
    clients.map(holder).filter(|holder| holder.held > 0).collect()
}

fn shed(workers: &EventLoopGroup, budget: &Budget) {
    let answers = workers.loops().iter().zip(workers.ask(holders, PATIENCE));
    let mut holders: Vec<_> = answers
        .flat_map(|(handle, holders)| {
            holders.into_iter().flatten().map(move |holder| (holder, handle))
        })
        .collect();
    let held_by_clients: usize = holders.iter().map(|(holder, _)| holder.held).sum();
    // The rest is in servers' queues, which closing clients would not shrink.
    let Some(room) = budget.limit().checked_sub(budget.used().saturating_sub(held_by_clients))
    else {
        return;
    };
    // Well under the limit, so that those who stay can get on.
    let mut excess = held_by_clients.saturating_sub(room / 4 * 3);
    holders.sort_unstable_by_key(|(holder, _)| Reverse(holder.blame()));
    for (Holder { id, held, .. }, handle) in holders {
        if excess == 0 {
            break;
        }
        excess = excess.saturating_sub(held);
        handle.execute(move |event_loop| {
            if let Some(channel) = event_loop.channel(id) {
                let (listener, peer) = (channel.group().name(), channel.peer());
                tracing::warn!(%listener, %peer, held, "closing a client that holds too much: buffer_limit is reached");
                event_loop.close(id, CloseReason::BufferLimit, CloseMode::Immediate);
            }
        });
    }
}
