//! Puts one client's replies into the order of its requests.

use std::collections::VecDeque;

use super::message::{Body, Ticket};
use crate::protocol::Merge;
use crate::stats::CloseReason;

/// What a client gets for one request.
pub enum Answer {
    Reply(Body),
    Nothing,
    /// The client is closed in its place.
    Close(CloseReason),
}

impl Answer {
    #[inline]
    pub fn size(&self) -> usize {
        if let Self::Reply(body) = self { body.size() } else { 0 }
    }
}

enum Slot {
    Pending {
        is_muted: bool,
    },
    Split(Box<Parts>),
    /// With the pushes that came after it.
    Done(Answer, Vec<Body>),
}

struct Parts {
    replies: Vec<Option<Body>>,
    missing: usize,
    merge: Box<dyn Merge>,
    is_muted: bool,
}

#[derive(Default)]
pub struct ReplyOrder {
    slots: VecDeque<Slot>,
    /// The number of the request in the first slot.
    first: u64,
    /// The memory that waiting replies take.
    size: usize,
}

impl ReplyOrder {
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the request's number. The client does not get the reply to one that `is_muted`.
    #[inline]
    pub fn expect(&mut self, is_muted: bool) -> u64 {
        self.add(Slot::Pending { is_muted })
    }

    pub fn expect_parts(&mut self, count: usize, merge: Box<dyn Merge>, is_muted: bool) -> u64 {
        self.add(Slot::Split(Box::new(Parts {
            replies: vec![None; count],
            missing: count,
            merge,
            is_muted,
        })))
    }

    #[inline]
    fn add(&mut self, slot: Slot) -> u64 {
        self.slots.push_back(slot);
        self.first + self.slots.len() as u64 - 1
    }

    #[inline]
    pub fn complete(&mut self, ticket: Ticket, answer: Answer) {
        let Some(slot) =
            ticket.number.checked_sub(self.first).and_then(|at| self.slots.get_mut(at as usize))
        else {
            return;
        };
        let (is_muted, answer) = match (&mut *slot, answer) {
            (Slot::Done(..), _) => return,
            (Slot::Pending { is_muted }, answer) => (*is_muted, answer),
            (Slot::Split(parts), Answer::Reply(reply)) => {
                self.size += reply.size();
                (parts.replies[ticket.part as usize], parts.missing) =
                    (Some(reply), parts.missing - 1);
                if parts.missing > 0 {
                    return;
                }
                let replies = Vec::from_iter(parts.replies.iter().flatten().map(Body::payload));
                (parts.is_muted, Answer::Reply(Body::bare(parts.merge.merge(&replies))))
            }
            (Slot::Split(parts), answer) => (parts.is_muted, answer),
        };
        if let Slot::Split(parts) = slot {
            self.size -= parts.replies.iter().flatten().map(Body::size).sum::<usize>();
        }
        let answer =
            if is_muted && matches!(answer, Answer::Reply(_)) { Answer::Nothing } else { answer };
        self.size += answer.size();
        *slot = Slot::Done(answer, Vec::new());
    }

    /// A push must not overtake a reply that came before it, which it may make stale. Returns it if
    /// none waits.
    pub fn hold_push(&mut self, push: Body) -> Option<Body> {
        let mut slots = self.slots.iter_mut().rev();
        let Some(Slot::Done(_, pushes)) = slots.find(|slot| matches!(slot, Slot::Done(..))) else {
            return Some(push);
        };
        self.size += push.size();
        pushes.push(push);
        None
    }

    /// The next answer, and the pushes that follow it.
    #[inline]
    pub fn pop(&mut self) -> Option<(Answer, Vec<Body>)> {
        let Slot::Done(answer, pushes) =
            self.slots.pop_front_if(|slot| matches!(slot, Slot::Done(..)))?
        else {
            return None;
        };
        self.first += 1;
        self.size -= answer.size() + pushes.iter().map(Body::size).sum::<usize>();
        if self.slots.is_empty() && self.slots.capacity() > 64 {
            self.slots = VecDeque::new();
        }
        Some((answer, pushes))
    }
}
