//! What lies under a channel, and the choice of code for each kind.

mod acceptor;
mod datagram;
mod eviction;
mod local;
mod memory;
mod sessions;
mod splice;
mod stdio;
mod stream;
mod sys;

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use mio::Interest;
use mio::unix::SourceFd;
use socket2::Socket;

pub(super) use acceptor::{Acceptor, ReservedFd};
pub use datagram::MAX_DATAGRAM;
pub use local::LocalPort;
pub(super) use local::ResetFlag;
pub(super) use memory::Memory;
pub(super) use sessions::{Session, SessionTable};
pub(super) use splice::{Pipe, PipePool};
pub use stdio::bridge_stdio;
pub(super) use stream::Stream;
pub(super) use sys::{DatagramBatch, DatagramInfo};
pub use sys::{kernel_drops, release_free_memory};

use super::channel::addresses::canonical;
use super::channel::state::{Flags, Input, Phase};
use super::channel::{Channel, ChannelId};
use super::event_loop::EventLoop;
use super::pipeline::message::Message;
use super::server_bootstrap::ServerBootstrap;

pub(super) enum Transport {
    Stream(Stream),
    /// A connected UDP socket.
    Datagram(Socket),
    /// One client of a [`SessionTable`].
    Session(Box<Session>),
    MemoryDatagram(Rc<RefCell<Memory>>),
    Acceptor(Box<Acceptor>),
    Sessions(Box<SessionTable>),
}

impl Transport {
    pub fn is_datagram(&self) -> bool {
        !matches!(self, Self::Stream(_) | Self::Acceptor(_))
    }

    pub fn is_listening(&self) -> bool {
        matches!(self, Self::Acceptor(_) | Self::Sessions(_))
    }

    pub fn bootstrap_mut(&mut self) -> Option<&mut ServerBootstrap> {
        match self {
            Self::Acceptor(acceptor) => Some(&mut acceptor.bootstrap),
            Self::Sessions(table) => Some(&mut table.bootstrap),
            _ => None,
        }
    }

    pub fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Stream(stream) => stream.socket(),
            Self::Datagram(socket) => Some(socket),
            Self::Acceptor(acceptor) => Some(acceptor.socket()),
            Self::Sessions(table) => Some(&table.socket),
            Self::Session(_) | Self::MemoryDatagram(_) => None,
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        match self {
            Self::Session(session) => Some(session.local),
            _ => self.socket()?.local_addr().ok()?.as_socket(),
        }
        .map(canonical)
    }

    pub fn take_error(&self) -> Option<io::Error> {
        self.socket()?.take_error().unwrap_or_else(Some)
    }

    fn is_reset_locally(&self) -> bool {
        matches!(self, Self::Stream(Stream::Local(_, reset)) if reset.is_raised())
    }

    /// Output that a TCP peer has not acknowledged. Other transports lose nothing by closing.
    pub fn unacknowledged(&self) -> usize {
        match self {
            Self::Stream(Stream::Tcp(socket)) => sys::unacknowledged(socket),
            _ => 0,
        }
    }

    /// Input that waits in the kernel.
    pub fn unread(&self) -> usize {
        match self {
            Self::Stream(Stream::Memory(memory)) => memory.borrow().input.len(),
            _ => self.socket().map_or(0, sys::unread),
        }
    }

    fn registration(&self) -> Option<(RawFd, Interest)> {
        let interest = match self {
            Self::Stream(_) => Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY,
            // A UDP socket would report itself writable after every datagram.
            _ => Interest::READABLE,
        };
        Some((self.socket()?.as_raw_fd(), interest))
    }
}

impl Channel {
    #[inline]
    pub(super) fn wants_input(&self) -> bool {
        self.flags.contains(Flags::READABLE)
            && self.lifecycle.input() != Input::Ended
            && self.lifecycle.phase() != Phase::Releasing
            && self.paused.is_empty()
    }
}

impl EventLoop {
    /// Adds a channel to the loop. It is registered once, for life.
    pub(super) fn register(&mut self, channel: Channel) -> io::Result<ChannelId> {
        let registration = channel.transport.registration();
        let id = self.channels.insert(channel);
        match registration {
            Some((fd, interest)) => {
                if let Err(error) =
                    self.poll.registry().register(&mut SourceFd(&fd), id.token(), interest)
                {
                    self.channels.remove(id);
                    return Err(error);
                }
            }
            None => self.enter_session(id),
        }
        Ok(id)
    }

    #[inline]
    pub(super) fn note_readiness(&mut self, event: &mio::event::Event) {
        let Some((id, channel)) = self.channels.by_token(event.token()) else { return };
        let is_exceptional = event.is_read_closed() || event.is_error() || event.is_priority();
        if is_exceptional {
            channel.flags |= Flags::READABLE;
            channel.flags.set(
                Flags::HUNG_UP,
                event.is_read_closed() || channel.flags.contains(Flags::HUNG_UP),
            );
            if event.is_error() || channel.transport.is_reset_locally() {
                channel.flags |= Flags::ERROR_PENDING;
            }
            if event.is_priority() && !channel.flags.contains(Flags::SAW_URGENT) {
                channel.flags |= Flags::SAW_URGENT;
                tracing::warn!(peer = %channel.peer(), "TCP urgent bytes are not part of the stream, and are not passed on");
            }
        } else if event.is_readable() {
            channel.flags |= Flags::READABLE;
        }
        let unblocked = (event.is_writable() || event.is_write_closed())
            && !channel.flags.contains(Flags::WRITABLE);
        if unblocked {
            channel.flags |= Flags::WRITABLE;
        }
        let connecting = channel.lifecycle.phase() == Phase::Connecting;
        if is_exceptional || connecting || channel.wants_input() {
            self.make_ready(id);
        }
        if unblocked && !connecting {
            self.mark_dirty(id);
        }
    }

    /// Gives a ready channel its share of the turn.
    #[inline]
    pub(super) fn serve(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        if channel.lifecycle.phase() == Phase::Releasing {
            return;
        }
        match channel.transport {
            Transport::Stream(_) if channel.lifecycle.phase() == Phase::Connecting => {
                self.check_connect(id)
            }
            Transport::Stream(_) => self.read_stream(id),
            Transport::Datagram(_) | Transport::Sessions(_) => self.read_datagrams(id),
            Transport::Acceptor(_) => self.accept(id),
            Transport::Session(_) | Transport::MemoryDatagram(_) => {}
        }
    }

    /// Queues output, past every handler.
    #[inline]
    pub fn write_at_head(&mut self, id: ChannelId, message: Message<'_>) {
        let Some(channel) = self.channels.get(id) else { return };
        match message {
            _ if !channel.accepts_writes() => self.count_lost(id, message.payload_len()),
            Message::Bytes(bytes) if channel.is_datagram() => self.queue_datagram(id, bytes),
            Message::Frames(frames) if channel.is_datagram() => {
                frames.payloads().for_each(|payload| self.queue_datagram(id, payload));
            }
            Message::Bytes(bytes) => self.queue_bytes(id, bytes),
            Message::Frames(frames) => frames.wire_runs().for_each(|run| self.queue_bytes(id, run)),
        }
    }

    /// Writes a dirty channel, and moves on a close that waits for its output.
    #[inline]
    pub(super) fn write_out(&mut self, id: ChannelId) {
        let channel = &self.channels[id];
        if matches!(channel.lifecycle.phase(), Phase::Connecting | Phase::Releasing) {
            return;
        }
        if let Transport::Stream(_) = channel.transport {
            return self.write_stream(id);
        }
        self.send_datagrams(id);
        let channel = &self.channels[id];
        if channel.is_closing() {
            if channel.outbox.is_none() { self.release_soon(id) } else { self.watch_progress(id) }
        }
    }

    pub(super) fn detach_transport(&mut self, id: ChannelId, abrupt: bool) {
        let transport = &self.channels[id].transport;
        match transport {
            // The close that follows reports nothing either way.
            Transport::Stream(Stream::Tcp(socket)) if abrupt => {
                drop(socket.set_linger(Some(Duration::ZERO)))
            }
            Transport::Stream(Stream::Local(_, reset)) if abrupt => reset.raise(),
            Transport::Session(_) => self.leave_session(id),
            Transport::Datagram(_) => self.collect_kernel_drops(id),
            // Others hold these sockets too, so closing ours would not take them out of epoll.
            Transport::Acceptor(_) | Transport::Sessions(_) => {
                if let Some((fd, _)) = transport.registration() {
                    let _ = self.poll.registry().deregister(&mut SourceFd(&fd));
                }
            }
            _ => {}
        }
    }
}
