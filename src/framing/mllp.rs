//! The `mllp` framer: HL7's Minimal Lower Layer Protocol.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::masks::find;
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;

const START_BLOCK: u8 = 0x0b;
const END_BLOCK: [u8; 2] = [0x1c, b'\r'];

framer_options! {
    /// Splits the stream into HL7's MLLP blocks: the byte 0b, the message, and the bytes 1c 0d.
    pub struct Mllp {}
}

impl FramerOptions for Mllp {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        Ok(codec(Blocks, self.rules()?))
    }
}

struct Blocks;

/// Searches for the first byte of the pair, since the second ends every HL7 segment.
#[inline(always)]
fn find_end_block(bytes: &[u8]) -> Option<usize> {
    let mut from = 0;
    loop {
        from += find(END_BLOCK[0], &bytes[from..])? + 1;
        if bytes.get(from) == Some(&END_BLOCK[1]) {
            return Some(from - 1);
        }
    }
}

impl Framing for Blocks {
    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, _: &mut Nesting) -> Scan {
        if seen.get(0) != Some(START_BLOCK) {
            return Scan::Corrupt("stray bytes between MLLP blocks");
        }
        let straddling =
            seen.earlier.len().checked_sub(1).filter(|&at| seen.has_at(at, &END_BLOCK));
        match straddling.or_else(|| Some(seen.earlier.len() + find_end_block(seen.fresh)?)) {
            Some(end) => Scan::Frame(Extent { header: 1, payload: end as u64 - 1, trailer: 2 }),
            None => {
                let last = seen.len() - 1;
                Scan::More(last - usize::from(seen.get(last) == Some(END_BLOCK[0])))
            }
        }
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        match find_end_block(payload) {
            Some(_) => Err(EncodeError("the payload holds the end of an MLLP block")),
            None => Ok(append(out, &[START_BLOCK], payload, &END_BLOCK)),
        }
    }

    fn is_filler(&self, byte: u8) -> bool {
        matches!(byte, b'\r' | b'\n')
    }
}
