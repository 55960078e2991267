//! The rings that put keys where other programs do.

use super::carbon_ring::CarbonRing;
use super::ketama::Ketama;

pub enum ForeignRing {
    Carbon(CarbonRing),
    Ketama(Ketama),
}

impl ForeignRing {
    /// Whether its keys hash to one of [`SLOTS`](super::hashing::SLOTS) positions.
    pub fn has_slots(&self) -> bool {
        matches!(self, Self::Carbon(CarbonRing::Circle(_)))
    }

    /// The first server that `is_wanted`, in the ring's order for a key.
    #[inline]
    pub fn find(&self, hash: u64, is_wanted: impl Fn(usize) -> bool) -> Option<usize> {
        match self {
            Self::Carbon(ring) => ring.find(hash, is_wanted),
            Self::Ketama(ring) => ring.find(hash, is_wanted),
        }
    }
}
