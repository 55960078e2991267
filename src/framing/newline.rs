//! What a framer that writes lines does with a line feed inside a payload.

use std::ops::Range;

use crate::engine::EncodeError;
use crate::values::choice;

pub const HOLDS_LINE_FEED: EncodeError = EncodeError("the payload holds a line feed");
pub const ENDS_IN_CR: EncodeError =
    EncodeError("the payload ends in CR, which would be read as part of the line ending");

choice! {
    #[derive(Default)]
    pub enum OnNewline {
        #[default]
        Drop = "drop",
        Escape = "escape",
        Space = "space",
    }
}

impl OnNewline {
    /// What is written for an LF, and for a final CR. Both have the same length.
    fn replacements(self) -> Option<[&'static [u8]; 2]> {
        match self {
            Self::Drop => None,
            Self::Escape => Some([b"#012", b"#015"]),
            Self::Space => Some([b" ", b" "]),
        }
    }

    /// The length of the payload that [`Self::write_line`] writes.
    pub(super) fn written_len(self, payload: &[u8], ending: &[u8]) -> usize {
        let Some([replacement, _]) = self.replacements() else { return payload.len() };
        let replaced = memchr::memchr_iter(b'\n', payload).count()
            + usize::from(has_ambiguous_cr(payload, ending));
        payload.len() + replaced * (replacement.len() - 1)
    }

    /// Appends a payload that is no line as it stands, and returns its range in `out`.
    #[cold]
    pub(super) fn write_line(
        self,
        payload: &[u8],
        ending: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Range<usize>, EncodeError> {
        let Some([for_lf, for_cr]) = self.replacements() else {
            return Err(if payload.contains(&b'\n') { HOLDS_LINE_FEED } else { ENDS_IN_CR });
        };
        let (start, mut copied) = (out.len(), 0);
        for lf in memchr::memchr_iter(b'\n', payload) {
            out.extend_from_slice(&payload[copied..lf]);
            out.extend_from_slice(for_lf);
            copied = lf + 1;
        }
        out.extend_from_slice(&payload[copied..]);
        if has_ambiguous_cr(payload, ending) {
            out.pop();
            out.extend_from_slice(for_cr);
        }
        let written = start..out.len();
        out.extend_from_slice(ending);
        Ok(written)
    }
}

/// Whether a reader would take the payload's last byte for the start of CRLF.
#[inline]
pub fn has_ambiguous_cr(payload: &[u8], ending: &[u8]) -> bool {
    ending == b"\n" && payload.ends_with(b"\r")
}
