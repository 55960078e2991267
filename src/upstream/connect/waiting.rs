//! The clients on one loop that wait for a server, in the order in which they came.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use crate::engine::EventLoop;

/// Room comes from any loop, and nothing announces it. Only the first client of a queue looks for it.
const INTERVAL: Duration = Duration::from_millis(4);

pub trait Waiter {
    fn is_cancelled(&self) -> bool;

    /// Returns itself if it must go on waiting.
    fn retry(self: Box<Self>, event_loop: &mut EventLoop) -> Option<Box<dyn Waiter>>;
}

/// By pool. A pool is here exactly while a timer is set for it.
#[derive(Default)]
struct Queues(RefCell<HashMap<usize, Queue>>);

#[derive(Default)]
struct Queue {
    waiters: VecDeque<Box<dyn Waiter>>,
    /// The length at which the cancelled ones are next removed.
    sweep_at: usize,
}

pub fn has_waiters(event_loop: &mut EventLoop, pool: usize) -> bool {
    event_loop.local::<Queues>().0.borrow().contains_key(&pool)
}

pub fn push(event_loop: &mut EventLoop, pool: usize, waiter: Box<dyn Waiter>) {
    let queues = event_loop.local::<Queues>();
    let mut queues = queues.0.borrow_mut();
    let queue = queues.entry(pool).or_insert_with(|| {
        event_loop.schedule(INTERVAL, move |event_loop| serve(event_loop, pool));
        Queue::default()
    });
    if queue.waiters.len() >= queue.sweep_at {
        queue.waiters.retain(|waiter| !waiter.is_cancelled());
        queue.sweep_at = 2 * queue.waiters.len();
    }
    queue.waiters.push_back(waiter);
}

fn serve(event_loop: &mut EventLoop, pool: usize) {
    let queues = event_loop.local::<Queues>();
    let Some(mut queue) = queues.0.borrow_mut().remove(&pool) else { return };
    while let Some(waiter) = queue.waiters.pop_front() {
        if let Some(waiter) =
            Some(waiter).filter(|it| !it.is_cancelled()).and_then(|it| it.retry(event_loop))
        {
            queue.waiters.push_front(waiter);
            queues.0.borrow_mut().insert(pool, queue);
            event_loop.schedule(INTERVAL, move |event_loop| serve(event_loop, pool));
            return;
        }
    }
}
