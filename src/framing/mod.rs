//! Framings: how a byte stream is split into frames, and how a payload is framed. No I/O happens here.
//!
//! Each framer is a pure [`Framing`](scan::Framing): it says where a frame ends, and wraps a payload.
//! The [`Decoder`] holds the state between reads, for every framer alike.

mod codec;
mod compact;
mod decoder;
mod delimiter;
mod dns;
mod fixed_length;
mod json;
mod length_encoding;
mod length_field;
mod line;
mod mllp;
mod modbus;
mod newline;
mod options;
mod redis;
mod rules;
mod scan;
mod shape;
mod syslog;
#[cfg(test)]
pub(crate) mod tests;
mod varint;

pub use codec::Codec;
pub use decoder::{Batch, Decoder, Fault, FaultKind};
pub use delimiter::Delimiter;
pub use dns::Dns;
pub use fixed_length::FixedLength;
pub use json::Json;
pub use length_field::LengthField;
pub use line::Line;
pub use mllp::Mllp;
pub use modbus::Modbus;
pub use options::FramerOptions;
pub use redis::Redis;
pub use rules::Rules;
pub use shape::Shape;
pub use syslog::Syslog;
pub use varint::Varint;
