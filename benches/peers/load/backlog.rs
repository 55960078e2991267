//! A fixed number of lines, all sent before their backend listens.

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use mio::Poll;

use super::backends::Backends;
use super::connection::Connection;
use super::{GRACE, Run};
use crate::Result;

const LINE_LENGTH: usize = 100;
const PRIORITY: &str = "<6>";
const DIGITS: usize = 6;

pub struct Backlog {
    lines: Vec<u8>,
    /// It stays open, so that the server has no reason to hurry.
    _sender: Connection,
}

/// A backend that has received every line.
pub struct Drained {
    /// How many arrivals were of a line that had arrived before.
    pub repeats: usize,
    /// A server that lost its connection might send unacknowledged lines again.
    _backend: Backends<Vec<u8>>,
}

impl Backlog {
    pub const LINES: usize = 300_000;

    pub fn send(server: SocketAddr) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut lines = Vec::with_capacity(Self::LINES * LINE_LENGTH);
        for number in 0..Self::LINES {
            write!(lines, "{PRIORITY}{number:0DIGITS$}: ")?;
            lines.resize_with((number + 1) * LINE_LENGTH - 1, || random.lowercase() as u8);
            lines.push(b'\n');
        }
        let mut sender = Connection::dial(server, false)?;
        sender.socket.set_write_timeout(Some(GRACE))?;
        sender.write_all(&lines).map_err(|error| format!("not all lines were taken: {error}"))?;
        Ok(Self { lines, _sender: sender })
    }

    /// Starts the backend, and waits until each line has arrived whole, in any order.
    pub fn drain(&self, address: SocketAddr) -> Result<Drained> {
        let mut poll = Poll::new()?;
        let mut backend = Backends::<Vec<u8>>::bind(&[address], poll.registry())?;
        let (mut has_arrived, mut missing, mut repeats) =
            (vec![false; Self::LINES], Self::LINES, 0);
        let mut run = Run::start(Duration::ZERO);
        while missing > 0 {
            run.poll(&mut poll, true).map_err(|error| format!("{error}: {missing} lines"))?;
            for event in &run.events {
                backend.serve(event, poll.registry(), |connection, bytes| {
                    let unchecked = &mut connection.state;
                    unchecked.extend_from_slice(bytes);
                    for line in unchecked.chunks_exact(LINE_LENGTH) {
                        match std::mem::replace(&mut has_arrived[self.number_of(line)?], true) {
                            true => repeats += 1,
                            false => missing -= 1,
                        }
                    }
                    unchecked.drain(..unchecked.len() - unchecked.len() % LINE_LENGTH);
                    Ok(())
                })?;
            }
        }
        Ok(Drained { repeats, _backend: backend })
    }

    fn number_of(&self, line: &[u8]) -> Result<usize> {
        let digits = str::from_utf8(&line[PRIORITY.len()..][..DIGITS]).ok();
        let was_sent = |&number: &usize| self.lines.chunks(LINE_LENGTH).nth(number) == Some(line);
        let number = digits.and_then(|digits| digits.parse().ok()).filter(was_sent);
        number.ok_or_else(|| {
            format!("a line differs from all that were sent: {}", line.escape_ascii()).into()
        })
    }
}
