//! Which backend each of a job's frames has to reach.

use crate::graphite::{self, Rules};
use crate::scenario::{Addresses, Choice, FrameJob, Job};
use crate::{Result, servers};

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Anywhere,
    /// Any backend, but the same one every time.
    FirstReached,
    Backend(usize),
    Nowhere,
}

impl Place {
    pub fn of_each(frames: FrameJob, addresses: &Addresses, all: &[Vec<u8>]) -> Result<Vec<Self>> {
        Ok(match frames.choice {
            Choice::RoundRobin => vec![Self::Anywhere; all.len()],
            Choice::Hash => vec![Self::FirstReached; all.len()],
            Choice::CarbonRing => {
                let backends = servers::carbon::placement(Job::Frames(frames), addresses, all)?;
                backends.into_iter().map(Self::Backend).collect()
            }
            Choice::Rules(_) => (0..all.len())
                .map(graphite::is_routed)
                .map(|routed| if routed { Self::Backend(Rules::TAKER) } else { Self::Nowhere })
                .collect(),
        })
    }

    /// Whether the frame may arrive at `backend`.
    pub fn admits(&mut self, backend: usize) -> bool {
        if *self == Self::FirstReached {
            *self = Self::Backend(backend);
        }
        *self == Self::Anywhere || *self == Self::Backend(backend)
    }
}
