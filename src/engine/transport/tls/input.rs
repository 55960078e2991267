//! From a socket's records to plaintext.

use std::cell::RefCell;
use std::io;

use crate::engine::buffer_pool;
use crate::engine::channel::buffers::DEFAULT_MAX_READ;
use crate::engine::transport::stream::StreamSocket;
use crate::tls::{LONGEST_PLAINTEXT, Session};

/// Twice the longest message of a handshake. Only one that is cut into tiny records needs more.
const MOST_HELD: usize = 128 << 10;

thread_local! {
    /// Records are decrypted in place, behind the unfinished one from the last read.
    static RECORDS: RefCell<Box<[u8]>> =
        RefCell::new(vec![0; MOST_HELD + with_overhead(DEFAULT_MAX_READ)].into());
}

/// The length of full records that carry `plaintext` bytes, or a little more.
const fn with_overhead(plaintext: usize) -> usize {
    plaintext + plaintext / 512 + 64
}

pub enum End {
    Clean,
    /// The socket's input has ended without `close_notify`.
    Truncated,
    Failed(io::Error),
}

#[derive(Default)]
pub struct Input {
    /// The start of a record, or of a handshake message.
    held: Vec<u8>,
    /// What did not fit into the reader's buffer, and how much of that has been taken since.
    plaintext: Vec<u8>,
    taken: usize,
    /// It comes after `plaintext`.
    end: Option<End>,
    allowance: Option<usize>,
    has_begun: bool,
    was_read_short: bool,
    has_broken_session: bool,
}

impl Input {
    /// Adds bytes that were read before TLS began.
    pub fn push(&mut self, bytes: &[u8]) {
        self.has_begun |= !bytes.is_empty();
        buffer_pool::extend_sized(&mut self.held, bytes);
    }

    pub fn take_plaintext(&mut self, buffer: &mut [u8]) -> usize {
        let length = buffer.len().min(self.plaintext.len() - self.taken);
        buffer[..length].copy_from_slice(&self.plaintext[self.taken..][..length]);
        (self.taken, self.was_read_short) = (self.taken + length, false);
        if length > 0 && self.taken == self.plaintext.len() {
            buffer_pool::give_sized(std::mem::take(&mut self.plaintext));
            self.taken = 0;
        }
        length
    }

    /// Reads the socket once, and returns how much plaintext it put into `buffer`. It keeps the rest.
    /// Its only error is `WouldBlock`: all others become the [`End`].
    pub fn read(
        &mut self,
        socket: &StreamSocket,
        session: &mut dyn Session,
        buffer: &mut [u8],
        reply: &mut Vec<u8>,
    ) -> io::Result<usize> {
        if self.allowance == Some(0) {
            self.end.get_or_insert(End::Clean);
        } else if self.held.len() > MOST_HELD {
            let message = "a message of its handshake takes more than 128 KiB";
            self.end = Some(End::Failed(io::Error::new(io::ErrorKind::InvalidData, message)));
        }
        if self.end.is_some() {
            return Ok(0);
        }
        // A handshake has no buffer to fill.
        let wanted = if buffer.is_empty() { LONGEST_PLAINTEXT } else { buffer.len() };
        let wanted =
            with_overhead(wanted.min(DEFAULT_MAX_READ)).min(self.allowance.unwrap_or(usize::MAX));
        RECORDS.with_borrow_mut(|records| {
            let held = self.held.len();
            let outcome = socket.receive(&mut records[held..held + wanted]);
            let read = *outcome.as_ref().unwrap_or(&0);
            (self.has_begun, self.was_read_short) = (self.has_begun || read > 0, read < wanted);
            self.allowance = self.allowance.map(|left| left - read);
            // A handshake may have a step to take with no new input.
            let length = if read > 0 || session.details().is_none() {
                records[..held].copy_from_slice(&self.held);
                self.decrypt(session, &mut records[..held + read], buffer, reply)
            } else {
                0
            };
            match outcome {
                _ if self.end.is_some() => {}
                Ok(0) => self.end = Some(End::Truncated),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
                Err(error) => self.end = Some(End::Failed(error)),
            }
            Ok(length)
        })
    }

    fn decrypt(
        &mut self,
        session: &mut dyn Session,
        records: &mut [u8],
        buffer: &mut [u8],
        reply: &mut Vec<u8>,
    ) -> usize {
        let mut length = 0;
        let mut take = |text: &[u8]| {
            let (fitting, rest) = text.split_at(text.len().min(buffer.len() - length));
            buffer[length..][..fitting.len()].copy_from_slice(fitting);
            length += fitting.len();
            buffer_pool::extend_sized(&mut self.plaintext, rest);
        };
        let outcome = session.decrypt(records, &mut take, reply);
        buffer_pool::give_sized(std::mem::take(&mut self.held));
        match outcome {
            Ok(_) if session.has_peer_closed() => self.end = Some(End::Clean),
            Ok(consumed) => buffer_pool::extend_sized(&mut self.held, &records[consumed..]),
            Err(error) => (self.end, self.has_broken_session) = (Some(End::Failed(error)), true),
        }
        length
    }

    pub fn end_after(&mut self, bytes: usize) {
        self.allowance = Some(bytes);
    }

    pub fn held(&mut self) -> &mut [u8] {
        &mut self.held
    }

    pub fn end(&self) -> Option<&End> {
        self.end.as_ref()
    }

    pub fn error(&self) -> Option<&io::Error> {
        if let Some(End::Failed(error)) = &self.end { Some(error) } else { None }
    }

    pub fn take_error(&mut self) -> Option<io::Error> {
        if let End::Failed(error) = self.end.replace(End::Truncated)? { Some(error) } else { None }
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn has_broken_session(&self) -> bool {
        self.has_broken_session
    }

    pub fn is_drained(&self) -> bool {
        self.was_read_short && self.plaintext.is_empty() && self.end.is_none()
    }

    /// What has been read and not passed on.
    pub fn len(&self) -> usize {
        self.held.len() + self.plaintext.len() - self.taken
    }

    pub fn memory(&self) -> usize {
        self.held.capacity() + self.plaintext.capacity()
    }
}
