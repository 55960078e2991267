//! The stand-in for a socket under an embedded channel.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::rc::Rc;

/// The channel and its test each hold one.
pub(in crate::engine) type SharedMemory = Rc<RefCell<Memory>>;

#[derive(Default)]
pub(in crate::engine) struct Memory {
    pub input: VecDeque<u8>,
    pub input_ended: bool,
    pub writes: Vec<Vec<u8>>,
    /// How much more the peer takes, if that is limited.
    pub room: Option<usize>,
}

impl Memory {
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.input.is_empty() && !self.input_ended {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.input.make_contiguous();
        self.input.read(buffer)
    }

    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.room == Some(0) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let bytes = parts.iter().flat_map(|part| part.iter().copied());
        let write: Vec<u8> = bytes.take(self.room.unwrap_or(usize::MAX)).collect();
        let length = write.len();
        self.room = self.room.map(|room| room - length);
        self.writes.push(write);
        Ok(length)
    }
}
