//! A session on rustls's unbuffered interface, with which an idle connection holds no buffer.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustls::pki_types::UnixTime;
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncryptError, InsufficientSizeError, UnbufferedStatus,
    WriteTraffic,
};
use rustls::{CommonState, ContentType, Error, HandshakeKind, ProtocolVersion};

use super::errors::explain;
use super::x509::Fields;
use crate::tls::options::Version;
use crate::tls::session::{Details, NotTls, Session};
use crate::values::printable;

/// More than a record adds to its plaintext.
const RECORD_OVERHEAD: usize = 64;

thread_local! {
    // This interface tells these only to the config's resolvers and verifiers, which all connections share.
    // rustls calls them from inside `process`.
    pub static REQUESTED_NAME: Cell<Option<Box<str>>> = const { Cell::new(None) };
    pub static IS_CERTIFICATE_REQUESTED: Cell<bool> = const { Cell::new(false) };
    pub static DISTRUST: Cell<Option<Error>> = const { Cell::new(None) };
}

/// What differs between a client and a server.
pub trait Side: Send {
    type Data;
    const IS_SERVER: bool;

    fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;

    fn state(&self) -> &CommonState;

    /// A resumed session's certificate has expired since it was verified. Returns whether that is accepted.
    fn note_expired(&self) -> bool;
}

pub struct Connection<S> {
    side: S,
    details: Details,
    has_input: bool,
    is_established: bool,
    has_peer_closed: bool,
    awaits_verdict: bool,
    /// A server's session tickets wait for its next output. A client that only writes would close with
    /// them unread, and its kernel would then discard what it has yet to send.
    tickets: Vec<u8>,
}

impl<S: Side + 'static> Connection<S> {
    pub fn start(side: Result<S, Error>) -> io::Result<Box<dyn Session>> {
        Ok(Box::new(Self {
            side: side.map_err(explain)?,
            details: Details {
                version: Version::V1_2,
                sni: None,
                alpn: None,
                subject: None,
                distrust: None,
            },
            has_input: false,
            is_established: false,
            has_peer_closed: false,
            awaits_verdict: false,
            tickets: Vec::new(),
        }))
    }
}

impl<S: Side> Connection<S> {
    fn process(
        &mut self,
        input: &mut [u8],
        plaintext: &mut dyn FnMut(&[u8]),
        out: &mut Vec<u8>,
    ) -> Result<usize, Error> {
        let mut consumed = 0;
        loop {
            let UnbufferedStatus { discard, state } = self.side.process(&mut input[consumed..]);
            consumed += discard;
            match state? {
                ConnectionState::ReadTraffic(mut traffic) => {
                    while let Some(record) = traffic.next_record() {
                        plaintext(record?.payload);
                    }
                }
                ConnectionState::EncodeTlsData(mut data) => {
                    out.append(&mut std::mem::take(&mut self.tickets));
                    append(out, 0, |room| data.encode(room).map_err(Shortfall::from))?;
                }
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::PeerClosed => self.has_peer_closed = true,
                _ => return Ok(consumed),
            }
        }
    }

    /// Follows a call of `process` during the handshake. What it sent starts at `start` in `out`.
    fn follow_handshake(&mut self, out: &mut Vec<u8>, start: usize) -> Result<(), Error> {
        let state = self.side.state();
        if state.is_handshaking() {
            return Ok(());
        }
        let own = state.peer_certificates().and_then(<[_]>::first).map(|der| Fields::of(der));
        if let (Some(Ok(own)), Some(HandshakeKind::Resumed)) = (&own, state.handshake_kind())
            && let Err(error) = own.check_validity(UnixTime::now())
            && !self.side.note_expired()
        {
            out.truncate(start);
            return Err(error);
        }
        let is_1_3 = state.protocol_version() == Some(ProtocolVersion::TLSv1_3);
        self.details.version = if is_1_3 { Version::V1_3 } else { Version::V1_2 };
        self.details.alpn = state.alpn_protocol().map(|name| printable(name, name.len()).into());
        self.details.subject =
            own.filter(|_| S::IS_SERVER).and_then(|own| Some(own.ok()?.subject().into()));
        self.awaits_verdict &= is_1_3;
        self.is_established = true;
        if S::IS_SERVER && is_1_3 {
            self.tickets = out.split_off(start);
        }
        Ok(())
    }

    fn receive(
        &mut self,
        input: &mut [u8],
        plaintext: &mut dyn FnMut(&[u8]),
        out: &mut Vec<u8>,
    ) -> Result<usize, Error> {
        let start = out.len();
        let outcome = self.process(input, plaintext, out);
        if self.is_established {
            self.awaits_verdict &= !matches!(outcome, Ok(1..));
            return outcome;
        }
        self.details.sni = REQUESTED_NAME.take().or(self.details.sni.take());
        self.details.distrust = self
            .details
            .distrust
            .take()
            .or(DISTRUST.take().map(|it| explain(it).to_string().into()));
        self.awaits_verdict |= IS_CERTIFICATE_REQUESTED.take();
        // The fault may be in a later record, and then the plaintext before it is sound.
        self.follow_handshake(out, start).and(outcome)
    }

    /// Takes the alert that an error has left. It asks for no more, since rustls would look for the input.
    fn take_alert(&mut self, out: &mut Vec<u8>) {
        while self.side.state().wants_write()
            && let Ok(ConnectionState::EncodeTlsData(mut data)) = self.side.process(&mut []).state
        {
            out.append(&mut std::mem::take(&mut self.tickets));
            // The connection is failing either way.
            let _ = append(out, 0, |room| data.encode(room).map_err(Shortfall::from));
        }
    }

    fn write(
        &mut self,
        held: &mut [u8],
        out: &mut Vec<u8>,
        expected: usize,
        mut write: impl FnMut(&mut WriteTraffic<'_, S::Data>, &mut [u8]) -> Result<usize, EncryptError>,
    ) -> io::Result<()> {
        let ConnectionState::WriteTraffic(mut traffic) =
            self.side.process(held).state.map_err(explain)?
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        out.append(&mut std::mem::take(&mut self.tickets));
        append(out, expected, |room| write(&mut traffic, room).map_err(Shortfall::from))
            .map_err(explain)
    }
}

impl<S: Side> Session for Connection<S> {
    fn decrypt(
        &mut self,
        input: &mut [u8],
        plaintext: &mut dyn FnMut(&[u8]),
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        if let Some(&first) = input.first()
            && !std::mem::replace(&mut self.has_input, true)
            && !matches!(first.into(), ContentType::Handshake | ContentType::Alert)
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, NotTls));
        }
        // This runs outside any handler, where a panic would end the whole loop.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.receive(input, plaintext, out).inspect_err(|_| self.take_alert(out))
        }));
        outcome.map_err(|_| io::Error::other("the TLS library panicked"))?.map_err(explain)
    }

    fn encrypt(&mut self, held: &mut [u8], plaintext: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        let expected = plaintext.len() + RECORD_OVERHEAD;
        self.write(held, out, expected, |traffic, room| traffic.encrypt(plaintext, room))
    }

    fn close(&mut self, held: &mut [u8], out: &mut Vec<u8>) -> io::Result<()> {
        self.write(held, out, RECORD_OVERHEAD, |traffic, room| traffic.queue_close_notify(room))
    }

    fn details(&self) -> Option<&Details> {
        self.is_established.then_some(&self.details)
    }

    fn has_peer_closed(&self) -> bool {
        self.has_peer_closed
    }

    fn awaits_verdict(&self) -> bool {
        self.is_established && self.awaits_verdict
    }
}

/// The room that a write needs, or `None` if it cannot be made at all.
struct Shortfall(Option<usize>);

impl From<EncodeError> for Shortfall {
    fn from(error: EncodeError) -> Self {
        match error {
            EncodeError::InsufficientSize(InsufficientSizeError { required_size }) => {
                Self(Some(required_size))
            }
            EncodeError::AlreadyEncoded => Self(None),
        }
    }
}

impl From<EncryptError> for Shortfall {
    fn from(error: EncryptError) -> Self {
        match error {
            EncryptError::InsufficientSize(InsufficientSizeError { required_size }) => {
                Self(Some(required_size))
            }
            EncryptError::EncryptExhausted => Self(None),
        }
    }
}

/// Lets `write` add to `out`, with more room than `room` if it asks for that.
fn append(
    out: &mut Vec<u8>,
    mut room: usize,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, Shortfall>,
) -> Result<(), Error> {
    let start = out.len();
    loop {
        out.resize(start + room, 0);
        let outcome = write(&mut out[start..]);
        out.truncate(start + outcome.as_ref().map_or(0, |&written| written));
        match outcome {
            Ok(_) => return Ok(()),
            Err(Shortfall(Some(needed))) if needed > room => room = needed,
            Err(_) => return Err(Error::EncryptError),
        }
    }
}
