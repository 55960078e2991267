//! The kinds of stream socket, and their receive and send calls.

use std::io::{self, IoSlice};

use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Socket;

use super::local::ResetFlag;
#[cfg(test)]
use super::memory::SharedMemory;

pub(in crate::engine) enum Stream {
    Tcp(Socket),
    Unix(Socket),
    Local(Socket, ResetFlag),
    #[cfg(test)]
    Memory(SharedMemory),
}

/// `recv` and `send` bypass libc, because every message needs them, and in a threaded process libc
/// wraps each in atomic operations for thread cancellation.
impl Stream {
    pub fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Tcp(socket) | Self::Unix(socket) | Self::Local(socket, _) => Some(socket),
            #[cfg(test)]
            Self::Memory(_) => None,
        }
    }

    #[inline]
    pub(super) fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) | Self::Unix(socket) => {
                Ok(recv(socket, buffer, RecvFlags::empty())?.0)
            }
            Self::Local(socket, reset) => match recv(socket, buffer, RecvFlags::empty())?.0 {
                0 if reset.is_raised() => Err(io::ErrorKind::ConnectionReset.into()),
                read => Ok(read),
            },
            #[cfg(test)]
            Self::Memory(memory) => memory.borrow_mut().receive(buffer),
        }
    }

    #[inline]
    pub(super) fn send(&self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        let parts = [IoSlice::new(first), IoSlice::new(second)];
        match self {
            Self::Tcp(socket) | Self::Unix(socket) | Self::Local(socket, _)
                if second.is_empty() =>
            {
                Ok(send(socket, first, SendFlags::NOSIGNAL)?)
            }
            Self::Tcp(socket) | Self::Unix(socket) | Self::Local(socket, _) => {
                socket.send_vectored(&parts)
            }
            #[cfg(test)]
            Self::Memory(memory) => memory.borrow_mut().send(&parts),
        }
    }
}
