//! The `json` framer.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::masks::{BLOCK, mask};
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;

framer_options! {
    /// Makes a frame of each top-level JSON object or array, without validating it. White space
    /// between values is dropped, and a newline is written after each.
    pub struct Json {}
}

impl FramerOptions for Json {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        Ok(codec(Values, self.rules()?))
    }
}

struct Values;

impl Framing for Values {
    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, nesting: &mut Nesting) -> Scan {
        let brackets = match seen.get(0) {
            Some(b'{') => *b"{}",
            Some(b'[') => *b"[]",
            _ => return Scan::Corrupt("stray bytes between JSON values"),
        };
        let Some(len) = find_close(seen.fresh, brackets, nesting) else {
            return Scan::More(seen.len());
        };
        let trailer = usize::from(seen.fresh.get(len) == Some(&b'\n'));
        Scan::Frame(Extent { header: 0, payload: (seen.earlier.len() + len) as u64, trailer })
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        match self.scan(Seen::fresh(payload), &mut Nesting::default()) {
            Scan::Frame(extent) if extent.payload == payload.len() as u64 => {
                Ok(append(out, b"", payload, b"\n"))
            }
            _ => Err(EncodeError("the payload is not exactly one JSON object or array")),
        }
    }

    fn is_filler(&self, byte: u8) -> bool {
        matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
    }

    /// A value that arrived with its trailing newline can be written as it is, without a second
    /// scan.
    fn is_verbatim(&self, extent: Extent) -> bool {
        extent.trailer == 1
    }
}

/// How many of `bytes` it takes to close the outermost bracket.
#[inline(always)]
fn find_close(bytes: &[u8], brackets: [u8; 2], nesting: &mut Nesting) -> Option<usize> {
    let (blocks, tail) = bytes.as_chunks();
    for (index, block) in blocks.iter().enumerate() {
        let masks = classify(block, brackets);
        if let Some(len) = track_nesting(block, masks, brackets, nesting) {
            return Some(index * BLOCK + len);
        }
    }
    if tail.is_empty() {
        return None;
    }
    let masks = classify_tail(bytes, tail.len(), brackets);
    Some(blocks.len() * BLOCK + track_nesting(tail, masks, brackets, nesting)?)
}

/// Updates `nesting` over one block. Quotes are frequent, so they are handled with bit masks; only
/// brackets and backslashes are visited one by one.
#[inline(always)]
fn track_nesting(
    part: &[u8],
    (mut quotes, mut marks): (u64, u64),
    [open, _]: [u8; 2],
    nesting: &mut Nesting,
) -> Option<usize> {
    let escaped = u64::from(std::mem::take(&mut nesting.escaped));
    quotes &= !escaped;
    marks &= !escaped;
    let mut in_string = running_parity(quotes) ^ u64::from(nesting.in_string).wrapping_neg();
    while marks != 0 {
        let index = marks.trailing_zeros() as usize;
        let bit = 1 << index;
        marks ^= bit;
        match (part[index], in_string & bit != 0) {
            (b'\\', true) => {
                let next = bit << 1;
                marks &= !next;
                // An escaped quote was counted as a real one, so invert `in_string` from there on.
                in_string ^= (quotes & next).wrapping_neg();
                nesting.escaped = index + 1 == part.len();
            }
            (b'\\', false) | (_, true) => {}
            (byte, false) if byte == open => nesting.depth += 1,
            (_, false) => {
                nesting.depth -= 1;
                if nesting.depth == 0 {
                    return Some(index + 1);
                }
            }
        }
    }
    nesting.in_string = in_string >> (BLOCK - 1) == 1;
    None
}

/// Sets each bit that has an odd number of set bits at or below it.
#[inline(always)]
fn running_parity(bits: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(bits, |bits, shift| bits ^ (bits << shift))
}

/// Classifies the last `len` of `bytes`, which are less than a block.
#[inline(always)]
fn classify_tail(bytes: &[u8], len: usize, brackets: [u8; 2]) -> (u64, u64) {
    let (quotes, marks) = match bytes.last_chunk() {
        Some(block) => classify(block, brackets),
        None => {
            let mut block = [0; BLOCK];
            block[BLOCK - bytes.len()..].copy_from_slice(bytes);
            classify(&block, brackets)
        }
    };
    (quotes >> (BLOCK - len), marks >> (BLOCK - len))
}

/// The masks of the quotes, and of the brackets and backslashes.
#[inline(always)]
fn classify(block: &[u8; BLOCK], [open, close]: [u8; 2]) -> (u64, u64) {
    (mask(block, [b'"']), mask(block, [open, close, b'\\']))
}
