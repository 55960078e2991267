//! What the rest of the daemon needs of TLS.

use std::io;

use super::options::Version;
use crate::values::Host;

/// The most that one record carries.
pub const LONGEST_PLAINTEXT: usize = 1 << 14;

pub trait Acceptor: Send + Sync {
    fn accept(&self) -> io::Result<Box<dyn Session>>;
}

pub trait Connector: Send + Sync {
    /// The server must prove to be `host`, unless the options name another.
    fn connect(&self, host: Option<&Host>) -> io::Result<Box<dyn Session>>;
}

/// One connection's TLS. Each method appends what must be sent to `out`, and none may be called
/// after an error. `held` is the input that the last [`Self::decrypt`] did not consume.
pub trait Session: Send {
    /// Takes the whole records at the front of `input`, and returns their length. It may change the
    /// rest, which must start the next call's input. A peer's fault has the kind `InvalidData`.
    fn decrypt(
        &mut self,
        input: &mut [u8],
        plaintext: &mut dyn FnMut(&[u8]),
        out: &mut Vec<u8>,
    ) -> io::Result<usize>;

    fn encrypt(&mut self, held: &mut [u8], plaintext: &[u8], out: &mut Vec<u8>) -> io::Result<()>;

    /// Ends the output with `close_notify`.
    fn close(&mut self, held: &mut [u8], out: &mut Vec<u8>) -> io::Result<()>;

    /// `None` until the handshake has finished.
    fn details(&self) -> Option<&Details>;

    fn has_peer_closed(&self) -> bool;

    /// Whether a server has asked for our certificate and has sent nothing since. In TLS 1.3 the
    /// client's handshake ends before the server has looked at it.
    fn awaits_verdict(&self) -> bool;
}

/// What a handshake has settled. All of it is printable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Details {
    pub version: Version,
    /// The name that a client has asked for, in lower case.
    pub sni: Option<Box<str>>,
    pub alpn: Option<Box<str>>,
    /// That of a client's certificate.
    pub subject: Option<Box<str>>,
    /// With `defers_distrust`: why the server must not be told anything.
    pub distrust: Option<Box<str>>,
}

/// The cause of a handshake's error, if the peer's first byte can start no record.
#[derive(Debug, thiserror::Error)]
#[error("what it sent is not TLS")]
pub struct NotTls;
