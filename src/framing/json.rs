//! The `json` framer.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::compact::{compact, is_white_space};
use super::options::{FramerOptions, OnCorrupt, framer_options};
use super::rules::Rules;
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use super::shape::Shape;
use crate::byte_search::{BLOCK, mask};
use crate::engine::EncodeError;

const NOT_ONE_VALUE: EncodeError =
    EncodeError("the payload is not exactly one JSON object or array");

framer_options! {
    /// Makes a frame of each top-level JSON object or array, without validating it. White space
    /// between values is dropped, and a newline is written after each.
    pub struct Json {
        /// Removes the white space outside strings from each value that is read or written, so
        /// that it is one line.
        #[serde(default)]
        pub compact: bool,
        /// What to do with other bytes between values: `close` the connection, or `skip` them and
        /// resume at the next `{` or `[`.
        #[serde(default)]
        pub on_corrupt: OnCorrupt,
    }
}

impl FramerOptions for Json {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        let rules = Rules { skip_corrupt: self.on_corrupt == OnCorrupt::Skip, ..self.rules()? };
        Ok(if self.compact { codec(Values::<true>, rules) } else { codec(Values::<false>, rules) })
    }
}

struct Values<const COMPACT: bool>;

impl<const COMPACT: bool> Values<COMPACT> {
    /// Only a compacted value may have white space around it.
    #[inline]
    fn trimmed(mut payload: &[u8]) -> &[u8] {
        while COMPACT
            && let [first, rest @ ..] = payload
            && is_white_space(*first)
        {
            payload = rest;
        }
        while COMPACT
            && let [rest @ .., last] = payload
            && is_white_space(*last)
        {
            payload = rest;
        }
        payload
    }

    #[inline]
    fn is_one_value(&self, bytes: &[u8]) -> bool {
        let scan = self.scan(Seen::fresh(bytes), &mut Nesting::default());
        matches!(scan, Scan::Frame(extent) if extent.payload == bytes.len() as u64)
    }
}

impl<const COMPACT: bool> Framing for Values<COMPACT> {
    const REWRITES: bool = COMPACT;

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
        if !self.is_one_value(Self::trimmed(payload)) {
            return Err(NOT_ONE_VALUE);
        }
        if !COMPACT {
            return Ok(append(out, b"", payload, b"\n"));
        }
        let start = out.len();
        self.rewrite(payload, out);
        if memchr::memchr(b'\n', &out[start..]).is_some() {
            out.truncate(start);
            return Err(EncodeError("a JSON string holds a line feed that is not escaped"));
        }
        out.push(b'\n');
        Ok(start..out.len() - 1)
    }

    fn written_len(&self, payload: &[u8]) -> usize {
        if !COMPACT {
            return payload.len();
        }
        let mut len = 0;
        compact(payload, |piece| len += piece.len());
        len
    }

    fn most_removed(&self) -> usize {
        if COMPACT { usize::MAX } else { 0 }
    }

    fn is_filler(&self, byte: u8) -> bool {
        is_white_space(byte)
    }

    /// A value that arrived with its trailing newline can be written as it is, without a second
    /// scan.
    fn is_verbatim(&self, _: Seen<'_>, extent: Extent) -> bool {
        extent.trailer == 1
    }

    fn next_start(&self, seen: Seen<'_>) -> usize {
        seen.earlier.len() + memchr::memchr2(b'{', b'[', seen.fresh).unwrap_or(seen.fresh.len())
    }

    fn rewrite(&self, payload: &[u8], out: &mut Vec<u8>) {
        compact(payload, |piece| out.extend_from_slice(piece));
    }

    fn datagram_payload<'a>(&self, datagram: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        if !COMPACT || !self.is_one_value(Self::trimmed(datagram)) {
            return datagram;
        }
        self.rewrite(datagram, scratch);
        scratch
    }

    fn lengths(&self) -> RangeInclusive<usize> {
        b"{}".len()..=usize::MAX
    }

    fn refuses_all(&self, shape: &Shape, is_own_extended: bool) -> Option<EncodeError> {
        let (start, end) = (Self::trimmed(shape.start()), Self::trimmed(shape.end()));
        let is_refused = start.first().is_some_and(|first| !b"{[".contains(first))
            || end.last().is_some_and(|last| !b"}]".contains(last))
            || (is_own_extended && !(COMPACT && end.is_empty()));
        is_refused.then_some(NOT_ONE_VALUE)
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
