//! The `fixed_length` framer.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;
use crate::values::Size;

framer_options! {
    /// Splits the stream into frames that all have the same length.
    pub struct FixedLength {
        /// The length of every frame.
        pub length: Size,
    }
}

impl FramerOptions for FixedLength {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        let rules = self.rules()?;
        if !(1..=rules.max_frame).contains(&self.length.0) {
            return Err(format!(
                "`length` must be between 1 and `max_frame` ({})",
                rules.max_frame
            ));
        }
        Ok(codec(Records(self.length.0), rules))
    }
}

struct Records(usize);

impl Framing for Records {
    const IS_TEXT: bool = false;

    #[inline(always)]
    fn scan(&self, _: Seen<'_>, _: &mut Nesting) -> Scan {
        Scan::Frame(Extent { header: 0, payload: self.0 as u64, trailer: 0 })
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        if payload.len() != self.0 {
            return Err(EncodeError("the payload does not have the fixed length"));
        }
        Ok(append(out, b"", payload, b""))
    }

    fn lengths(&self) -> RangeInclusive<usize> {
        self.0..=self.0
    }
}
