//! The `delimiter` framer.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::options::{FramerOptions, OnCorrupt, framer_options};
use super::rules::Rules;
use super::scan::{EDGE, Extent, Framing, Nesting, Scan, Seen, append};
use super::shape::Shape;
use crate::byte_search::find;
use crate::engine::EncodeError;
use crate::values::{ByteString, List};

const MAX_DELIMITERS: usize = 16;
const HOLDS_DELIMITER: EncodeError = EncodeError("the payload holds the delimiter");

framer_options! {
    /// Splits the stream into frames at each delimiter.
    pub struct Delimiter {
        /// The byte strings that end a frame: up to 16, of up to 64 bytes each. A frame ends at the
        /// first delimiter that is complete; if several end at the same byte, the longest is used.
        /// The first in the list is the one written.
        pub delimiters: List<ByteString>,
        /// A marker that opens every frame, as in STX…ETX. Between frames, CR and LF are dropped,
        /// and any other byte is corrupt.
        pub start: Option<ByteString>,
        /// With `start`, what to do with corrupt bytes: `close` the connection, or `skip` them and
        /// resume at the next start marker.
        #[serde(default)]
        pub on_corrupt: OnCorrupt,
        /// Passes on a last frame that has no delimiter, instead of dropping it.
        #[serde(default)]
        pub flush_partial: bool,
    }
}

impl FramerOptions for Delimiter {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        let delimiters = checked_delimiters(&self.delimiters)?;
        let start = self.start.as_deref();
        if start.is_some_and(has_invalid_length) {
            return Err(format!("`start` must be 1 to {EDGE} bytes long"));
        }
        let skip_corrupt = self.on_corrupt == OnCorrupt::Skip;
        if skip_corrupt && start.is_none() {
            return Err("`on_corrupt` needs `start`; without it, no input is corrupt".into());
        }
        let rules = Rules { flush_partial: self.flush_partial, skip_corrupt, ..self.rules()? };
        Ok(codec(Delimited::new(start.unwrap_or_default(), &delimiters), rules))
    }
}

fn has_invalid_length(marker: &[u8]) -> bool {
    !(1..=EDGE).contains(&marker.len())
}

pub(super) fn checked_delimiters(list: &[ByteString]) -> Result<Vec<&[u8]>, String> {
    if !(1..=MAX_DELIMITERS).contains(&list.len()) {
        return Err(format!("`delimiters` must list 1 to {MAX_DELIMITERS} delimiters"));
    }
    if list.iter().any(|delimiter| has_invalid_length(delimiter)) {
        return Err(format!("each of `delimiters` must be 1 to {EDGE} bytes long"));
    }
    Ok(list.iter().map(|delimiter| &delimiter[..]).collect())
}

pub(super) struct Delimited {
    start: Vec<u8>,
    written: Vec<u8>,
    longest_first: Vec<Vec<u8>>,
    /// The distinct last bytes of the delimiters. Searching for these finds the delimiter that
    /// completes first.
    last_bytes: Vec<u8>,
    is_last_byte: [bool; 256],
    /// Whether a delimiter other than the one intended can end inside the one that is written.
    can_overlap: bool,
}

impl Delimited {
    /// There is at least one delimiter, and none is empty.
    pub fn new(start: &[u8], delimiters: &[&[u8]]) -> Self {
        let mut longest_first: Vec<_> = delimiters.iter().map(|bytes| bytes.to_vec()).collect();
        longest_first.sort_by_key(|delimiter| std::cmp::Reverse(delimiter.len()));
        let is_last_byte: [bool; 256] = std::array::from_fn(|byte| {
            delimiters.iter().any(|delimiter| delimiter.ends_with(&[byte as u8]))
        });
        let last_bytes = (0..=255).filter(|&byte| is_last_byte[usize::from(byte)]).collect();
        let (start, written) = (start.to_vec(), delimiters[0].to_vec());
        let can_overlap =
            delimiters[1..].iter().any(|other| other.iter().any(|byte| written.contains(byte)))
                || (1..written.len()).any(|len| written.ends_with(&written[..len]));
        Self { start, written, longest_first, last_bytes, is_last_byte, can_overlap }
    }

    /// The longest delimiter that `bytes` ends in.
    pub fn final_delimiter(&self, bytes: &[u8]) -> Option<&[u8]> {
        self.longest_first.iter().map(Vec::as_slice).find(|delimiter| bytes.ends_with(delimiter))
    }

    #[inline(always)]
    fn find_last_byte(&self, bytes: &[u8]) -> Option<usize> {
        match self.last_bytes[..] {
            [a] => find(a, bytes),
            [a, b] => memchr::memchr2(a, b, bytes),
            [a, b, c] => memchr::memchr3(a, b, c, bytes),
            _ => bytes.iter().position(|&byte| self.is_last_byte[usize::from(byte)]),
        }
    }

    /// Finds the first delimiter that begins at or after `floor` and ends in the fresh bytes.
    #[inline(always)]
    fn find_delimiter(&self, seen: Seen<'_>, floor: usize) -> Option<Range<usize>> {
        let mut searched = floor.saturating_sub(seen.earlier.len());
        loop {
            searched += self.find_last_byte(seen.fresh.get(searched..)?)? + 1;
            let end = seen.earlier.len() + searched;
            for delimiter in &self.longest_first {
                if end - floor >= delimiter.len() && seen.has_at(end - delimiter.len(), delimiter) {
                    return Some(end - delimiter.len()..end);
                }
            }
        }
    }

    /// How many bytes after the start marker are certainly payload, and not the start of a
    /// delimiter.
    fn min_payload_len(&self, seen: Seen<'_>) -> usize {
        let body = seen.len().saturating_sub(self.start.len());
        let begun = self.longest_first.iter().filter_map(|delimiter| {
            (1..delimiter.len().min(body + 1))
                .rfind(|&len| seen.has_at(seen.len() - len, &delimiter[..len]))
        });
        body - begun.max().unwrap_or(0)
    }
}

impl Framing for Delimited {
    const SPLITS_DATAGRAMS: bool = true;

    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, _: &mut Nesting) -> Scan {
        let header = self.start.len();
        if !seen.has_at(0, &self.start[..header.min(seen.len())]) {
            return Scan::Corrupt("stray bytes in place of a start marker");
        }
        match self.find_delimiter(seen, header) {
            Some(found) => {
                let payload = (found.start - header) as u64;
                Scan::Frame(Extent { header, payload, trailer: found.len() })
            }
            None => Scan::More(self.min_payload_len(seen)),
        }
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        if self.find_delimiter(Seen::fresh(payload), 0).is_some() {
            return Err(HOLDS_DELIMITER);
        }
        let intended = payload.len()..payload.len() + self.written.len();
        let framed = Seen { earlier: payload, fresh: &self.written };
        if self.can_overlap && self.find_delimiter(framed, 0) != Some(intended) {
            return Err(EncodeError(
                "the end of the payload and the delimiter form another delimiter",
            ));
        }
        Ok(append(out, &self.start, payload, &self.written))
    }

    #[inline]
    fn is_filler(&self, byte: u8) -> bool {
        matches!(byte, b'\r' | b'\n') && self.start.first().is_some_and(|&first| first != byte)
    }

    /// A marker that the end of the input cuts off counts, since the rest of it may follow.
    fn next_start(&self, seen: Seen<'_>) -> usize {
        let may_start =
            |&at: &usize| seen.has_at(at, &self.start[..self.start.len().min(seen.len() - at)]);
        (1..seen.len()).find(may_start).unwrap_or(seen.len())
    }

    fn partial_payload(&self, frame: &[u8]) -> Option<Range<usize>> {
        (frame.len() >= self.start.len()).then_some(self.start.len()..frame.len())
    }

    fn refuses_all(&self, shape: &Shape, _is_own_extended: bool) -> Option<EncodeError> {
        if self.longest_first.iter().any(|delimiter| shape.contains(delimiter)) {
            return Some(HOLDS_DELIMITER);
        }
        self.wrap(shape.end(), &mut Vec::new()).err()
    }

    fn cannot_write(&self) -> Option<&'static str> {
        self.wrap(b"", &mut Vec::new()).is_err().then_some(
            "the first of `delimiters` is the one written, and another of them would end the \
             frame inside it",
        )
    }
}
