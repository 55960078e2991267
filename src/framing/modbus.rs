//! The `modbus` framer.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::codec::{Codec, codec};
use super::options::{FramerOptions, framer_options};
use super::scan::{Extent, Framing, Nesting, Scan, Seen, append};
use crate::engine::EncodeError;
use crate::protocol::{self, Protocol};

/// The transaction id, the protocol id, and the length of the rest.
const HEADER: usize = 6;
/// The unit and the function.
const SHORTEST_REST: u16 = 2;

framer_options! {
    /// Makes a frame of each Modbus TCP message. The payload is the whole message, with its header.
    pub struct Modbus {}
}

impl FramerOptions for Modbus {
    fn build(&self) -> Result<Arc<dyn Codec>, String> {
        Ok(codec(Messages, self.rules()?))
    }
}

struct Messages;

impl Framing for Messages {
    const IS_TEXT: bool = false;
    const PROTOCOL: &'static dyn Protocol = &protocol::Modbus;

    #[inline(always)]
    fn scan(&self, seen: Seen<'_>, _: &mut Nesting) -> Scan {
        match (seen.u16_at(2), seen.u16_at(4)) {
            (Some(1..), _) => Scan::Corrupt("the protocol id is not that of Modbus TCP"),
            (_, Some(..SHORTEST_REST)) => Scan::Corrupt("the Modbus message has no function"),
            (_, Some(rest)) => {
                let payload = HEADER as u64 + u64::from(rest);
                Scan::Frame(Extent { header: 0, payload, trailer: 0 })
            }
            (_, None) => Scan::More(0),
        }
    }

    #[inline]
    fn wrap(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Range<usize>, EncodeError> {
        match self.scan(Seen::fresh(payload), &mut Nesting::default()) {
            Scan::Frame(extent) if extent.payload == payload.len() as u64 => {
                Ok(append(out, b"", payload, b""))
            }
            _ => Err(EncodeError("the payload is not exactly one Modbus TCP message")),
        }
    }

    fn lengths(&self) -> RangeInclusive<usize> {
        HEADER + usize::from(SHORTEST_REST)..=HEADER + usize::from(u16::MAX)
    }
}
