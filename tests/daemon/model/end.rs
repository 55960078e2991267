//! One end of a stream. It reads and writes random amounts, and checks each byte that it receives.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Instant;

use fastrand::Rng;
use nix::poll::{PollFd, PollFlags, poll};

use super::payload::{random_length, random_pause};
use crate::support::*;

pub struct End {
    stream: Stream,
    rng: Rng,
    outgoing: Vec<u8>,
    expected: Vec<u8>,
    sent: usize,
    received: usize,
    has_ended_output: bool,
    has_ended_input: bool,
    /// Set by a read or a write, since a reset is reported only once, to whichever comes first.
    pub error: Option<ErrorKind>,
    /// It writes nothing until the other end has half-closed.
    pub answers_last: bool,
}

impl End {
    pub fn new(stream: Stream, outgoing: Vec<u8>, expected: Vec<u8>, rng: Rng) -> Self {
        stream.set_nonblocking(true).unwrap();
        let (sent, received, has_ended_output, has_ended_input, error, answers_last) =
            Default::default();
        Self {
            stream,
            rng,
            outgoing,
            expected,
            sent,
            received,
            has_ended_output,
            has_ended_input,
            error,
            answers_last,
        }
    }

    pub fn missing(&self) -> usize {
        self.expected.len() - self.received
    }

    pub fn reset(self) {
        self.stream.reset();
    }

    /// Runs until both directions have ended.
    pub fn finish(&mut self) {
        self.advance_to(f64::INFINITY);
    }

    /// Runs until `share` of the bytes of both directions have been transferred.
    pub fn advance_to(&mut self, share: f64) {
        let goal = share * (self.outgoing.len() + self.expected.len() + 1) as f64;
        let mut buffer = vec![0; 512 * KIB];
        let (mut read_at, mut write_at) = (Instant::now(), Instant::now());
        let mut progressed = Instant::now();
        while !(self.has_ended_input && self.has_ended_output)
            && ((self.sent + self.received) as f64) < goal
        {
            let (now, before) = (Instant::now(), (self.sent, self.received));
            assert!(
                now - progressed < TIMEOUT,
                "stuck with {} bytes to send and {} to get; output ended: {}, input ended: {}",
                self.outgoing.len() - self.sent,
                self.missing(),
                self.has_ended_output,
                self.has_ended_input,
            );
            let mut wanted = PollFlags::empty();
            wanted.set(PollFlags::POLLIN, !self.has_ended_input && now >= read_at);
            wanted.set(PollFlags::POLLOUT, self.may_write() && now >= write_at);
            let is_stalling = now < read_at.max(write_at);
            let watched = &mut [PollFd::new(self.stream.as_fd(), wanted)];
            let _ = poll(watched, if is_stalling { 5u8 } else { 250 });
            if wanted.contains(PollFlags::POLLIN) {
                self.read(&mut buffer);
                read_at = now + random_pause(&mut self.rng);
            }
            if wanted.contains(PollFlags::POLLOUT) {
                self.write();
                write_at = now + random_pause(&mut self.rng);
            }
            if before != (self.sent, self.received) {
                progressed = now;
            }
        }
    }

    fn may_write(&self) -> bool {
        !self.has_ended_output && (self.has_ended_input || !self.answers_last)
    }

    fn read(&mut self, buffer: &mut [u8]) {
        match (&self.stream).read(&mut buffer[..random_length(&mut self.rng)]) {
            Ok(length) => {
                let is_expected = self.expected[self.received..].starts_with(&buffer[..length]);
                assert!(is_expected, "wrong bytes in the {length} after offset {}", self.received);
                self.received += length;
                self.has_ended_input = length == 0;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => (self.error, self.has_ended_input) = (Some(error.kind()), true),
        }
    }

    /// Writes one piece, and half-closes after the last.
    pub fn write(&mut self) {
        if !self.may_write() {
            return;
        }
        let rest = &self.outgoing[self.sent..];
        if !rest.is_empty() {
            match (&self.stream).write(&rest[..rest.len().min(random_length(&mut self.rng))]) {
                Ok(length) => self.sent += length,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => (self.error, self.has_ended_output) = (Some(error.kind()), true),
            }
        }
        if self.sent == self.outgoing.len() {
            // It fails only after a reset, which a read reports.
            let _ = self.stream.shutdown(Shutdown::Write);
            self.has_ended_output = true;
        }
    }
}
