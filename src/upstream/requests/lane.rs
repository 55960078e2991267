//! Which dispatcher a client uses. A dispatcher has one connection to each server, so the number of
//! lanes is the number of connections.

use twox_hash::XxHash3_64;

use super::backend::Backend;
use super::message::{Caller, Format};
use crate::engine::ChannelId;
use crate::protocol::Sharing;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub(super) pool: usize,
    /// The loop that the dispatcher is on.
    pub(super) worker: usize,
    pub(super) kind: LaneKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum LaneKind {
    /// Without `connections`: for the worker's clients that have this framer and this setup.
    Worker(Format, u8),
    /// One of `connections`.
    Numbered(usize),
    Own(ChannelId),
}

impl Lane {
    pub(super) fn choose(
        backend: &Backend,
        sharing: Sharing,
        connections: Option<usize>,
        caller: Caller,
        workers: usize,
    ) -> Self {
        let (pool, worker) = (backend.pool.id(), caller.worker);
        let connections = match (sharing, connections) {
            (Sharing::Own, _) => return Self { pool, worker, kind: LaneKind::Own(caller.client) },
            (Sharing::Shared(setup), None) => {
                return Self { pool, worker, kind: LaneKind::Worker(backend.format, setup) };
            }
            (Sharing::Shared(_), Some(connections)) => connections,
        };
        // Upstreams begin on different workers, so that those with one connection are spread.
        let first = XxHash3_64::oneshot(backend.pool.name.as_bytes()) as usize % workers;
        let number = backend.pool.take_lane_turn() % connections;
        Self { pool, worker: (first + number) % workers, kind: LaneKind::Numbered(number) }
    }

    pub(super) fn is_own(&self) -> bool {
        matches!(self.kind, LaneKind::Own(_))
    }

    /// Whether clients are still given it under this `connections`.
    pub(super) fn exists_with(&self, connections: Option<usize>) -> bool {
        match self.kind {
            LaneKind::Worker(..) => connections.is_none(),
            LaneKind::Numbered(number) => connections.is_some_and(|count| number < count),
            LaneKind::Own(_) => true,
        }
    }
}
