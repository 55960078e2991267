//! The requests that wait for one connection. Clients take turns, and each one's stay in order.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::message::{Caller, Request};

#[derive(Default)]
pub struct Waiting {
    /// A queue may be empty until its turn comes.
    queues: HashMap<Caller, Queue>,
    /// The keys of `queues`, the next first.
    turns: VecDeque<Caller>,
    count: usize,
    size: usize,
    /// No request has waited since before this.
    oldest: Option<Instant>,
}

#[derive(Default)]
struct Queue {
    requests: VecDeque<Request>,
    /// When the client last had a turn at a server that answers. Waiting behind its own requests
    /// does not count against a request.
    served: Option<Instant>,
}

impl Queue {
    fn since(&self, request: &Request) -> Instant {
        self.served.map_or(request.waits_since, |served| served.max(request.waits_since))
    }
}

impl Waiting {
    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.oldest.filter(|_| self.count > 0)
    }

    pub fn push(&mut self, request: Request) {
        self.oldest =
            Some(self.oldest().map_or(request.waits_since, |it| it.min(request.waits_since)));
        (self.count, self.size) = (self.count + 1, self.size + request.body.size());
        let queue = self.queues.entry(request.caller).or_insert_with(|| {
            self.turns.push_back(request.caller);
            Queue::default()
        });
        queue.requests.push_back(request);
    }

    /// The request whose turn it is.
    pub fn front(&mut self) -> Option<&Request> {
        while self.queues.get(self.turns.front()?)?.requests.is_empty() {
            self.queues.remove(&self.turns.pop_front()?);
        }
        self.queues.get(self.turns.front()?)?.requests.front()
    }

    /// `served` is the time, if the server has answered the request before this one.
    pub fn pop(&mut self, served: Option<Instant>) -> Option<Request> {
        self.front()?;
        let caller = self.turns.pop_front()?;
        let queue = self.queues.get_mut(&caller)?;
        let request = queue.requests.pop_front()?;
        queue.served = served.or(queue.served);
        if queue.requests.is_empty() {
            self.queues.remove(&caller);
        } else {
            self.turns.push_back(caller);
        }
        (self.count, self.size) = (self.count - 1, self.size - request.body.size());
        Some(request)
    }

    pub fn take_of(&mut self, caller: Caller) -> Vec<Request> {
        let requests =
            self.queues.get_mut(&caller).map(|queue| std::mem::take(&mut queue.requests));
        self.forget(requests.unwrap_or_default().into())
    }

    /// Each keeps the time that it has waited.
    pub fn take_all(&mut self) -> Vec<Request> {
        self.take_since(|_| true)
    }

    pub fn take_expired(&mut self, now: Instant, longest: Duration) -> Vec<Request> {
        let expired = self.take_since(|since| since + longest <= now);
        // This looks at every request, so it is not done for each one that expires.
        self.oldest = self.oldest.map(|oldest| not_before(oldest, now, longest - longest / 32));
        expired
    }

    fn take_since(&mut self, is_taken: impl Fn(Instant) -> bool) -> Vec<Request> {
        let (mut taken, mut oldest) = (Vec::new(), None::<Instant>);
        self.turns.retain(|caller| {
            let Some(queue) = self.queues.get_mut(caller) else { return false };
            for mut request in std::mem::take(&mut queue.requests) {
                request.waits_since = queue.since(&request);
                if is_taken(request.waits_since) {
                    taken.push(request);
                } else {
                    oldest =
                        Some(oldest.map_or(request.waits_since, |it| it.min(request.waits_since)));
                    queue.requests.push_back(request);
                }
            }
            !queue.requests.is_empty() || self.queues.remove(caller).is_none()
        });
        self.oldest = oldest;
        self.forget(taken)
    }

    fn forget(&mut self, requests: Vec<Request>) -> Vec<Request> {
        self.count -= requests.len();
        self.size -= requests.iter().map(|request| request.body.size()).sum::<usize>();
        requests
    }
}

/// `time`, unless that is more than `age` before `now`.
pub fn not_before(time: Instant, now: Instant, age: Duration) -> Instant {
    now - now.saturating_duration_since(time).min(age)
}
