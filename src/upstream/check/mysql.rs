//! A login to MySQL or MariaDB. They block a host that leaves too many handshakes unfinished, so this
//! always answers, even where it knows that the login will be refused.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use sha1::{Digest, Sha1};
use sha2::Sha256;

use super::dialogue::{Dialogue, Progress, no_tls, not_in, refusal};
use super::options::HealthOptions;
use crate::values::Secret;

const NATIVE_PASSWORD: &[u8] = b"mysql_native_password";
const CACHING_SHA2: &[u8] = b"caching_sha2_password";
/// CLIENT_LONG_PASSWORD, CLIENT_PROTOCOL_41, CLIENT_SECURE_CONNECTION and CLIENT_PLUGIN_AUTH.
const CAPABILITIES: u32 = 0x1 | 0x200 | 0x8000 | 0x8_0000;
const CLIENT_SSL: u32 = 0x800;
const UTF8MB4: u8 = 45;
const COM_QUIT: u8 = 1;
/// The request is the start of the response.
const TLS_REQUEST_LENGTH: usize = 32;
const SALT_LENGTH: usize = 20;
/// Far more than any packet of a login. What other protocols send reads as a longer length.
const LONGEST_PACKET: usize = 1 << 14;

pub struct Mysql {
    user: String,
    password: Option<Secret>,
    has_tls: bool,
    has_greeted: bool,
    /// The sequence number and the salt of the response that follows the TLS handshake.
    after_handshake: Option<(u8, Vec<u8>)>,
    /// Set if the check has failed, and logs in as nobody only to finish the handshake.
    failure: Option<io::Error>,
    /// A plugin that the server has asked for, and that cannot carry the password.
    foreign_plugin: Option<Vec<u8>>,
}

impl Mysql {
    pub fn new(options: &HealthOptions) -> Self {
        let (user, password) = (options.user.clone().unwrap_or_default(), options.password.clone());
        let has_tls = options.negotiated_tls().is_some();
        Self {
            user,
            password,
            has_tls,
            has_greeted: false,
            after_handshake: None,
            failure: None,
            foreign_plugin: None,
        }
    }

    fn native_proof(&self, salt: &[u8]) -> Vec<u8> {
        let Some(password) = &self.password else { return Vec::new() };
        let hash = Sha1::digest(password.reveal());
        let mask = Sha1::new().chain_update(salt).chain_update(Sha1::digest(hash)).finalize();
        xor(&hash, &mask)
    }

    fn answer_greeting(
        &mut self,
        sequence: u8,
        greeting: &[u8],
        out: &mut BytesMut,
    ) -> io::Result<Progress> {
        let (salt, capabilities) = read_greeting(greeting).ok_or_else(|| not_in("MySQL's"))?;
        self.has_greeted = true;
        if self.has_tls && capabilities & CLIENT_SSL == 0 {
            self.has_tls = false;
            self.distrust(no_tls())?;
        }
        let (sequence, response) = (sequence.wrapping_add(1), self.response(&salt));
        if !self.has_tls {
            put_packet(out, sequence, &response);
            return Ok(Progress::Waiting);
        }
        put_packet(out, sequence, &response[..TLS_REQUEST_LENGTH]);
        self.after_handshake = Some((sequence.wrapping_add(1), salt));
        Ok(Progress::StartTls)
    }

    fn response(&self, salt: &[u8]) -> Vec<u8> {
        let (mut start, proof) = (Vec::new(), self.native_proof(salt));
        start.put_u32_le(if self.has_tls { CAPABILITIES | CLIENT_SSL } else { CAPABILITIES });
        start.put_u32_le(LONGEST_PACKET as u32);
        start.put_u8(UTF8MB4);
        start.put_bytes(0, 23);
        [&start, self.user.as_bytes(), &[0, proof.len() as u8], &proof, NATIVE_PASSWORD, &[0]]
            .concat()
    }

    /// The password itself, which `caching_sha2_password` needs once, goes only under TLS.
    fn password_under_tls(&self) -> Option<&[u8]> {
        self.password.as_ref().filter(|_| self.has_tls).map(Secret::reveal)
    }

    /// The answer when the user's account has another plugin than the response named.
    fn switch(&mut self, request: &[u8]) -> Vec<u8> {
        let (plugin, data) = split_at_nul(request).unwrap_or((request, &[]));
        let salt = &data[..data.len().min(SALT_LENGTH)];
        if plugin == NATIVE_PASSWORD {
            return self.native_proof(salt);
        } else if let (CACHING_SHA2, Some(password)) = (plugin, self.password_under_tls()) {
            let hash = Sha256::digest(password);
            return xor(
                &hash,
                &Sha256::new().chain_update(Sha256::digest(hash)).chain_update(salt).finalize(),
            );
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

    fn log_in(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        if let Some((sequence, salt)) = self.after_handshake.take() {
            put_packet(out, sequence, &self.response(&salt));
        }
        while let Some((sequence, packet)) = take_packet(reply)? {
            let answer = match (self.has_greeted, &packet[..]) {
                (_, [0xff, error @ ..]) => return Err(self.refusal_in(error)),
                (false, [10, greeting @ ..]) => {
                    match self.answer_greeting(sequence, greeting, out)? {
                        Progress::Waiting => continue,
                        progress => return Ok(progress),
                    }
                }
                // `caching_sha2_password` knows the proof, or else asks for the password.
                (true, [1, 3]) => continue,
                (true, [1, 4]) if let Some(password) = self.password_under_tls() => {
                    [password, &[0]].concat()
                }
                (true, [0xfe, request @ ..]) => self.switch(request),
                (true, [0, ..]) => {
                    put_packet(out, 0, &[COM_QUIT]);
                    return Ok(Progress::Passed("logged in".into()));
                }
                _ => return Err(not_in("MySQL's")),
            };
            put_packet(out, sequence.wrapping_add(1), &answer);
        }
        Ok(Progress::Waiting)
    }
}

impl Dialogue for Mysql {
    fn advance(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        match self.log_in(reply, out) {
            ongoing @ Ok(Progress::Waiting | Progress::StartTls) => ongoing,
            outcome => self.failure.take().map_or(outcome, Err),
        }
    }

    fn distrust(&mut self, error: io::Error) -> io::Result<()> {
        (self.user, self.password, self.failure) = (String::new(), None, Some(error));
        Ok(())
    }
}

fn split_at_nul(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(0, bytes).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

/// The salt, which lies in two parts among the fields that follow the server's version, and the lower
/// half of the capabilities.
fn read_greeting(greeting: &[u8]) -> Option<(Vec<u8>, u32)> {
    let (_, fields) = split_at_nul(greeting)?;
    let salt = [fields.get(4..12)?, fields.get(31..43)?].concat();
    Some((salt, fields.get(13..15)?.get_u16_le().into()))
}

fn xor(bytes: &[u8], mask: &[u8]) -> Vec<u8> {
    bytes.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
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
