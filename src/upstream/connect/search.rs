//! Finds a server for one client: chooses one, and tries the next when a connect fails.

use std::io;
use std::sync::Arc;

use super::dial::{ConnectHandle, Dial, Dialled, is_shortage};
use super::proxy_header::Client;
use crate::engine::{Addresses, ChannelId, CloseMode, EventLoop, Pipeline};
use crate::stats::CloseReason;
use crate::upstream::balancer::Readiness;
use crate::upstream::frame_encoder::FrameEncoder;
use crate::upstream::hashing::{KeyHash, client_slot};
use crate::upstream::monitor::report_failure;
use crate::upstream::options::OnDown;
use crate::upstream::pool::Pool;
use crate::upstream::server::Server;
use crate::upstream::server_list::{HealthSnapshot, ServerList, ServerProtocol};

/// A connection to the server that was chosen. It has no handlers until it is started.
pub struct Connection {
    pub server: Arc<Server>,
    server_list: Arc<ServerList>,
    dialled: Dialled,
}

impl Connection {
    pub fn id(&self) -> ChannelId {
        self.dialled.id
    }

    /// The upstream's own handlers, or else the inherited ones.
    pub fn pipeline(&self, inherited: &ServerProtocol) -> Pipeline {
        let mut pipeline = Pipeline::default();
        (self.server_list.protocol_or(inherited).handlers)(
            &mut pipeline,
            self.server.address.is_datagram(),
        );
        pipeline
    }

    pub fn has_ack_timeout(&self) -> bool {
        self.server_list.options.socket.ack_timeout.is_some_and(|timeout| timeout.0.is_some())
    }

    pub fn encoder(&self, inherited: &ServerProtocol) -> FrameEncoder {
        FrameEncoder::new(&self.server_list, inherited)
    }

    pub fn start(&self, event_loop: &mut EventLoop, pipeline: Pipeline) {
        self.dialled.start(event_loop, pipeline);
    }
}

type Callback = Box<dyn FnOnce(&mut EventLoop, io::Result<Connection>)>;

struct Search {
    pool: Arc<Pool>,
    client: Client,
    /// Sorted by address in memory.
    tried: Vec<Arc<Server>>,
    handle: ConnectHandle,
    callback: Callback,
}

/// Connects on behalf of the channel `client`. `callback` is called later, with no handler on the stack.
pub fn connect(
    event_loop: &mut EventLoop,
    pool: &Arc<Pool>,
    client: ChannelId,
    callback: impl FnOnce(&mut EventLoop, io::Result<Connection>) + 'static,
) -> ConnectHandle {
    let handle = ConnectHandle::default();
    let Some(channel) = event_loop.channel(client) else { return handle };
    let options = &pool.snapshot.load().server_list.options;
    // The local address costs a system call, so it is looked up only for servers that will be told.
    let is_told = options.send_proxy.is_some()
        || options.servers.iter().any(|server| server.address.is_local());
    let addresses = if is_told {
        channel.addresses()
    } else {
        Addresses { peer: channel.peer().0, local: None }
    };
    let search = Search {
        pool: pool.clone(),
        client: Client { addresses, is_datagram: channel.is_datagram() },
        tried: Vec::new(),
        handle: handle.clone(),
        callback: Box::new(callback),
    };
    Box::new(search).try_next(event_loop, io::ErrorKind::NotConnected.into());
    handle
}

impl Search {
    fn try_next(self: Box<Self>, event_loop: &mut EventLoop, last_error: io::Error) {
        let snapshot = self.pool.snapshot.load();
        let hash = || client_slot(self.client.addresses.peer.map(|peer| peer.ip())).into();
        let Some(member) = choose(&self.pool, &snapshot, &self.tried, hash) else {
            return event_loop.defer(|event_loop| (self.callback)(event_loop, Err(last_error)));
        };
        let server_list = snapshot.server_list.clone();
        let (pool, handle, client) = (self.pool.clone(), self.handle.clone(), Some(self.client));
        Dial {
            pool,
            server_list: server_list.clone(),
            member,
            bootstrap: None,
            client,
            handle,
            is_stream_to_udp: false,
        }
        .start(event_loop, move |event_loop, outcome| {
            self.dialled(event_loop, server_list, member, outcome)
        });
    }

    fn dialled(
        mut self: Box<Self>,
        event_loop: &mut EventLoop,
        server_list: Arc<ServerList>,
        member: usize,
        outcome: io::Result<Dialled>,
    ) {
        let server = server_list.members[member].server.clone();
        let closes = server_list.options.on_down == OnDown::Close;
        if outcome.is_ok() {
            self.pool.note_connected(&server);
            if closes {
                self.pool.follow_last_resort(&server_list.members[member]);
            }
        }
        // Traffic left this server during the connect, which closed its connections. That is not the
        // server's failure. The search starts again, since servers that it tried may be back now.
        if closes && self.pool.snapshot.load().is_replaced(&server) {
            if let Ok(dialled) = outcome {
                event_loop.close(dialled.id, CloseReason::ServerDown, CloseMode::Immediate);
            }
            self.tried.clear();
            return self.try_next(event_loop, io::Error::other("the server no longer serves"));
        }
        let error = match outcome {
            Ok(dialled) => {
                return (self.callback)(
                    event_loop,
                    Ok(Connection { server, server_list, dialled }),
                );
            }
            Err(error) if is_shortage(&error) => return (self.callback)(event_loop, Err(error)),
            Err(error) => {
                report_failure(event_loop, &self.pool, &server, &error);
                error
            }
        };
        let error = io::Error::new(error.kind(), format!("{}: {error}", server.identity()));
        let place = self.tried.partition_point(|other| Arc::as_ptr(other) < Arc::as_ptr(&server));
        self.tried.insert(place, server);
        self.try_next(event_loop, error);
    }
}

/// The member that a connection goes to next.
fn choose(
    pool: &Pool,
    snapshot: &HealthSnapshot,
    tried: &[Arc<Server>],
    hash: impl FnOnce() -> KeyHash,
) -> Option<usize> {
    let members = &snapshot.server_list.members;
    let is_untried = |&index: &usize| {
        tried.binary_search_by_key(&Arc::as_ptr(&members[index].server), Arc::as_ptr).is_err()
    };
    if snapshot.is_all_down() {
        // Try every server anyway, starting with the primaries or backups that had traffic last.
        return (0..members.len())
            .filter(is_untried)
            .min_by_key(|&index| members[index].backup != snapshot.on_backups);
    }
    // A retry takes no turn, or it would shift the shares of the servers that work.
    let turn = if tried.is_empty() { pool.take_turn() } else { pool.next_turn() };
    snapshot.balancer.pick(
        &mut snapshot.balancer.cursor_at(turn),
        hash,
        |index| if is_untried(&index) { Readiness::Ready } else { Readiness::Skip },
        |index| members[index].server.group.size(),
    )
}
