//! The `syslog` framer: the two framings of RFC 6587.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::delimiter::{Delimited, checked_delimiters};
use super::line::{Ending, Lines};
use super::newline::{ENDS_IN_CR, HOLDS_LINE_FEED, OnNewline};
use super::options::{FramerOptions, framer_options};
use super::rules::Rules;
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use super::shape::Shape;
use crate::engine::EncodeError;
use crate::values::{ByteString, List, choice};

/// Any count with this many digits fits in 64 bits.
const MAX_DIGITS: usize = 19;
/// With a count after them, this many fit in the start that is kept of a skipped frame.
const MAX_BLANKS: usize = 40;

const BEGINS_WITH_PADDING: EncodeError =
    EncodeError("a syslog line cannot begin with CR, LF or NUL, or be blank");
const BEGINS_LIKE_COUNT: EncodeError = EncodeError("the payload begins like an octet count");

framer_options! {
    /// Splits the stream into syslog messages as in RFC 6587. Each may be octet-counted or end in a
    /// delimiter.
    pub struct Syslog {
        /// The byte strings that end a message without a count: up to 16, of up to 64 bytes each.
        /// LF stands for CRLF too. They are only read: `output` says what is written.
        #[serde(default = "default_delimiters")]
        pub delimiters: List<ByteString>,
        /// Passes on a last message that has neither a count nor a delimiter, instead of dropping
        /// it.
        #[serde(default)]
        pub flush_partial: bool,
        /// The framing that is written: `octet_count` or `line`. A message's own final newline is
        /// its line ending.
        #[serde(default)]
        pub output: Output,
        /// With `output = "line"`, what to do with any other LF in a message: `drop` the message,
        /// `escape` the LF as `#012`, or write a `space` for it.
        #[serde(default)]
        pub on_newline: OnNewline,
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

fn default_delimiters() -> List<ByteString> {
    List(vec![ByteString::new("\n")])
}

impl FramerOptions for Syslog {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        let rules = Rules { flush_partial: self.flush_partial, ..self.rules()? };
        if self.on_newline != OnNewline::Drop && self.output != Output::Line {
            return Err("`on_newline` needs `output = \"line\"`; a counted message keeps its \
                        newlines"
                .into());
        }
        let mut delimiters = checked_delimiters(&self.delimiters)?;
        let may_begin = |&byte: &u8| byte.is_ascii_digit() || is_blank(byte) || byte == b'<';
        if delimiters.iter().any(|delimiter| delimiter.iter().all(may_begin)) {
            return Err("each of `delimiters` needs a byte other than digits, blanks and `<`, \
                        with which messages begin"
                .into());
        }
        let lines = Lines { ending: Ending::Lf, on_newline: self.on_newline };
        let output = self.output;
        if delimiters == [b"\n"] {
            return Ok(codec(Messages { ends: lines, output, lines }, rules));
        }
        let has_line_feed = delimiters.contains(&&b"\n"[..]);
        delimiters.extend(has_line_feed.then_some(&b"\r\n"[..]));
        let ends = Listed { delimited: Delimited::new(b"", &delimiters), has_line_feed };
        Ok(codec(Messages { ends, output, lines }, rules))
    }
}

/// How messages without a count end.
trait Ends: Send + Sync + 'static {
    fn find(&self, seen: Seen<'_>, nesting: &mut Nesting) -> Scan;

    /// Whether the message is a line, which any syslog server reads as one message.
    fn is_line(&self, _seen: Seen<'_>, _extent: Extent) -> bool {
        true
    }

    /// A datagram without its final delimiter. A newline stays, as part of the message.
    fn trim<'a>(&self, datagram: &'a [u8]) -> &'a [u8] {
        datagram
    }
}

impl Ends for Lines {
    #[inline(always)]
    fn find(&self, seen: Seen<'_>, nesting: &mut Nesting) -> Scan {
        self.scan(seen, nesting)
    }
}

struct Listed {
    delimited: Delimited,
    has_line_feed: bool,
}

impl Ends for Listed {
    #[inline]
    fn find(&self, seen: Seen<'_>, nesting: &mut Nesting) -> Scan {
        match self.delimited.scan(seen, nesting) {
            Scan::Frame(Extent { payload: 0, trailer, .. }) => Scan::Padding(trailer),
            other => other,
        }
    }

    fn is_line(&self, seen: Seen<'_>, extent: Extent) -> bool {
        let ending: &[u8] = if extent.trailer == 1 { b"\n" } else { b"\r\n" };
        self.has_line_feed
            && extent.trailer == ending.len()
            && seen.has_at(extent.payload as usize, ending)
    }

    fn trim<'a>(&self, datagram: &'a [u8]) -> &'a [u8] {
        match self.delimited.final_delimiter(datagram) {
            None | Some(b"\n" | b"\r\n") => datagram,
            Some(delimiter) => &datagram[..datagram.len() - delimiter.len()],
        }
    }
}

struct Messages<E> {
    ends: E,
    output: Output,
    /// Writes `output = "line"`.
    lines: Lines,
}

/// Many senders end a message with one of these that its count or delimiter leaves out.
fn is_padding(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n' | 0)
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

/// Reads what may come before a message. `None` means that its text begins at once.
#[inline(always)]
fn header(seen: Seen<'_>) -> Option<Scan> {
    match seen.get(0)? {
        b'0'..=b'9' => octet_count(seen, 0),
        byte if is_blank(byte) => blanks(seen),
        _ => None,
    }
}

/// Reads `MSG-LEN SP` at `from`. `None` means that there are no digits and a space.
#[inline(always)]
fn octet_count(seen: Seen<'_>, from: usize) -> Option<Scan> {
    let (mut digits, mut payload) = (0, 0);
    loop {
        return Some(match seen.get(from + digits) {
            Some(digit @ b'0'..=b'9') if digits < MAX_DIGITS => {
                payload = payload * 10 + u64::from(digit - b'0');
                digits += 1;
                continue;
            }
            _ if digits == 0 => return None,
            Some(b' ') if seen.get(from) != Some(b'0') => {
                Scan::Frame(Extent { header: digits + 1, payload, trailer: 0 })
            }
            Some(b' ') => Scan::Corrupt("the octet count begins with a zero"),
            Some(b'0'..=b'9') => Scan::Corrupt("the octet count has too many digits"),
            Some(_) => return None,
            None => Scan::More(0),
        });
    }
}

/// Blanks are padding before a priority, a count and a priority, or more padding. Before anything
/// else they are the indentation of a line, such as one of a stack trace.
#[cold]
fn blanks(seen: Seen<'_>) -> Option<Scan> {
    let len = (0..=MAX_BLANKS).find(|&at| !seen.get(at).is_some_and(is_blank))?;
    let priority = match (seen.get(len), octet_count(seen, len)) {
        (None, _) => return Some(Scan::Blank),
        (Some(byte), _) if is_padding(byte) => return Some(Scan::Padding(len)),
        (_, None) => len,
        (_, Some(Scan::Frame(count))) => len + count.header,
        (_, Some(Scan::More(_))) => return Some(Scan::More(0)),
        (_, Some(_)) => return None,
    };
    match (seen.get(priority), seen.get(priority + 1)) {
        (None, _) | (Some(b'<'), None) => Some(Scan::More(0)),
        (Some(b'<'), Some(b'0'..=b'9')) => Some(Scan::Padding(len)),
        _ => None,
    }
}

/// How many bytes a reader drops from the start of `line`, or why it would misread it.
#[inline]
fn leading_padding(line: &[u8]) -> Result<usize, EncodeError> {
    match header(Seen::fresh(line)) {
        None if line.first().copied().is_some_and(is_padding) => Err(BEGINS_WITH_PADDING),
        None | Some(Scan::More(_) | Scan::Blank) => Ok(0),
        Some(Scan::Padding(len)) if line[len] == b'<' => Ok(len),
        Some(Scan::Padding(len)) if is_padding(line[len]) => Err(BEGINS_WITH_PADDING),
        Some(_) => Err(BEGINS_LIKE_COUNT),
    }
}

#[inline]
fn without_final_newline(payload: &[u8]) -> &[u8] {
    match payload {
        [text @ .., b'\r', b'\n'] | [text @ .., b'\n'] => text,
        text => text,
    }
}

impl<E: Ends> Framing for Messages<E> {
    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, nesting: &mut Nesting) -> Scan {
        match header(seen) {
            Some(decided) => decided,
            None => self.ends.find(seen, nesting),
        }
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        if payload.is_empty() {
            return Err(EncodeError("a syslog message cannot be empty"));
        }
        if self.output == Output::OctetCount {
            let mut digits = itoa::Buffer::new();
            digits.format(payload.len() as u32).bytes().for_each(|digit| out.push(digit));
            return Ok(append(out, b" ", payload, b""));
        }
        let line = self.lines.wrap(without_final_newline(payload), out)?;
        if payload[0] == b'<' {
            return Ok(line);
        }
        // Replacing a newline can change how the line begins, so this looks at what was written.
        let padding = leading_padding(&out[line.start..]);
        padding.map(|len| line.start + len..line.end).inspect_err(|_| out.truncate(line.start))
    }

    fn written_len(&self, payload: &[u8]) -> usize {
        match self.output {
            Output::OctetCount => payload.len(),
            Output::Line => self.lines.written_len(without_final_newline(payload)),
        }
    }

    fn is_filler(&self, byte: u8) -> bool {
        is_padding(byte)
    }

    /// `on_newline` asks for lines, so then a counted message is written as one too.
    #[inline(always)]
    fn is_verbatim(&self, seen: Seen<'_>, extent: Extent) -> bool {
        match extent.header {
            0 => self.ends.is_line(seen, extent),
            _ => self.lines.on_newline == OnNewline::Drop,
        }
    }

    /// A count proves that its message is incomplete, and digits alone may be part of a count.
    fn partial_payload(&self, frame: &[u8]) -> Option<Range<usize>> {
        header(Seen::fresh(frame)).is_none().then_some(0..frame.len())
    }

    fn datagram_payload<'a>(&self, datagram: &'a [u8], _: &'a mut Vec<u8>) -> &'a [u8] {
        self.ends.trim(datagram)
    }

    fn lengths(&self) -> RangeInclusive<usize> {
        1..=usize::MAX
    }

    fn most_removed(&self) -> usize {
        if self.output == Output::Line { b"\r\n".len() } else { 0 }
    }

    fn refuses_all(&self, shape: &Shape, _is_own_extended: bool) -> Option<EncodeError> {
        let drops = self.lines.on_newline == OnNewline::Drop;
        match self.output {
            Output::OctetCount => None,
            Output::Line if drops && shape.contains_before_end(b'\n') => Some(HOLDS_LINE_FEED),
            Output::Line if drops && shape.end().ends_with(b"\r") => Some(ENDS_IN_CR),
            Output::Line => {
                let first_line = shape.start().split(|&byte| byte == b'\n').next()?;
                leading_padding(first_line.strip_suffix(b"\r").unwrap_or(first_line)).err()
            }
        }
    }
}
