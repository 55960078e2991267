//! Listening: a builder for server channels, and the way from an accepted client to its own channel.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use socket2::Socket;

use super::bootstrap::StreamOptions;
use super::channel::addresses::{Addresses, Peer};
use super::channel::attributes::Attributes;
use super::channel::flow::Pause;
use super::channel::group::{Membership, Profile};
use super::channel::promise::Pending;
use super::channel::state::{CloseMode, Flags};
use super::channel::{Channel, ChannelId, Role};
use super::event_loop::EventLoop;
use super::group::{EventLoopGroup, LoopHandle};
use super::pipeline::{Initializer, Pipeline};
use super::transport::{
    Acceptor, LocalPort, ReservedFd, ResetFlag, Session, SessionTable, Stream, Transport,
};
use crate::stats::{CloseReason, Counters, Stat};

/// Something that is bound already. Binding can block, so it is done off the loops.
#[derive(Clone)]
pub enum Bound {
    Tcp(Arc<Socket>),
    Unix(Arc<Socket>),
    Udp(Arc<Socket>),
    Local(Arc<LocalPort>),
}

impl Bound {
    pub fn socket(&self) -> Option<&Arc<Socket>> {
        match self {
            Self::Tcp(socket) | Self::Unix(socket) | Self::Udp(socket) => Some(socket),
            Self::Local(_) => None,
        }
    }
}

/// A client on its way through the listening channel's pipeline.
pub struct Accepted {
    pub addresses: Addresses,
    /// They become the new channel's.
    pub attributes: Attributes,
    pub(super) connection: Connection,
    pub(super) membership: Membership,
}

pub(super) enum Connection {
    Tcp(Socket, ReservedFd),
    Unix(Socket, ReservedFd),
    Local(Socket, ResetFlag),
    Session(Box<Session>),
}

impl Accepted {
    pub(super) fn new(
        addresses: Addresses,
        connection: Connection,
        membership: Membership,
    ) -> Self {
        Self { addresses, attributes: Attributes::default(), connection, membership }
    }

    pub fn peer(&self) -> Peer {
        Peer(self.addresses.peer)
    }

    /// The name of the group that the client would join.
    pub fn listener(&self) -> &str {
        self.membership.profile().group.name()
    }

    pub fn counters(&self) -> &Counters {
        self.membership.profile().group.counters()
    }
}

#[derive(Clone)]
pub struct ServerBootstrap {
    workers: EventLoopGroup,
    pub(super) child_profile: Arc<Profile>,
    pub(super) max_children: usize,
    pub(super) evicts_sessions: bool,
    pub(super) unix_options: StreamOptions,
    parent: Initializer,
    child: Initializer,
}

impl ServerBootstrap {
    /// Streams are dealt to `workers` in turn. Datagram sessions stay on their socket's loop.
    pub fn new(workers: EventLoopGroup, child_profile: Arc<Profile>, child: Initializer) -> Self {
        let unix_options = StreamOptions::default();
        Self {
            workers,
            child_profile,
            max_children: usize::MAX,
            evicts_sessions: false,
            unix_options,
            parent: Arc::new(|_| ()),
            child,
        }
    }

    /// The handlers of the listening channel.
    pub fn parent(self, parent: Initializer) -> Self {
        Self { parent, ..self }
    }

    /// At the cap, streams wait in the kernel's backlog, and new datagram sessions are refused.
    pub fn max_children(self, max_children: usize) -> Self {
        Self { max_children, ..self }
    }

    /// Makes a new session at the cap take the place of a quiet one, for sessions that nothing replies to.
    pub fn evicts_sessions(self, evicts_sessions: bool) -> Self {
        Self { evicts_sessions, ..self }
    }

    /// For accepted Unix sockets. TCP sockets inherit their options from the bound socket, at no cost.
    pub fn child_options(self, unix_options: StreamOptions) -> Self {
        Self { unix_options, ..self }
    }

    pub fn bind(&self, boss: &LoopHandle, bound: Bound) -> Pending<io::Result<ChannelId>> {
        let bootstrap = self.clone();
        boss.submit(move |event_loop| bootstrap.listen(event_loop, bound))
    }

    /// Like [`Self::bind`], from the thread of the loop.
    pub fn listen(self, event_loop: &mut EventLoop, bound: Bound) -> io::Result<ChannelId> {
        let profile = Profile::standalone(self.child_profile.group.name());
        let pipeline = Pipeline::from_initializer(&self.parent);
        let transport = match bound {
            Bound::Udp(socket) => Transport::Sessions(Box::new(SessionTable::new(socket, self)?)),
            bound => Transport::Acceptor(Box::new(Acceptor::new(bound, self)?)),
        };
        let id = event_loop.register(Channel::new(
            Role::Listener,
            transport,
            Membership::new(&profile),
            event_loop.now(),
        ))?;
        event_loop.start(id, pipeline);
        Ok(id)
    }
}

impl EventLoop {
    /// Gives a listening channel new settings and handlers. Its children keep theirs.
    pub fn reconfigure(&mut self, id: ChannelId, bootstrap: ServerBootstrap) {
        let pipeline = Pipeline::from_initializer(&bootstrap.parent);
        let Some(current) =
            self.channels.get_mut(id).and_then(|channel| channel.transport.bootstrap_mut())
        else {
            return;
        };
        *current = bootstrap;
        self.drop_handlers(id);
        self.start(id, pipeline);
        self.resume(id, Pause::CAPACITY);
    }

    /// Takes in what the kernel holds for a listening channel, which closing its socket would destroy.
    /// Call it from a task, not from a handler.
    pub fn take_backlog(&mut self, id: ChannelId) {
        /// Enough turns' worth for a full backlog, and an end under a flood.
        const ROUNDS: usize = 256;
        for _ in 0..ROUNDS {
            let Some(channel) = self.channels.get_mut(id) else { return };
            channel.flags |= Flags::READABLE;
            self.serve(id);
            if self.channel(id).is_none_or(|channel| !channel.wants_input()) {
                return;
            }
        }
    }

    /// Closes a listening channel. Its streams stay, and its datagram sessions close with it.
    pub fn stop_listening(&mut self, id: ChannelId, reason: CloseReason) {
        self.close_sessions(id, reason);
        self.close(id, reason, CloseMode::Graceful);
    }

    /// Sends a new client through the listening channel's pipeline.
    pub(super) fn offer(&mut self, listener: ChannelId, client: Accepted) {
        if self.channels[listener]
            .pipeline
            .as_ref()
            .is_some_and(|pipeline| pipeline.inbound.is_empty())
        {
            self.admit(listener, client);
        } else {
            self.call_first(listener, |handler, ctx| handler.accepted(ctx, client));
        }
        self.run_deferred();
    }

    /// A client has passed the listening channel's pipeline.
    pub(super) fn admit(&mut self, listener: ChannelId, client: Accepted) {
        let Some(bootstrap) = self.channels[listener].transport.bootstrap_mut() else { return };
        let child = bootstrap.child.clone();
        let worker = (!matches!(client.connection, Connection::Session(_)))
            .then(|| bootstrap.workers.next().clone());
        let open_client = move |event_loop: &mut EventLoop| event_loop.open_client(client, &child);
        match worker {
            Some(worker) if !worker.is(self.handle()) => worker.execute(open_client),
            _ => self.defer(open_client),
        }
    }

    fn open_client(&mut self, client: Accepted, initializer: &Initializer) {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        let (transport, reserved_fd) = match client.connection {
            Connection::Tcp(socket, reserved_fd) => {
                (Transport::Stream(Stream::Tcp(socket)), reserved_fd)
            }
            Connection::Unix(socket, reserved_fd) => {
                (Transport::Stream(Stream::Unix(socket)), reserved_fd)
            }
            Connection::Local(socket, reset) => {
                (Transport::Stream(Stream::Local(socket, reset)), None)
            }
            Connection::Session(session) => (Transport::Session(session), None),
        };
        let mut channel = Channel::new(Role::Client, transport, client.membership, self.now());
        channel.serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        channel.set_addresses(client.addresses);
        if !client.attributes.is_empty() {
            *channel.attributes_mut() = client.attributes;
        }
        match self.register(channel) {
            Ok(id) => {
                self.channels[id].counters().add(Stat::Opened, 1);
                let pipeline = Pipeline::from_initializer(initializer);
                drop(reserved_fd);
                self.start_now(id, pipeline);
            }
            Err(error) => {
                tracing::error!(peer = %Peer(client.addresses.peer), %error, "cannot watch a new connection")
            }
        }
    }
}
