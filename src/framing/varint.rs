//! The `varint` framer.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;

/// Protocol Buffers' lengths are signed 32-bit numbers, at seven bits a byte.
const LONGEST_PREFIX: usize = 5;
const CONTINUES: u8 = 0x80;

framer_options! {
    /// Splits the stream into frames by the varint length prefix of delimited Protocol Buffers,
    /// padded or not.
    pub struct Varint {}
}

impl FramerOptions for Varint {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        Ok(codec(Prefixed, self.rules()?))
    }
}

struct Prefixed;

impl Framing for Prefixed {
    const IS_TEXT: bool = false;

    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, _: &mut Nesting) -> Scan {
        let mut payload = 0;
        for index in 0..LONGEST_PREFIX {
            let Some(byte) = seen.get(index) else { return Scan::More(0) };
            payload |= u64::from(byte & !CONTINUES) << (7 * index);
            if payload > i32::MAX as u64 {
                return Scan::Corrupt("the varint length does not fit 31 bits");
            }
            if byte & CONTINUES == 0 {
                return Scan::Frame(Extent { header: index + 1, payload, trailer: 0 });
            }
        }
        Scan::Corrupt("the varint length is longer than five bytes")
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        let mut length = payload.len();
        while length >= usize::from(CONTINUES) {
            out.push(length as u8 | CONTINUES);
            length >>= 7;
        }
        Ok(append(out, &[length as u8], payload, b""))
    }
}
