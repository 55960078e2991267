//! Accepting streams.

mod backlog;
mod reserve;

use std::io;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use socket2::{SockAddr, Socket};

pub(in crate::engine) use self::reserve::ReservedFd;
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

    fn accept(&self) -> io::Result<(Connection, Addresses)> {
        let needed = self.bootstrap.child_descriptors;
        let missing = match &self.bound {
            Bound::Local(port) if port.waiting() == 0 => 0,
            Bound::Local(port) => needed.saturating_sub(port.reserves()),
            _ => needed,
        };
        let mut reserved = ReservedFd::take(missing, self.socket())?;
        let mut client = if let Bound::Local(port) = &self.bound {
            port.accept()?
        } else {
            let (socket, peer) = self.socket().accept4(ACCEPT_FLAGS)?;
            reserved.note_accepted(&socket, needed, self.descriptor_limit);
            self.client(socket, &peer)
        };
        if let Connection::Unix(socket, _) = &client.0 {
            // Unlike TCP sockets, these do not inherit their listener's buffer sizes.
            self.bootstrap.unix_options.apply_buffers(socket)?;
        }
        if let Connection::Tcp(_, slot) | Connection::Unix(_, slot) | Connection::Local(.., slot) =
            &mut client.0
        {
            slot.add(reserved);
        }
        Ok(client)
    }

    fn client(&self, socket: Socket, peer: &SockAddr) -> (Connection, Addresses) {
        let wrap = if let Bound::Tcp(_) = self.bound { Connection::Tcp } else { Connection::Unix };
        (
            wrap(socket, ReservedFd::default()),
            Addresses { peer: peer.as_socket().map(canonical), local: None },
        )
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
        let Some(outcome) = ReservedFd::between_handovers(|| acceptor.accept()) else {
            return pause_for(event_loop, id, ReservedFd::RETRY);
        };
        match outcome {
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
    pause_for(event_loop, id, RETRY);
}

fn pause_for(event_loop: &mut EventLoop, id: ChannelId, delay: Duration) {
    event_loop.pause(id, Pause::CAPACITY);
    event_loop.schedule(delay, move |event_loop| event_loop.resume(id, Pause::CAPACITY));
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
