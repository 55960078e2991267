//! The checksums of `docs/spool-format.md`, written apart from the daemon's.

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed as checksum;

pub const SALT: u64 = 0x0123_4567_89ab_cdef;
pub const MAGIC: &[u8] = b"\xf1PWS";
pub const HEADER: usize = 28;
pub const SUMMARY: usize = 512;

pub fn fields(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).unwrap()
}

pub fn summary(mut fields: Vec<u8>) -> Vec<u8> {
    fields.resize(SUMMARY - 8, 0);
    [&checksum(&fields, SALT).to_le_bytes()[..], &fields].concat()
}

pub fn record(index: &[u8], data: &[u8]) -> Vec<u8> {
    let body = checksum(data, checksum(index, SALT));
    [&header([index.len() as u32, data.len() as u32], body), index, data].concat()
}

pub fn header(lengths: [u32; 2], body_checksum: u64) -> Vec<u8> {
    let lengths = lengths.map(u32::to_le_bytes);
    let fields = [MAGIC, lengths.as_flattened(), &body_checksum.to_le_bytes()].concat();
    [&fields[..], &checksum(&fields, SALT).to_le_bytes()].concat()
}
