//! Seeded payloads, and a way to compare long ones.

use std::io::Read;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::KIB;

pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Exactly `length` bytes of whole lines, which hold any bytes and average about 250.
pub fn random_lines(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = random_bytes(seed, length);
    if let Some(last) = bytes.last_mut() {
        *last = b'\n';
    }
    bytes
}

/// The length and hash of a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub length: usize,
    hash: u64,
}

impl Digest {
    /// Fixed-size blocks make the hash independent of the sizes of the reads.
    const BLOCK: usize = 64 * KIB;

    pub fn of(bytes: &[u8]) -> Self {
        digest_to_end(bytes)
    }
}

/// Reads up to a clean end, keeping nothing.
#[track_caller]
pub fn digest_to_end(mut reader: impl Read) -> Digest {
    let mut digest = Digest::default();
    let mut block = Vec::with_capacity(Digest::BLOCK);
    loop {
        block.clear();
        if let Err(error) = reader.by_ref().take(Digest::BLOCK as u64).read_to_end(&mut block) {
            panic!("no clean end, after {} bytes: {error}", digest.length + block.len());
        }
        if block.is_empty() {
            return digest;
        }
        digest.length += block.len();
        digest.hash = xxh3_64_with_seed(&block, digest.hash);
    }
}
