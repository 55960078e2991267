//! The `mllp` framer: HL7's Minimal Lower Layer Protocol.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::options::{FramerOptions, OnCorrupt, framer_options};
use super::rules::Rules;
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use super::shape::Shape;
use crate::byte_search::find;
use crate::engine::EncodeError;
use crate::protocol::{self, Protocol};

const START_BLOCK: u8 = 0x0b;
const END_BLOCK: [u8; 2] = [0x1c, b'\r'];
const HOLDS_END: EncodeError = EncodeError("the payload holds the end of an MLLP block");

framer_options! {
    /// Splits the stream into HL7's MLLP blocks: the byte 0b, the message, and the bytes 1c 0d.
    ///
    /// CR, LF, NUL, space and tab between blocks are dropped.
    pub struct Mllp {
        /// What to do with other bytes between blocks: `close` the connection, or `skip` them and
        /// resume at the next 0b.
        #[serde(default)]
        pub on_corrupt: OnCorrupt,
    }
}

impl FramerOptions for Mllp {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        let skip_corrupt = self.on_corrupt == OnCorrupt::Skip;
        Ok(codec(Blocks, Rules { skip_corrupt, ..self.rules()? }))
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
    const PROTOCOL: &'static dyn Protocol = &protocol::Mllp;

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
            Some(_) => Err(HOLDS_END),
            None => Ok(append(out, &[START_BLOCK], payload, &END_BLOCK)),
        }
    }

    fn is_filler(&self, byte: u8) -> bool {
        matches!(byte, b'\r' | b'\n' | 0 | b' ' | b'\t')
    }

    fn next_start(&self, seen: Seen<'_>) -> usize {
        seen.earlier.len() + find(START_BLOCK, seen.fresh).unwrap_or(seen.fresh.len())
    }

    fn refuses_all(&self, shape: &Shape, _is_own_extended: bool) -> Option<EncodeError> {
        shape.contains(&END_BLOCK).then_some(HOLDS_END)
    }
}
