//! Small messages that must come back exactly as they were sent.

use std::io::{Read, Write};
use std::ops::Range;

use super::connection::Connection;
use super::if_ready;
use crate::Result;

/// Where a message carries its serial number. In a ClientHello, this is part of the random field.
const SERIAL: Range<usize> = 11..19;

pub fn plain() -> Vec<u8> {
    (0..64).collect()
}

/// A TLS 1.2 ClientHello with one cipher suite, and the server name as its only extension.
pub fn client_hello(server_name: &str) -> Vec<u8> {
    let sized =
        |header: &[u8], body: &[u8]| [header, &(body.len() as u16).to_be_bytes(), body].concat();
    let names = sized(&[], &sized(&[0], server_name.as_bytes()));
    let extensions = sized(&[], &sized(&[0, 0], &names));
    let (version, random, no_session, suites, no_compression) =
        ([3, 3], [7; 32], [0], [0, 2, 0xc0, 0x2f], [1, 0]);
    let hello =
        [&version[..], &random, &no_session, &suites, &no_compression, &extensions].concat();
    // A handshake record, holding a message of type 1 whose three-byte length starts with zero.
    sized(&[22, 3, 1], &sized(&[1, 0], &hello))
}

/// One client's message in flight. Serial numbers expose a reply that is stale or another's.
pub struct Exchange {
    message: Vec<u8>,
    serial: u64,
    /// How much of the reply is still to come.
    missing: usize,
}

impl Exchange {
    pub fn new(message: Vec<u8>, client: usize) -> Self {
        Self { message, serial: (client as u64) << 40, missing: 0 }
    }

    pub fn next_message(&mut self) -> &[u8] {
        self.serial += 1;
        self.message[SERIAL].copy_from_slice(&self.serial.to_be_bytes());
        self.missing = self.message.len();
        &self.message
    }

    /// Checks the next part of the reply, and says whether the reply is now whole.
    pub fn check(&mut self, part: &[u8]) -> Result<bool> {
        if !self.message[self.message.len() - self.missing..].starts_with(part) {
            return Err(
                format!("a reply differs from what was sent: {}", part.escape_ascii()).into()
            );
        }
        self.missing -= part.len();
        Ok(self.missing == 0)
    }

    pub fn send(&mut self, stream: &mut Connection) -> Result<()> {
        Ok(stream.write_all(self.next_message())?)
    }

    /// One read is enough: the buffer is larger than any correct reply.
    pub fn receive(&mut self, stream: &mut Connection) -> Result<bool> {
        let mut buffer = [0; 256];
        match if_ready(stream.read(&mut buffer))? {
            None => Ok(false),
            Some(0) => Err("the server closed a connection".into()),
            Some(length) => self.check(&buffer[..length]),
        }
    }
}
