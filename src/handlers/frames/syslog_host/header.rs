//! Finds the host name in a syslog message, or the place for one.

use std::net::Ipv6Addr;

use super::timestamp::{self, field};

/// A message in pieces. `priority`, `stamp`, `host` and `rest` follow each other, and any may be
/// empty.
pub struct Header<'a> {
    pub priority: &'a [u8],
    /// The version and the timestamp, with the space after them.
    pub stamp: &'a [u8],
    pub host: &'a [u8],
    pub rest: &'a [u8],
    pub is_rfc5424: bool,
}

impl<'a> Header<'a> {
    pub fn of(message: &'a [u8]) -> Self {
        let text = message.strip_prefix(b"<").and_then(|text| field(text, 0..=191, b">"));
        let (priority, text) = message.split_at(message.len() - text.unwrap_or(message).len());
        let versioned = after_rfc5424_stamp(text).filter(|_| !priority.is_empty());
        // Without a timestamp the first word is text, however much it looks like a name.
        let Some(after) = versioned.or_else(|| timestamp::skip(text)) else {
            return Self { priority, stamp: &[], host: &[], rest: text, is_rfc5424: false };
        };
        let after = after.strip_prefix(b" ").unwrap_or(after);
        let (word, is_rfc5424) = (first_word(after), versioned.is_some());
        let is_host = is_rfc5424 || word == b"-" || is_name(word) || is_ipv6(word);
        let (host, rest) = after.split_at(if is_host { word.len() } else { 0 });
        Self { priority, stamp: &text[..text.len() - after.len()], host, rest, is_rfc5424 }
    }

    pub fn has_host(&self) -> bool {
        !matches!(self.host, b"" | b"-")
    }
}

/// The version is the surer sign here, so the timestamp need only begin like one.
fn after_rfc5424_stamp(text: &[u8]) -> Option<&[u8]> {
    let text = text.strip_prefix(b"1 ")?;
    let (stamp, rest) = text.split_at(first_word(text).len());
    let is_stamp = stamp == b"-" || field(stamp, 1000..=9999, b"-").is_some();
    (is_stamp && rest.starts_with(b" ")).then_some(rest)
}

fn first_word(text: &[u8]) -> &[u8] {
    match memchr::memchr(b' ', text) {
        Some(end) => &text[..end],
        // A datagram may still have its line ending.
        None => text.trim_ascii_end(),
    }
}

/// A tag has a `:` or a `[`, as in `su:` and `app[12]:`.
pub fn is_name(word: &[u8]) -> bool {
    word.last().is_some_and(u8::is_ascii_alphanumeric)
        && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte))
}

fn is_ipv6(word: &[u8]) -> bool {
    let address = word.split(|&byte| byte == b'%').next().unwrap_or(word);
    str::from_utf8(address).is_ok_and(|address| address.parse::<Ipv6Addr>().is_ok())
}
