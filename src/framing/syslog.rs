//! The `syslog` framer: the two framings of RFC 6587.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::line::{Ending, Lines};
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;
use crate::values::choice;

/// Any count with this many digits fits in 64 bits.
const MAX_DIGITS: usize = 19;
const LINES: Lines = Lines(Ending::Lf);

framer_options! {
    /// Splits the stream into syslog messages as in RFC 6587. Each may be octet-counted or end in a
    /// newline.
    pub struct Syslog {
        /// The framing that is written: `octet_count` or `line`.
        #[serde(default)]
        pub output: Output,
    }
}

choice! {
    #[derive(Default)]
    pub enum Output {
        #[default]
        OctetCount = "octet_count",
        Line = "line",
    }
}

impl FramerOptions for Syslog {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        Ok(codec(Messages(self.output), self.rules()?))
    }
}

struct Messages(Output);

/// Reads `MSG-LEN SP`. `None` means that the message does not begin with digits and a space, and
/// so is a line.
#[inline(always)]
fn octet_count(seen: Seen<'_>) -> Option<Scan> {
    let (mut digits, mut payload) = (0, 0);
    loop {
        return Some(match seen.get(digits) {
            Some(digit @ b'0'..=b'9') if digits < MAX_DIGITS => {
                payload = payload * 10 + u64::from(digit - b'0');
                digits += 1;
                continue;
            }
            _ if digits == 0 => return None,
            Some(b' ') if seen.get(0) != Some(b'0') => {
                Scan::Frame(Extent { header: digits + 1, payload, trailer: 0 })
            }
            Some(b' ') => Scan::Corrupt("the octet count begins with a zero"),
            Some(b'0'..=b'9') => Scan::Corrupt("the octet count has too many digits"),
            Some(_) => return None,
            None => Scan::More(0),
        });
    }
}

impl Framing for Messages {
    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, nesting: &mut Nesting) -> Scan {
        match octet_count(seen) {
            Some(counted) => counted,
            None => LINES.scan(seen, nesting),
        }
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        let Some(&first) = payload.first() else {
            return Err(EncodeError("a syslog message cannot be empty"));
        };
        match self.0 {
            Output::OctetCount => {
                let mut digits = itoa::Buffer::new();
                digits.format(payload.len() as u32).bytes().for_each(|digit| out.push(digit));
                Ok(append(out, b" ", payload, b""))
            }
            Output::Line if self.is_filler(first) => {
                Err(EncodeError("a syslog line cannot begin with CR or LF"))
            }
            Output::Line => match octet_count(Seen { earlier: payload, fresh: b"\n" }) {
                Some(_) => Err(EncodeError("the payload begins like an octet count")),
                None => LINES.wrap(payload, out),
            },
        }
    }

    /// Many senders end a counted message with a newline that the count leaves out.
    fn is_filler(&self, byte: u8) -> bool {
        matches!(byte, b'\r' | b'\n')
    }
}
