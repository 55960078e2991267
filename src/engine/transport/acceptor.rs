//! Accepting streams.

mod backlog;

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mio::Registry;
use nix::sys::resource::{Resource, getrlimit};
use socket2::{SockAddr, Socket};

use super::Transport;
use crate::engine::channel::ChannelId;
use crate::engine::channel::addresses::{Addresses, canonical};
use crate::engine::channel::flow::Pause;
use crate::engine::channel::group::Membership;
use crate::engine::channel::state::{CloseMode, Flags};
use crate::engine::event_loop::EventLoop;
use crate::engine::server_bootstrap::{Accepted, Bound, Connection, ServerBootstrap};
use crate::engine::server_channel;
use crate::stats::CloseReason;

const ACCEPT_FLAGS: i32 = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
const ACCEPTS_A_TURN: usize = 64;
const RETRY: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(30);
/// Descriptors count as scarce once an accepted one is this near the limit, since the kernel
/// assigns the lowest free number.
const SCARCE_WITHIN: u64 = 1024;

/// It is never cleared, because a low descriptor afterwards only means that some connection has
/// just closed.
static DESCRIPTORS_ARE_SCARCE: AtomicBool = AtomicBool::new(false);

/// Descriptors reserved for a client's servers until its pipeline starts. Without them, clients could
/// take every descriptor, and none of them could be forwarded.
pub(in crate::engine) type ReservedFd = Vec<Registry>;

pub(in crate::engine) struct Acceptor {
    pub bound: Bound,
    pub bootstrap: ServerBootstrap,
    /// Set once it takes no new clients. It then closes after the last one that waits.
    closes_for: Option<CloseReason>,
    descriptor_limit: u64,
    last_warned: Option<Instant>,
}

impl Acceptor {
    pub fn new(bound: Bound, bootstrap: ServerBootstrap) -> io::Result<Self> {
        let (descriptor_limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(Self { bound, bootstrap, closes_for: None, descriptor_limit, last_warned: None })
    }

    pub fn socket(&self) -> &Socket {
        match &self.bound {
            Bound::Tcp(socket) | Bound::Unix(socket) | Bound::Udp(socket) => socket,
            Bound::Local(port) => port.wake_receiver(),
        }
    }

    /// Polls the socket. That is cheaper than a failed accept, which first allocates a socket and a
    /// file.
    fn has_clients(&self) -> bool {
        match &self.bound {
            Bound::Local(port) => port.waiting() > 0,
            bound => bound.has_backlog(),
        }
    }

    fn accept(&self, registry: &Registry) -> io::Result<(Connection, Addresses)> {
        let is_scarce = DESCRIPTORS_ARE_SCARCE.load(Relaxed);
        let is_empty = || matches!(&self.bound, Bound::Local(port) if port.waiting() == 0);
        let wanted = if is_scarce && !is_empty() { self.bootstrap.child_descriptors } else { 0 };
        let reserved = (0..wanted).map(|_| registry.try_clone()).collect::<io::Result<_>>()?;
        let mut client = if let Bound::Local(port) = &self.bound {
            port.accept()?
        } else {
            let (socket, peer) = self.socket().accept4(ACCEPT_FLAGS)?;
            if !is_scarce && socket.as_raw_fd() as u64 + SCARCE_WITHIN >= self.descriptor_limit {
                DESCRIPTORS_ARE_SCARCE.store(true, Relaxed);
            }
            self.client(socket, &peer)
        };
        if let Connection::Unix(socket, _) = &client.0 {
            // Unlike TCP sockets, these do not inherit their listener's buffer sizes.
            self.bootstrap.unix_options.apply_buffers(socket)?;
        }
        if let Connection::Tcp(_, slot) | Connection::Unix(_, slot) | Connection::Local(.., slot) =
            &mut client.0
        {
            *slot = reserved;
        }
        Ok(client)
    }

    fn client(&self, socket: Socket, peer: &SockAddr) -> (Connection, Addresses) {
        let wrap = if let Bound::Tcp(_) = self.bound { Connection::Tcp } else { Connection::Unix };
        (wrap(socket, Vec::new()), Addresses { peer: peer.as_socket().map(canonical), local: None })
    }
}

/// Accepts a batch of clients, and passes each through the listening channel's pipeline.
pub(super) fn accept(event_loop: &mut EventLoop, id: ChannelId) {
    for accepted in 0..ACCEPTS_A_TURN {
        let Some(channel) =
            event_loop.channel(id).filter(|channel| channel.wants_input() && !channel.is_closing())
        else {
            return;
        };
        let Transport::Acceptor(acceptor) = &channel.transport else { return };
        if let Some(reason) = acceptor.closes_for.filter(|_| !acceptor.has_clients()) {
            return event_loop.close(id, reason, CloseMode::Graceful);
        }
        if accepted > 0 && !acceptor.has_clients() {
            return event_loop.channels[id].flags -= Flags::READABLE;
        }
        let profile = &acceptor.bootstrap.child_profile;
        let join = || Membership::within(profile, acceptor.bootstrap.max_children);
        // Try again, because a member may have left between the first try and the request to be woken.
        let Some(membership) = join().or_else(|| {
            profile.group.wake_on_room(event_loop.handle().clone(), id);
            join()
        }) else {
            return event_loop.pause(id, Pause::CAPACITY);
        };
        match acceptor.accept(event_loop.poll.registry()) {
            Ok((connection, addresses)) => {
                server_channel::offer(
                    event_loop,
                    id,
                    Accepted::new(addresses, connection, membership),
                );
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return event_loop.channels[id].flags -= Flags::READABLE;
            }
            Err(error) if concerns_one_client(&error) => {}
            Err(error) => return retry_later(event_loop, id, &error),
        }
    }
    if let Some(channel) = event_loop.channels.get_mut(id) {
        channel.make_ready(&mut event_loop.core);
    }
}

/// Pauses the channel and retries on a timer, because no event reports that descriptors are free again.
fn retry_later(event_loop: &mut EventLoop, id: ChannelId, error: &io::Error) {
    let now = event_loop.now();
    if let Transport::Acceptor(acceptor) = &mut event_loop.channels[id].transport
        && acceptor.last_warned.is_none_or(|warned| now - warned >= WARN_EVERY)
    {
        acceptor.last_warned = Some(now);
        let listener = acceptor.bootstrap.child_profile.group.name();
        tracing::warn!(%listener, %error, "cannot accept; clients wait in the backlog");
    }
    event_loop.pause(id, Pause::CAPACITY);
    event_loop.schedule(RETRY, move |event_loop| event_loop.resume(id, Pause::CAPACITY));
}

/// Whether the error belongs to one new connection. Linux reports those from accept, and the next
/// accept is unaffected.
fn concerns_one_client(error: &io::Error) -> bool {
    use libc::*;
    matches!(
        error.raw_os_error(),
        Some(
            EINTR
                | ECONNABORTED
                | EPROTO
                | ENETDOWN
                | ENOPROTOOPT
                | EHOSTDOWN
                | ENONET
                | EHOSTUNREACH
                | ENETUNREACH
                | EOPNOTSUPP
                | ETIMEDOUT
        )
    )
}
