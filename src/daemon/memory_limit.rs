//! Closes the clients that hold the most memory, when usage is past `buffer_limit` and pausing
//! reads has freed nothing.

use std::cmp::Reverse;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use crate::engine::{
    Budget, Channel, ChannelId, CloseMode, EventLoop, EventLoopGroup, Role, release_free_memory,
};
use crate::stats::CloseReason;
use crate::upstream::send;

/// How long to wait, with reads paused, for queued output to drain.
const GRACE_PERIOD: Duration = Duration::from_millis(100);
const LOOP_TIMEOUT: Duration = Duration::from_secs(1);
const DRAINING_WITHIN: Duration = Duration::from_secs(1);
const DRAINING_DISCOUNT: usize = 16;

pub fn run(pressure: &Receiver<()>, workers: &EventLoopGroup, budget: &Budget) {
    for () in pressure {
        let before = budget.used();
        thread::sleep(GRACE_PERIOD);
        if budget.used() > budget.limit() && budget.used() >= before {
            // Mirrors give up their memory first, since the main path must never suffer for them.
            workers.ask(send::drop_copies, LOOP_TIMEOUT);
            // A loop publishes what it has freed at the end of its turn.
            workers.ask(|_| (), LOOP_TIMEOUT);
            if budget.used() > budget.limit() {
                close_largest(workers, budget);
            }
            // Wait for the closes, then trim the heaps. Each loop has its own, which would keep the
            // freed memory while another loop's grows.
            workers.ask(|_| (), LOOP_TIMEOUT);
            release_free_memory();
        }
    }
}

struct Usage {
    id: ChannelId,
    held: usize,
    is_draining: bool,
}

impl Usage {
    /// Discounts clients whose output is draining, so that stalled clients are closed first. A
    /// burst can briefly hold more than any one of many stalled clients.
    fn weight(&self) -> usize {
        if self.is_draining { self.held / DRAINING_DISCOUNT } else { self.held }
    }
}

fn usages(event_loop: &mut EventLoop) -> Vec<Usage> {
    let is_draining = |channel: &Channel| {
        channel.queued() > 0
            && channel.totals().bytes_out > 0
            && event_loop.now() < channel.last_real_write() + DRAINING_WITHIN
    };
    // Count a server's channel in place of its client if that client has gone.
    let clients = event_loop.channels().filter(|(_, channel)| {
        channel.role() == Role::Client
            || channel.partner().is_some_and(|client| event_loop.channel(client).is_none())
    });
    let usage = |(id, channel): (ChannelId, &Channel)| Usage {
        id,
        held: event_loop.held_by_pair(id),
        is_draining: is_draining(channel)
            || channel.partner().and_then(|id| event_loop.channel(id)).is_some_and(is_draining),
    };
    clients.map(usage).filter(|usage| usage.held > 0).collect()
}

fn close_largest(workers: &EventLoopGroup, budget: &Budget) {
    let answers = workers.loops().iter().zip(workers.ask(usages, LOOP_TIMEOUT));
    let mut usages: Vec<_> = answers
        .flat_map(|(handle, usages)| usages.into_iter().flatten().map(move |usage| (usage, handle)))
        .collect();
    let held_by_clients: usize = usages.iter().map(|(usage, _)| usage.held).sum();
    // The rest of the usage is in servers' queues, which closing clients would not shrink.
    let Some(room) = budget.limit().checked_sub(budget.used().saturating_sub(held_by_clients))
    else {
        return;
    };
    // Aim well under the limit, so that the remaining clients can make progress.
    let mut excess = held_by_clients.saturating_sub(room / 4 * 3);
    usages.sort_unstable_by_key(|(usage, _)| Reverse(usage.weight()));
    for (Usage { id, held, .. }, handle) in usages {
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
