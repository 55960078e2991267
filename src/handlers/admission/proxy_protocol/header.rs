//! Parses a PROXY protocol header from input that may end at any byte.
//!
//! `ppp` parses the addresses. It rejects some unfinished v1 lines, accepts a port such as `+80`,
//! and does not ignore everything after UNKNOWN or LOCAL, so this module handles those cases.

use std::net::{IpAddr, SocketAddr};

use ppp::{PartialResult, v1, v2};

use crate::engine::Addresses;

const V1_LONGEST: usize = 107;
const V1_UNKNOWN: &[u8] = b"PROXY UNKNOWN";
const V1_TCP: [&[u8]; 2] = [b"PROXY TCP4 ", b"PROXY TCP6 "];
/// The signature, a byte each for the command and the family, and the length of the rest.
const V2_FIXED: usize = 16;
const V2_LOCAL: u8 = 0x20;
const V2_PROXY: u8 = 0x21;
/// A byte for the type, and two for the length of the value.
const TLV_HEAD: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    /// More input may complete it.
    Unfinished,
    Invalid,
    /// Without `addresses`, the socket's own addresses are kept.
    Complete {
        length: usize,
        addresses: Option<Addresses>,
    },
}

impl Header {
    /// Looks at no more than the first 232 bytes of a header that is unfinished, however long it is.
    pub fn parse(input: &[u8]) -> Self {
        if could_start_with(input, v2::PROTOCOL_PREFIX) { parse_v2(input) } else { parse_v1(input) }
    }
}

/// Whether `input` starts with `start`, or could once more bytes arrive.
fn could_start_with(input: &[u8], start: &[u8]) -> bool {
    input.iter().zip(start).all(|(left, right)| left == right)
}

fn between<T: Into<IpAddr>>(peer: (T, u16), local: (T, u16)) -> Option<Addresses> {
    Some(Addresses { peer: Some(SocketAddr::from(peer)), local: Some(SocketAddr::from(local)) })
}

fn parse_v1(input: &[u8]) -> Header {
    let head = &input[..input.len().min(V1_LONGEST)];
    let end = memchr::memmem::find(head, b"\r\n");
    let text = end.map_or(head.strip_suffix(b"\r").unwrap_or(head), |end| &head[..end]);
    let is_plausible_tcp = V1_TCP.iter().any(|start| {
        let mut fields = text.iter().skip(start.len());
        could_start_with(head, start)
            && fields.all(|byte| byte.is_ascii_hexdigit() || b".: ".contains(byte))
    });
    if !is_plausible_tcp && !could_start_with(head, V1_UNKNOWN) {
        return Header::Invalid;
    }
    let Some(length) = end.map(|end| end + 2) else {
        return if head.len() < V1_LONGEST { Header::Unfinished } else { Header::Invalid };
    };
    let addresses = match v1::Header::try_from(&head[..length]).map(|header| header.addresses) {
        _ if text.starts_with(V1_UNKNOWN) => None,
        Ok(v1::Addresses::Tcp4(ends)) => from_v4(ends),
        Ok(v1::Addresses::Tcp6(ends)) => from_v6(ends),
        _ => return Header::Invalid,
    };
    Header::Complete { length, addresses }
}

fn parse_v2(input: &[u8]) -> Header {
    match input.get(v2::PROTOCOL_PREFIX.len()..).unwrap_or_default() {
        [V2_PROXY, ..] => parse_v2_proxy(input),
        &[V2_LOCAL, _family, high, low, ..] => {
            match V2_FIXED + usize::from(u16::from_be_bytes([high, low])) {
                length if length <= input.len() => Header::Complete { length, addresses: None },
                _ => Header::Unfinished,
            }
        }
        [] | [V2_LOCAL, ..] => Header::Unfinished,
        _ => Header::Invalid,
    }
}

fn parse_v2_proxy(input: &[u8]) -> Header {
    let header = match v2::Header::try_from(input) {
        Ok(header) => header,
        Err(error) if error.is_incomplete() => return Header::Unfinished,
        Err(_) => return Header::Invalid,
    };
    if !has_valid_checksum(&header) {
        return Header::Invalid;
    }
    let addresses = match header.addresses {
        _ if header.protocol == v2::Protocol::Unspecified => None,
        v2::Addresses::IPv4(ends) => from_v4(ends),
        v2::Addresses::IPv6(ends) => from_v6(ends),
        v2::Addresses::Unix(_) | v2::Addresses::Unspecified => None,
    };
    Header::Complete { length: header.len(), addresses }
}

/// Whether the header agrees with its CRC32C, if it has one.
fn has_valid_checksum(header: &v2::Header<'_>) -> bool {
    let mut offset = header.len() - header.tlv_bytes().len();
    for tlv in header.tlvs().map_while(Result::ok) {
        offset += TLV_HEAD;
        if tlv.kind == u8::from(v2::Type::CRC32C) {
            let (before, rest) = header.as_bytes().split_at(offset);
            let parts = [before, &[0; 4], &rest[tlv.value.len()..]];
            return *tlv.value == parts.into_iter().fold(0, crc32c::crc32c_append).to_be_bytes();
        }
        offset += tlv.value.len();
    }
    true
}

fn from_v4(ends: v1::IPv4) -> Option<Addresses> {
    between(
        (ends.source_address, ends.source_port),
        (ends.destination_address, ends.destination_port),
    )
}

fn from_v6(ends: v1::IPv6) -> Option<Addresses> {
    between(
        (ends.source_address, ends.source_port),
        (ends.destination_address, ends.destination_port),
    )
}
