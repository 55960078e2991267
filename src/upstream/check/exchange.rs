//! One check's dialogue with its buffers, and no socket.

use std::io;

use bytes::BytesMut;

use super::dialogue::{Dialogue, Progress};
use super::expect::Expect;
use super::http::Http;
use super::mysql::Mysql;
use super::options::{CheckProtocol, HealthOptions};
use super::postgres::Postgres;
use super::redis::Redis;
use crate::values::{Address, KIB, Size};

const LONGEST_REPLY: Size = Size(64 * KIB);

pub struct Exchange {
    dialogue: Box<dyn Dialogue>,
    reply: BytesMut,
    /// How much more it reads.
    room: usize,
    /// What is to be sent.
    pub out: BytesMut,
}

impl Exchange {
    pub fn new(options: &HealthOptions, address: &Address) -> Self {
        let dialogue: Box<dyn Dialogue> = match options.protocol {
            None => Box::new(Expect::new(options)),
            Some(CheckProtocol::Http) => Box::new(Http::new(options, address)),
            Some(CheckProtocol::Redis) => Box::new(Redis::new(options)),
            Some(CheckProtocol::Postgres) => Box::new(Postgres::new(options)),
            Some(CheckProtocol::Mysql) => Box::new(Mysql::new(options)),
        };
        // A plain `expect` keeps no more than its own length of the reply.
        let room = options.protocol.map_or(usize::MAX, |_| LONGEST_REPLY.0);
        Self { dialogue, reply: BytesMut::new(), room, out: BytesMut::new() }
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        let taken = &bytes[..bytes.len().min(self.room)];
        self.reply.extend_from_slice(taken);
        self.room -= taken.len();
    }

    /// See [`Dialogue::distrust`].
    pub fn distrust(&mut self, error: io::Error) -> io::Result<()> {
        self.dialogue.distrust(error)
    }

    /// Call it once connected, after each read, again when it says [`Progress::Slow`], and after the
    /// handshake that it has asked for.
    pub fn advance(&mut self) -> io::Result<Progress> {
        match self.dialogue.advance(&mut self.reply, &mut self.out)? {
            Progress::Waiting if self.room == 0 => {
                Err(io::Error::other(format!("the reply is longer than {LONGEST_REPLY}")))
            }
            // It would pass for something that the server has said under TLS.
            Progress::StartTls if !self.reply.is_empty() => {
                Err(io::Error::other("the server sent more before its TLS handshake"))
            }
            progress => Ok(progress),
        }
    }
}
