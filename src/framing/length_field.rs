//! The `length_field` framer.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;
use crate::values::choice;

framer_options! {
    /// Splits the stream into frames by a length in their header, as Netty's
    /// LengthFieldBasedFrameDecoder does.
    pub struct LengthField {
        /// How many bytes come before the length field.
        #[serde(default)]
        pub offset: u16,
        /// The size of the length field in bytes: 1, 2, 3, 4 or 8. The length is unsigned.
        #[serde(default = "default_width")]
        pub width: u8,
        /// The byte order of the length field: `big` or `little`.
        #[serde(default)]
        pub byte_order: ByteOrder,
        /// Added to the length to give the number of bytes after the field. For a length that
        /// counts the header too, it is minus the sum of `offset` and `width`.
        #[serde(default)]
        pub adjustment: i32,
        /// How many bytes at the start of a frame are not payload. By default `width` if `offset`
        /// is 0, and otherwise 0. The framer can encode payloads only if it is 0 or removes just
        /// the length field.
        pub strip: Option<u16>,
    }
}

choice! {
    #[derive(Default)]
    pub enum ByteOrder {
        #[default]
        Big = "big",
        Little = "little",
    }
}

fn default_width() -> u8 {
    4
}

impl FramerOptions for LengthField {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        let rules = self.rules()?;
        if ![1, 2, 3, 4, 8].contains(&self.width) {
            return Err("`width` must be 1, 2, 3, 4 or 8".into());
        }
        let (offset, width) = (usize::from(self.offset), usize::from(self.width));
        let layout = Layout {
            field: offset..offset + width,
            byte_order: self.byte_order,
            adjustment: self.adjustment.into(),
            strip: self.strip.map_or(if offset == 0 { width } else { 0 }, usize::from),
        };
        let (field_end, strip) = (layout.field.end as i64, layout.strip as i64);
        let shortest = field_end + layout.adjustment.max(0);
        if shortest - strip > rules.max_frame as i64 {
            return Err("with this layout, every frame is longer than `max_frame`".into());
        }
        let longest = layout.largest_length().saturating_add(field_end + layout.adjustment);
        if longest < field_end.max(strip) {
            return Err("with this `adjustment` and `strip`, every length is too short".into());
        }
        Ok(codec(layout, rules))
    }
}

struct Layout {
    field: Range<usize>,
    byte_order: ByteOrder,
    adjustment: i64,
    strip: usize,
}

impl Layout {
    fn largest_length(&self) -> i64 {
        (u64::MAX >> (64 - 8 * self.field.len())).min(i64::MAX as u64) as i64
    }

    fn is_prefix(&self) -> bool {
        self.field == (0..self.strip)
    }

    #[inline(always)]
    fn read_length(&self, seen: Seen<'_>) -> Option<u64> {
        let unused_bits = 64 - 8 * self.field.len();
        let in_fresh = self.field.start.checked_sub(seen.earlier.len());
        // One 8-byte load covers every width, except at the edge of a read.
        let word = match in_fresh.and_then(|index| seen.fresh.get(index..)?.first_chunk()) {
            Some(word) => *word,
            None if seen.len() < self.field.end => return None,
            None => std::array::from_fn(|index| seen.get(self.field.start + index).unwrap_or(0)),
        };
        Some(match self.byte_order {
            ByteOrder::Big => u64::from_be_bytes(word) >> unused_bits,
            ByteOrder::Little => u64::from_le_bytes(word) & (u64::MAX >> unused_bits),
        })
    }

    #[inline]
    fn prefix(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        let length = payload.len() as i64 - self.adjustment;
        if !(0..=self.largest_length()).contains(&length) {
            return Err(EncodeError("the payload's length does not fit the length field"));
        }
        let width = self.field.len();
        let word = match self.byte_order {
            ByteOrder::Big => (length << (64 - 8 * width)).to_be_bytes(),
            ByteOrder::Little => length.to_le_bytes(),
        };
        Ok(append(out, &word[..width], payload, b""))
    }
}

impl Framing for Layout {
    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, _: &mut Nesting) -> Scan {
        let Some(length) = self.read_length(seen) else { return Scan::More(0) };
        if length > i64::MAX as u64 {
            return Scan::Corrupt("the length does not fit 63 bits");
        }
        let Some(after_field) = length.checked_add_signed(self.adjustment) else {
            return Scan::Corrupt("the length ends the frame inside its own header");
        };
        match (after_field + self.field.end as u64).checked_sub(self.strip as u64) {
            Some(payload) => Scan::Frame(Extent { header: self.strip, payload, trailer: 0 }),
            None => Scan::Corrupt("the frame is shorter than `strip`"),
        }
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        if self.is_prefix() {
            return self.prefix(payload, out);
        }
        if self.strip != 0 {
            return Err(EncodeError("this length_field layout cannot be rebuilt from a payload"));
        }
        match self.scan(Seen::fresh(payload), &mut Nesting::default()) {
            Scan::Frame(extent) if extent.payload == payload.len() as u64 => {
                Ok(append(out, b"", payload, b""))
            }
            _ => Err(EncodeError("the payload's own length field does not give its length")),
        }
    }

    fn can_rebuild(&self) -> bool {
        self.is_prefix() || self.strip == 0
    }
}
