//! The `line` framer.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::newline::{ENDS_IN_CR, HOLDS_LINE_FEED, OnNewline, has_ambiguous_cr};
use super::options::{FramerOptions, framer_options};
use super::rules::Rules;
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use super::shape::Shape;
use crate::byte_search::{CHUNK, HAS_VECTORS, find, positions};
use crate::engine::{EncodeError, Span};
use crate::values::choice;

framer_options! {
    /// Splits the stream into frames at each LF or CRLF.
    pub struct Line {
        /// The line ending that is written: `lf` or `crlf`. Both are read.
        #[serde(default)]
        pub ending: Ending,
        /// Passes on a last line that has no ending, instead of dropping it.
        #[serde(default)]
        pub flush_partial: bool,
        /// What to do with an LF in a payload that is written: `drop` the frame, `escape` the LF as
        /// `#012`, or write a `space` for it.
        #[serde(default)]
        pub on_newline: OnNewline,
    }
}

choice! {
    #[derive(Default)]
    pub enum Ending {
        #[default]
        Lf = "lf",
        Crlf = "crlf",
    }
}

impl FramerOptions for Line {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        let rules = Rules { flush_partial: self.flush_partial, ..self.rules()? };
        Ok(codec(Lines { ending: self.ending, on_newline: self.on_newline }, rules))
    }
}

impl Ending {
    #[inline]
    fn bytes(self) -> &'static [u8] {
        match self {
            Self::Lf => b"\n",
            Self::Crlf => b"\r\n",
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub ending: Ending,
    pub on_newline: OnNewline,
}

impl Framing for Lines {
    const SPLITS_DATAGRAMS: bool = true;
    const IS_LINE: bool = true;

    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, _: &mut Nesting) -> Scan {
        let cr_before = |end: usize| usize::from(end > 0 && seen.get(end - 1) == Some(b'\r'));
        let Some(index) = find(b'\n', seen.fresh) else {
            return Scan::More(seen.len() - cr_before(seen.len()));
        };
        let lf = seen.earlier.len() + index;
        let cr = cr_before(lf);
        Scan::Frame(Extent { header: 0, payload: (lf - cr) as u64, trailer: cr + 1 })
    }

    /// Faster than `scan` for short lines, since it finds all the line ends of a chunk in one pass.
    #[inline(always)]
    fn list(&self, data: &[u8], max_frame: usize, limit: usize, spans: &mut Vec<Span>) -> usize {
        if !HAS_VECTORS || data.len() < CHUNK {
            return 0;
        }
        let (mut start, mut found) = (0, [0; CHUNK]);
        for (index, chunk) in data.chunks(CHUNK).enumerate() {
            let line_feeds = positions(b'\n', chunk, &mut found);
            for &offset in line_feeds {
                let lf = index * CHUNK + usize::from(offset);
                let payload = start..lf - usize::from(lf > start && data[lf - 1] == b'\r');
                if payload.end - start > max_frame || spans.len() == limit {
                    return start;
                }
                spans.push(Span::new(start..lf + 1, payload));
                start = lf + 1;
            }
            // For lines this long, `memchr` is the faster search.
            if line_feeds.len() < 2 {
                break;
            }
        }
        start
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        let is_plain = find(b'\n', payload).is_none();
        match self.ending {
            Ending::Lf if is_plain && !payload.ends_with(b"\r") => {
                Ok(append(out, b"", payload, b"\n"))
            }
            Ending::Crlf if is_plain => Ok(append(out, b"", payload, b"\r\n")),
            ending => self.on_newline.write_line(payload, ending.bytes(), out),
        }
    }

    fn written_len(&self, payload: &[u8]) -> usize {
        self.on_newline.written_len(payload, self.ending.bytes())
    }

    fn refuses_all(&self, shape: &Shape, _is_own_extended: bool) -> Option<EncodeError> {
        match self.on_newline {
            OnNewline::Drop if shape.contains(b"\n") => Some(HOLDS_LINE_FEED),
            OnNewline::Drop if has_ambiguous_cr(shape.end(), self.ending.bytes()) => {
                Some(ENDS_IN_CR)
            }
            _ => None,
        }
    }
}
