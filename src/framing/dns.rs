//! The `dns` framer.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;
use crate::protocol::{self, Protocol};

framer_options! {
    /// Makes a frame of each DNS message: a datagram, or on a stream the bytes after a length of two
    /// bytes.
    pub struct Dns {}
}

impl FramerOptions for Dns {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        Ok(codec(Messages, self.rules()?))
    }
}

struct Messages;

impl Framing for Messages {
    const IS_TEXT: bool = false;
    const PROTOCOL: &'static dyn Protocol = &protocol::Dns;

    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, _: &mut Nesting) -> Scan {
        match seen.u16_at(0) {
            Some(length) => Scan::Frame(Extent { header: 2, payload: length.into(), trailer: 0 }),
            None => Scan::More(0),
        }
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        match u16::try_from(payload.len()) {
            Ok(length) => Ok(append(out, &length.to_be_bytes(), payload, b"")),
            Err(_) => Err(EncodeError("a DNS message has at most 65,535 bytes")),
        }
    }

    fn lengths(&self) -> RangeInclusive<usize> {
        0..=u16::MAX.into()
    }
}
