//! All that the sending side needs from its event loop. The simulation has another implementation,
//! with a fake clock and no sockets.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::batch::Batch;
use crate::engine::{AckState, Channel, ChannelId, Frames, FramingId};
use crate::stats::CloseReason;
use crate::upstream::connect::dial::ConnectHandle;
use crate::upstream::pool::Pool;
use crate::upstream::server::Server;
use crate::upstream::server_list::{Handlers, ServerList, ServerProtocol};
use crate::upstream::spool::Waker;

/// Names a sender on its loop.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SenderKey {
    pool: usize,
    inherited: Option<FramingId>,
}

impl SenderKey {
    pub fn new(pool: &Arc<Pool>, inherited: &ServerProtocol) -> Self {
        Self { pool: Arc::as_ptr(pool).addr(), inherited: inherited.framing() }
    }

    /// The keys of all the senders to one pool.
    pub(super) fn all_to(pool: &Arc<Pool>) -> Range<Self> {
        let first_of = |pool| Self { pool, inherited: None };
        first_of(Arc::as_ptr(pool).addr())..first_of(Arc::as_ptr(pool).addr() + 1)
    }
}

/// Never used twice, so that a late event cannot reach another link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(u64);

impl LinkId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// The state of a connection's output.
#[derive(Clone, Copy, Default)]
pub struct Output {
    /// The bytes that the kernel has taken since the connection opened.
    pub written: u64,
    /// The bytes that the kernel has yet to take.
    pub queued: usize,
    pub accepts_writes: bool,
}

/// How far a connection has got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The bytes that the kernel has taken.
    pub written: u64,
    /// The last of those, which the server has not acknowledged.
    pub unacknowledged: usize,
}

impl From<&Channel> for Progress {
    fn from(channel: &Channel) -> Self {
        Self { written: channel.totals().bytes_out, unacknowledged: channel.unacknowledged() }
    }
}

/// A connection that a sender wants. It is answered by `Sender::link_opened` or `Sender::link_lost`.
pub struct ConnectRequest<'a> {
    pub sender: SenderKey,
    pub link: LinkId,
    pub pool: &'a Arc<Pool>,
    pub server_list: &'a Arc<ServerList>,
    pub member: usize,
    pub handlers: &'a Handlers,
}

/// No method calls back into its caller: every result comes later.
pub trait Io {
    fn now(&self) -> Instant;

    /// Records that something now holds `after` bytes of `buffer_limit` where it held `before`.
    fn charge(&mut self, before: usize, after: usize);
    fn is_over_budget(&self) -> bool;
    fn is_within_half_budget(&self) -> bool;

    fn connect(&mut self, request: ConnectRequest<'_>) -> ConnectHandle;
    fn cancel_connect(&mut self, handle: &ConnectHandle);
    fn report_failure(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &std::io::Error);
    fn eject(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &std::io::Error);

    /// `None` once the connection has gone.
    fn output(&self, channel: ChannelId) -> Option<Output>;
    /// The part of [`Self::ack_state`] that takes only one system call.
    fn progress(&self, channel: ChannelId) -> Progress;
    /// This takes system calls. Connections other than TCP have nothing unacknowledged.
    fn ack_state(&self, channel: ChannelId) -> AckState;
    /// Stops the kernel from giving up on a silent peer, or lets it again.
    fn set_waits_for_ever(&mut self, channel: ChannelId, waits: bool);
    /// Gives the kernel as much as it takes now, and queues the rest.
    fn write(&mut self, channel: ChannelId, batch: &Batch);
    fn write_datagrams(&mut self, channel: ChannelId, datagrams: Frames<'_>);
    /// Closes in order, after what is queued has been written.
    fn close(&mut self, channel: ChannelId, reason: CloseReason);
    /// Like [`Self::close`], but it ends with a reset.
    fn close_as_cut(&mut self, channel: ChannelId, reason: CloseReason);
    /// Resets the connection, so that nothing more of it reaches the server.
    fn abort(&mut self, channel: ChannelId, reason: CloseReason);

    fn poll_soon(&mut self, sender: SenderKey);
    fn poll_at(&mut self, sender: SenderKey, deadline: Instant);
    /// For a poll that another thread asks for.
    fn waker(&self, sender: SenderKey) -> Waker;
    fn poll_when_flushed(&mut self, sender: SenderKey, channel: ChannelId);
    /// Tells a paused client to offer its frames to `sender` again.
    fn wake_client(&mut self, sender: SenderKey, client: ChannelId);
}
