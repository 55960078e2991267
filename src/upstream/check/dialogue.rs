//! What the protocols of a check have in common.

use std::io;

use bytes::BytesMut;

use super::options::Role;
use crate::values::printable;

/// So much of a server's own words is shown.
const LONGEST_QUOTE: usize = 200;

/// How a check has ended, in plain words either way.
pub type Outcome = io::Result<String>;

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    /// It needs more of the reply.
    Waiting,
    /// The next step computes for too long to be taken on an event loop.
    Slow,
    /// What is to be sent goes out as it is, and the next step follows a TLS handshake.
    StartTls,
    Passed(String),
}

pub trait Dialogue: Send {
    /// Called once connected, and after each read. It may remove from `reply` what it has
    /// understood. What it adds to `out` is sent even if the check fails.
    fn advance(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress>;

    /// The server is not trusted, and must learn nothing. The check fails with `error`: now, or after
    /// the steps that the server needs to see.
    fn distrust(&mut self, error: io::Error) -> io::Result<()> {
        Err(error)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("role is {0}")]
struct WrongRole(Role);

pub fn is_wrong_role(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<WrongRole>())
}

pub fn judge_role(found: Role, wanted: Role) -> io::Result<Progress> {
    match found == wanted {
        true => Ok(Progress::Passed(format!("role is {found}"))),
        false => Err(io::Error::other(WrongRole(found))),
    }
}

/// A failure in the server's own words.
pub fn refusal(words: &[u8]) -> io::Error {
    io::Error::other(printable(words, LONGEST_QUOTE))
}

pub fn not_in(protocol: &str) -> io::Error {
    io::Error::other(format!("the reply is not {protocol}"))
}

pub fn no_tls() -> io::Error {
    io::Error::other("the server does not offer TLS")
}
