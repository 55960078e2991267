//! Accepting streams.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mio::Registry;
use nix::sys::resource::{Resource, getrlimit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

use super::Transport;
use crate::engine::channel::ChannelId;
use crate::engine::channel::addresses::{Addresses, canonical};
use crate::engine::channel::flow::Pause;
use crate::engine::channel::group::Membership;
use crate::engine::channel::state::Flags;
use crate::engine::event_loop::EventLoop;
use crate::engine::server_bootstrap::{Accepted, Bound, Connection, ServerBootstrap};
use crate::engine::server_channel;

const ACCEPTS_A_TURN: usize = 64;
const RETRY: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(30);
/// Descriptors count as scarce once an accepted one is this near the limit, since the kernel
/// assigns the lowest free number.
const SCARCE_WITHIN: u64 = 1024;

/// It is never cleared, because a low descriptor afterwards only means that some connection has
/// just closed.
static DESCRIPTORS_ARE_SCARCE: AtomicBool = AtomicBool::new(false);

/// A descriptor reserved for a client's server until its pipeline starts. Without it, clients could
/// take every descriptor, and none of them could be forwarded.
pub(in crate::engine) type ReservedFd = Option<Registry>;

pub(in crate::engine) struct Acceptor {
    pub bound: Bound,
    pub bootstrap: ServerBootstrap,
    scarce_from: u64,
    last_warned: Option<Instant>,
}

impl Acceptor {
    pub fn new(bound: Bound, bootstrap: ServerBootstrap) -> io::Result<Self> {
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(Self {
            bound,
            bootstrap,
            scarce_from: limit.saturating_sub(SCARCE_WITHIN),
            last_warned: None,
        })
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
        let mut asked = [PollFd::new(self.socket(), PollFlags::IN)];
        matches!(self.bound, Bound::Local(_))
            || poll(&mut asked, Some(&Timespec::default())) != Ok(0)
    }

    fn accept(&self, registry: &Registry) -> io::Result<(Connection, Addresses)> {
        if let Bound::Local(port) = &self.bound {
            let (socket, reset, addresses) = port.accept()?;
            return Ok((Connection::Local(socket, reset), addresses));
        }
        let is_scarce = DESCRIPTORS_ARE_SCARCE.load(Relaxed);
        let reserved_fd = is_scarce.then(|| registry.try_clone()).transpose()?;
        let (socket, peer) = self.socket().accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        if !is_scarce && socket.as_raw_fd() as u64 >= self.scarce_from {
            DESCRIPTORS_ARE_SCARCE.store(true, Relaxed);
        }
        let addresses = Addresses { peer: peer.as_socket().map(canonical), local: None };
        if let Bound::Tcp(_) = self.bound {
            return Ok((Connection::Tcp(socket, reserved_fd), addresses));
        }
        // Unlike TCP sockets, these do not inherit their listener's buffer sizes.
        self.bootstrap.unix_options.apply_buffers(&socket)?;
        Ok((Connection::Unix(socket, reserved_fd), addresses))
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
