//! TLS on a stream socket. It lies below the outbox, so all above it counts and holds plaintext.

pub(in crate::engine) mod handshake;
mod input;
mod output;

use std::io;

use self::input::{End, Input};
use self::output::Output;
use super::stream::StreamSocket;
use crate::engine::budget::LocalBudget;
use crate::tls::{Details, Session};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Handshake,
    /// Our part of the handshake is done, and the server may yet refuse our certificate.
    AwaitingVerdict,
    /// The same, but it is in use.
    Unconfirmed,
    Open,
    /// It was closed during the handshake. Input is discarded, and nothing is written.
    Abandoned,
}

pub struct TlsStream {
    pub(super) socket: StreamSocket,
    session: Box<dyn Session>,
    stage: Stage,
    input: Input,
    output: Output,
    /// Its share of the buffer limit.
    charged: usize,
}

impl TlsStream {
    /// `prefix` is sent first, as it is.
    fn new(socket: StreamSocket, session: Box<dyn Session>, prefix: &[u8]) -> Self {
        let (input, output) = (Input::default(), Output::starting_with(prefix));
        Self { socket, session, stage: Stage::Handshake, input, output, charged: 0 }
    }

    /// `None` until the handshake has finished.
    pub fn details(&self) -> Option<&Details> {
        self.session.details()
    }

    /// Whether the peer has sent anything at all.
    pub fn has_input(&self) -> bool {
        self.input.has_begun()
    }

    /// The alert with which a server has refused our certificate, after the handshake.
    pub fn late_refusal(&self) -> Option<&io::Error> {
        let error = self.input.error().filter(|error| error.kind() == io::ErrorKind::InvalidData);
        error.filter(|_| self.session.awaits_verdict())
    }

    #[inline]
    pub(in crate::engine) fn is_handshaking(&self) -> bool {
        matches!(self.stage, Stage::Handshake | Stage::AwaitingVerdict)
    }

    pub(in crate::engine) fn abandon_handshake(&mut self) {
        self.stage = match self.stage {
            Stage::Handshake => Stage::Abandoned,
            Stage::AwaitingVerdict => Stage::Unconfirmed,
            stage => stage,
        };
    }

    // Input.

    /// Like a socket's read. It is `Interrupted` if what has come completes no record with plaintext.
    pub(super) fn receive(
        &mut self,
        buffer: &mut [u8],
        budget: &mut LocalBudget,
    ) -> io::Result<usize> {
        if self.stage == Stage::Abandoned {
            return match self.socket.receive(buffer)? {
                0 => Ok(0),
                _ => Err(io::ErrorKind::Interrupted.into()),
            };
        }
        let mut length = self.input.take_plaintext(buffer);
        let outcome =
            if length < buffer.len() { self.decrypt(&mut buffer[length..]) } else { Ok(0) };
        self.recharge(budget);
        length += outcome.as_ref().unwrap_or(&0);
        match self.input.end() {
            _ if length > 0 => Ok(length),
            None => outcome.and(Err(io::ErrorKind::Interrupted.into())),
            Some(End::Failed(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            Some(End::Clean | End::Truncated) => Ok(0),
        }
    }

    /// Reads the socket once, and sends any alert that this causes if the socket takes it.
    fn decrypt(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut reply = Vec::new();
        let outcome = self.input.read(&self.socket, &mut *self.session, buffer, &mut reply);
        if !reply.is_empty() {
            self.output.push_control(&reply);
            // The next read meets a broken socket too.
            let _ = self.output.flush(&self.socket);
        }
        outcome
    }

    /// Whether the last read of the socket was short, and all that it gave has been passed on.
    pub(super) fn is_drained(&self) -> bool {
        self.input.is_drained()
    }

    /// Whether the input has ended without `close_notify`.
    pub(super) fn is_truncated(&self) -> bool {
        matches!(self.input.end(), Some(End::Truncated))
    }

    /// Ends the input after so many more bytes of the socket.
    pub(in crate::engine) fn end_input_after(&mut self, bytes: usize) {
        self.input.end_after(bytes);
    }

    // Output.

    /// Like a socket's write, but it takes plaintext only once the kernel has the whole of its record.
    /// The next call must offer the rest again.
    pub(super) fn send(
        &mut self,
        parts: [&[u8]; 2],
        budget: &mut LocalBudget,
    ) -> io::Result<usize> {
        if self.stage == Stage::Abandoned || self.input.has_broken_session() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (session, held) = (&mut self.session, self.input.held());
        let outcome =
            self.output.send(&self.socket, parts, |text, out| session.encrypt(held, text, out));
        self.recharge(budget);
        outcome
    }

    /// Returns whether the kernel has taken every record.
    pub(super) fn flush(&mut self, budget: &mut LocalBudget) -> io::Result<bool> {
        let outcome = self.output.flush(&self.socket);
        self.recharge(budget);
        outcome
    }

    pub(in crate::engine) fn is_flushed(&self) -> bool {
        self.output.is_flushed()
    }

    /// Queues `close_notify`, once. What answers an incomplete input is incomplete too, and gets none.
    pub(super) fn end_output(&mut self) {
        let is_sound = !self.is_handshaking() && self.stage != Stage::Abandoned;
        let mut alert = Vec::new();
        if is_sound
            && !self.output.has_ended()
            && matches!(self.input.end(), None | Some(End::Clean))
            && self.session.close(self.input.held(), &mut alert).is_ok()
        {
            self.output.push_control(&alert);
        }
        self.output.end();
    }

    /// The plaintext in the last `bytes` that the kernel has taken.
    pub(in crate::engine) fn plaintext_in_last(&self, bytes: usize) -> usize {
        self.output.plaintext_in_last(bytes)
    }

    /// Whether the server may yet discard all that it was sent, because of our certificate.
    pub(in crate::engine) fn is_unconfirmed(&self) -> bool {
        self.stage == Stage::Unconfirmed && self.session.awaits_verdict()
    }

    // Memory.

    pub(in crate::engine) fn memory(&self) -> usize {
        self.charged
    }

    fn recharge(&mut self, budget: &mut LocalBudget) {
        let memory = self.input.memory() + self.output.memory();
        budget.charge(std::mem::replace(&mut self.charged, memory), memory);
    }

    /// Takes it off the budget, and returns how much input it had not passed on.
    pub(in crate::engine) fn release(&mut self, budget: &mut LocalBudget) -> usize {
        budget.charge(std::mem::take(&mut self.charged), 0);
        if self.details().is_some() { self.input.len() } else { 0 }
    }
}
