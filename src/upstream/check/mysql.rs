//! A login to MySQL or MariaDB. They block a host that leaves too many handshakes unfinished, so this
//! always answers, even where it knows that the login will be refused.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use sha1::{Digest, Sha1};

use super::dialogue::{Dialogue, Progress, not_in, refusal};
use super::options::HealthOptions;
use crate::values::Secret;

const NATIVE_PASSWORD: &[u8] = b"mysql_native_password";
/// CLIENT_LONG_PASSWORD, CLIENT_PROTOCOL_41, CLIENT_SECURE_CONNECTION and CLIENT_PLUGIN_AUTH.
const CAPABILITIES: u32 = 0x1 | 0x200 | 0x8000 | 0x8_0000;
const UTF8MB4: u8 = 45;
const COM_QUIT: u8 = 1;
const SALT_LENGTH: usize = 20;
/// Far more than any packet of a login. What other protocols send reads as a longer length.
const LONGEST_PACKET: usize = 1 << 14;

pub struct Mysql {
    user: String,
    password: Option<Secret>,
    has_greeted: bool,
    /// A plugin that the server has asked for, and that cannot carry the password.
    foreign_plugin: Option<Vec<u8>>,
}

impl Mysql {
    pub fn new(options: &HealthOptions) -> Self {
        let (user, password) = (options.user.clone().unwrap_or_default(), options.password.clone());
        Self { user, password, has_greeted: false, foreign_plugin: None }
    }

    fn native_proof(&self, salt: &[u8]) -> Vec<u8> {
        let Some(password) = &self.password else { return Vec::new() };
        let hash = Sha1::digest(password.reveal());
        let mask = Sha1::new().chain_update(salt).chain_update(Sha1::digest(hash)).finalize();
        hash.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
    }

    fn handshake_response(&self, salt: &[u8]) -> Vec<u8> {
        let (mut response, proof) = (Vec::new(), self.native_proof(salt));
        response.put_u32_le(CAPABILITIES);
        response.put_u32_le(LONGEST_PACKET as u32);
        response.put_u8(UTF8MB4);
        response.put_bytes(0, 23);
        [&response, self.user.as_bytes(), &[0, proof.len() as u8], &proof, NATIVE_PASSWORD, &[0]]
            .concat()
    }

    /// The answer when the user's account has another plugin than the response named.
    fn switch(&mut self, request: &[u8]) -> Vec<u8> {
        let (plugin, data) = split_at_nul(request).unwrap_or((request, &[]));
        if plugin == NATIVE_PASSWORD {
            return self.native_proof(&data[..data.len().min(SALT_LENGTH)]);
        }
        self.foreign_plugin = self.password.as_ref().map(|_| plugin.into());
        // Each plugin's way to say that there is no password. Ed25519 has only a wrong signature.
        match plugin {
            b"client_ed25519" => vec![0; 64],
            _ => vec![0],
        }
    }

    fn refusal_in(&self, error: &[u8]) -> io::Error {
        match (&self.foreign_plugin, error) {
            (Some(plugin), _) => {
                refusal(&[b"check as a user with no password: this one has ", &plugin[..]].concat())
            }
            (None, [_, _, b'#', _, _, _, _, _, words @ ..] | [_, _, words @ ..]) => refusal(words),
            _ => not_in("MySQL's"),
        }
    }
}

impl Dialogue for Mysql {
    fn advance(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        while let Some((sequence, packet)) = take_packet(reply)? {
            let answer = match (self.has_greeted, &packet[..]) {
                (_, [0xff, error @ ..]) => return Err(self.refusal_in(error)),
                (false, [10, greeting @ ..]) => {
                    self.handshake_response(&salt_in(greeting).ok_or_else(|| not_in("MySQL's"))?)
                }
                (true, [0xfe, request @ ..]) => self.switch(request),
                (true, [0, ..]) => {
                    put_packet(out, 0, &[COM_QUIT]);
                    return Ok(Progress::Passed("logged in".into()));
                }
                _ => return Err(not_in("MySQL's")),
            };
            self.has_greeted = true;
            put_packet(out, sequence.wrapping_add(1), &answer);
        }
        Ok(Progress::Waiting)
    }
}

fn split_at_nul(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(0, bytes).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

/// It lies in two parts, among the fields that follow the server's version.
fn salt_in(greeting: &[u8]) -> Option<Vec<u8>> {
    let (_, fields) = split_at_nul(greeting)?;
    Some([fields.get(4..12)?, fields.get(31..43)?].concat())
}

/// With its sequence number.
fn take_packet(reply: &mut BytesMut) -> io::Result<Option<(u8, BytesMut)>> {
    let Some(&[low, middle, high, sequence]) = reply.first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes([low, middle, high, 0]) as usize;
    if length > LONGEST_PACKET {
        return Err(not_in("MySQL's"));
    }
    Ok((reply.len() >= 4 + length).then(|| {
        reply.advance(4);
        (sequence, reply.split_to(length))
    }))
}

fn put_packet(out: &mut BytesMut, sequence: u8, payload: &[u8]) {
    out.put_uint_le(payload.len() as u64, 3);
    out.put_u8(sequence);
    out.put_slice(payload);
}
