//! Modbus TCP. A payload is a whole message: transaction id, protocol id, length, unit, function, data.

use super::{Protocol, Traits};
use crate::stats::Failure;

const UNIT: usize = 6;
const FUNCTION: usize = 7;
/// The header, and the 253 bytes that a serial line allows.
const LONGEST_REQUEST: usize = 260;
const EXCEPTION: u8 = 0x80;
const PATH_UNAVAILABLE: u8 = 0x0a;
const TARGET_FAILED_TO_RESPOND: u8 = 0x0b;

pub struct Modbus;

impl Protocol for Modbus {
    fn name(&self) -> &'static str {
        "modbus"
    }

    fn traits(&self) -> Traits {
        Traits { id: Some(0..2), ..Traits::default() }
    }

    fn check(&self, request: &[u8]) -> Result<(), Failure> {
        match *request {
            [_, _, 0, 0, 0, length, _, 1..EXCEPTION, ..]
                if usize::from(length) + UNIT == request.len()
                    && request.len() <= LONGEST_REQUEST =>
            {
                Ok(())
            }
            _ => Err(Failure::Malformed),
        }
    }

    fn failure_reply(&self, request: &[u8], failure: Failure) -> Option<Vec<u8>> {
        let code = match failure {
            Failure::Malformed => return None,
            Failure::NoServer | Failure::Refused => PATH_UNAVAILABLE,
            _ => TARGET_FAILED_TO_RESPOND,
        };
        let &[high, low, _, _, _, _, unit, function] = request.first_chunk()?;
        Some(vec![high, low, 0, 0, 0, 3, unit, function | EXCEPTION, code])
    }

    /// The unit is not compared, since devices without a serial line answer with any.
    fn answers(&self, request: &[u8], reply: &[u8]) -> bool {
        reply.get(FUNCTION).map(|function| function & !EXCEPTION) == request.get(FUNCTION).copied()
    }
}
