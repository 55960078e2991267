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
const GRACE_PERIOD: Duration = Duration::from_millis(100);
const LOOP_TIMEOUT: Duration = Duration::from_secs(1);
const DRAINING_WITHIN: Duration = Duration::from_secs(1);
const DRAINING_DISCOUNT: usize = 16;

pub fn run(pressure: &Receiver<()>, workers: &EventLoopGroup, budget: &Budget) {
    for () in pressure {
        let before = budget.used();
        thread::sleep(GRACE_PERIOD);
        if budget.used() > budget.limit() && budget.used() >= before {
            close_largest(workers, budget);
            // Each loop has its own heap, which would keep what was freed while another's grows.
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
    /// A burst that is being read can briefly outweigh any one of a crowd that will never let go.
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
    // A server's channel whose client has gone stands for that client.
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
    // The rest is in servers' queues, which closing clients would not shrink.
    let Some(room) = budget.limit().checked_sub(budget.used().saturating_sub(held_by_clients))
    else {
        return;
    };
    // Well under the limit, so that those who stay can get on.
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
