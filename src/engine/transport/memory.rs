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
    /// The peer does not read.
    pub stalled: bool,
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
        if self.stalled {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let write: Vec<u8> = parts.iter().flat_map(|part| part.iter().copied()).collect();
        let length = write.len();
        self.writes.push(write);
        Ok(length)
    }
}
