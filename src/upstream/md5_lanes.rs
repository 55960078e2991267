//! MD5 of several keys side by side. Each step of MD5 waits for the one before, so a single key leaves
//! most of the processor idle, and one at a time was nearly two thirds of the cost of `carbon_ch`.

use std::array;
use std::sync::LazyLock;

use wide::u32x8;

pub const LANES: usize = 8;
const BLOCK: usize = 64;

/// One word of each key.
type Words = u32x8;

/// The constants of RFC 1321, by its formula.
static SINES: LazyLock<[Words; 64]> = LazyLock::new(|| {
    array::from_fn(|step| Words::splat(((step as f64 + 1.0).sin().abs() * 2f64.powi(32)) as u32))
});

/// The first two bytes of each key's digest, as a big-endian number.
pub fn md5_positions(keys: &[&[u8]; LANES]) -> [u16; LANES] {
    // A key is followed by one marker byte, zeros, and its length in eight bytes.
    let last_blocks = keys.map(|key| (key.len() + 8) / BLOCK);
    let mut state = [0x6745_2301, 0xefcd_ab89, 0x98ba_dcfe, 0x1032_5476].map(Words::splat);
    let mut positions = [0; LANES];
    for block in 0..=last_blocks.into_iter().max().unwrap_or(0) {
        let mut blocks = [[0; BLOCK]; LANES];
        for ((key, last), bytes) in keys.iter().zip(last_blocks).zip(&mut blocks) {
            match key.get(block * BLOCK..).map(|rest| (rest, rest.first_chunk())) {
                Some((_, Some(whole))) => *bytes = *whole,
                Some((rest, None)) => {
                    bytes[..rest.len()].copy_from_slice(rest);
                    bytes[rest.len()] = 0x80;
                }
                None => {}
            }
            if block == last {
                bytes[BLOCK - 8..].copy_from_slice(&(key.len() as u64 * 8).to_le_bytes());
            }
        }
        let word =
            |at: usize| array::from_fn(|lane| u32::from_le_bytes(blocks[lane].as_chunks().0[at]));
        compress(&mut state, &array::from_fn(|at| Words::from_array(word(at))), &SINES);
        for lane in (0..LANES).filter(|&lane| last_blocks[lane] == block) {
            positions[lane] = (state[0].as_array()[lane] as u16).swap_bytes();
        }
    }
    positions
}

fn compress(state: &mut [Words; 4], words: &[Words; 16], sines: &[Words; 64]) {
    let (mut next, sines) = (*state, sines.as_chunks().0);
    round(&mut next, words, &sines[0], (0, 1), [7, 12, 17, 22], |b, c, d| d ^ (b & (c ^ d)));
    round(&mut next, words, &sines[1], (1, 5), [5, 9, 14, 20], |b, c, d| c ^ (d & (b ^ c)));
    round(&mut next, words, &sines[2], (5, 3), [4, 11, 16, 23], |b, c, d| b ^ c ^ d);
    round(&mut next, words, &sines[3], (0, 7), [6, 10, 15, 21], |b, c, d| c ^ (b | !d));
    *state = array::from_fn(|at| state[at] + next[at]);
}

/// Sixteen steps, which take the block's words from `first` on, `stride` apart.
#[inline(always)]
fn round(
    [a, b, c, d]: &mut [Words; 4],
    words: &[Words; 16],
    sines: &[Words; 16],
    (first, stride): (usize, usize),
    shifts: [u32; 4],
    mix: impl Fn(Words, Words, Words) -> Words,
) {
    let step = |at: usize, [a, b, c, d]: [Words; 4]| {
        let sum = a + words[(first + stride * at) % 16] + sines[at] + mix(b, c, d);
        let shift = shifts[at % 4];
        b + (sum << shift | sum >> (u32::BITS - shift))
    };
    for at in [0, 4, 8, 12] {
        *a = step(at, [*a, *b, *c, *d]);
        *d = step(at + 1, [*d, *a, *b, *c]);
        *c = step(at + 2, [*c, *d, *a, *b]);
        *b = step(at + 3, [*b, *c, *d, *a]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::carbon_ring::md5_position;

    #[test]
    fn keys_of_any_mix_of_lengths_get_the_librarys_digest() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..400).map(|_| rng.u8(..)).collect();
        for length in 0..300 {
            let mut keys = [(); LANES].map(|()| &bytes[rng.usize(..200)..][..rng.usize(..200)]);
            keys[length % LANES] = &bytes[..length];
            assert_eq!(md5_positions(&keys), keys.map(md5_position), "{length}");
        }
    }
}
