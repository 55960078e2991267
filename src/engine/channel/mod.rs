//! A channel's state.

pub(super) mod addresses;
pub(super) mod attributes;
pub(super) mod buffers;
pub(super) mod closing;
pub(super) mod deadline;
pub(super) mod flow;
pub(super) mod group;
pub(super) mod pacing;
pub(super) mod promise;
pub(super) mod table;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::addresses::{Addresses, Peer, canonical};
use self::attributes::Attributes;
use self::buffers::{Outbox, ReadSizer};
use self::closing::CloseMode;
use self::flow::Pause;
use self::group::{ChannelGroup, Membership, Profile};
use self::pacing::Pacer;
use self::promise::Promises;
use crate::engine::pipeline::Pipeline;
use crate::engine::timers::TimerId;
use crate::engine::transport::Transport;
use crate::stats::{CloseReason, Counters, Stat};

/// Names a channel on its loop. The generation keeps a stale id from reaching the slot's next user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelId {
    pub(super) slot: u32,
    pub(super) generation: u32,
}

impl ChannelId {
    /// An id that belongs to no loop, for tests of code that only passes ids around.
    #[cfg(test)]
    pub fn numbered(number: usize) -> Self {
        Self { slot: number as u32, generation: 0 }
    }

    #[cfg(test)]
    pub fn number(self) -> usize {
        self.slot as usize
    }

    pub(super) fn token(self) -> mio::Token {
        mio::Token(self.slot as usize)
    }
}

/// What is at the other end of a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A listener accepted it: a stream, or a datagram session.
    Client,
    /// The daemon dialled it.
    Server,
    /// It accepts clients.
    Listener,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub bytes_in: u64,
    /// Taken by the kernel.
    pub bytes_out: u64,
    pub frames_in: u64,
    pub frames_out: u64,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct State: u32 {
        /// Edges come once, so readiness is remembered until a call would block.
        const READABLE = 1;
        const WRITABLE = 1 << 1;
        /// The peer's FIN or reset has arrived, perhaps behind unread data.
        const HUNG_UP = 1 << 2;
        const ERROR_PENDING = 1 << 3;
        const SAW_URGENT = 1 << 4;
        const CONNECTING = 1 << 6;
        const INPUT_DONE = 1 << 7;
        /// FIN follows the queued output.
        const OUTPUT_ENDING = 1 << 8;
        const OUTPUT_DONE = 1 << 9;
        /// A write took the reset, so the end that a read will report is not a clean one.
        const WAS_RESET = 1 << 10;
        /// Handlers are done with it; the socket may still be flushing.
        const CLOSING = 1 << 11;
        const RELEASING = 1 << 12;
        const IN_DIRTY_LIST = 1 << 13;
        const IN_READY_LIST = 1 << 14;
        const ABOVE_WATER = 1 << 15;
        const EDIT_PENDING = 1 << 16;
        /// See [`Channel::mark_expendable`].
        const EXPENDABLE = 1 << 17;
        /// One side of a relayed connection, even while it has no partner.
        const RELAYED = 1 << 18;
    }
}

/// What few channels need, kept apart so that an idle connection stays small.
#[derive(Default)]
pub(super) struct Extras {
    pub local: Option<SocketAddr>,
    pub attributes: Attributes,
    pub promises: Promises,
    pub pacer: Option<Pacer>,
    /// Input that may still be read before the stream counts as ended.
    pub input_allowance: Option<usize>,
    /// The kernel's send queue at the last look.
    pub unacknowledged: usize,
    /// When a write that is no progress was last made, and the last write before it that was.
    pub discounted_write: Option<(Instant, Instant)>,
    pub lost_bytes: usize,
    /// See [`Channel::discount_input`].
    pub discounted_input: u16,
    /// The kernel's count of dropped datagrams at the last look, and whether another look is due.
    pub kernel_drops: u32,
    pub is_watching_drops: bool,
    pub error: Option<std::io::Error>,
}

pub struct Channel {
    pub(super) transport: Transport,
    pub(super) role: Role,
    pub(super) state: State,
    pub(super) paused: Pause,
    pub(super) sizer: ReadSizer,
    pub(super) reason: Option<CloseReason>,
    pub(super) close_mode: CloseMode,
    /// `None` while its handlers run.
    pub(super) pipeline: Option<Pipeline>,
    pub(super) outbox: Option<Box<Outbox>>,
    pub(super) extras: Option<Box<Extras>>,
    pub(super) membership: Membership,
    pub(super) partner: Option<ChannelId>,
    pub(super) peer: Option<SocketAddr>,
    pub(super) timer: Option<TimerId>,
    /// How long a half-closed stream, or a session, lives without progress.
    pub(super) timeout: Option<Duration>,
    pub(super) held_by_handlers: usize,
    pub(super) serial: u64,
    pub(super) totals: Totals,
    pub(super) opened: Instant,
    pub(super) last_read: Instant,
    pub(super) last_write: Instant,
    pub(super) generation: u32,
}

impl Channel {
    pub(super) fn new(
        role: Role,
        transport: Transport,
        membership: Membership,
        now: Instant,
    ) -> Self {
        Self {
            transport,
            role,
            state: State::WRITABLE,
            paused: Pause::empty(),
            sizer: ReadSizer::new(),
            reason: None,
            close_mode: CloseMode::Graceful,
            pipeline: Some(Pipeline::default()),
            outbox: None,
            extras: None,
            timeout: membership.profile().timeout,
            membership,
            partner: None,
            peer: None,
            timer: None,
            held_by_handlers: 0,
            serial: 0,
            totals: Totals::default(),
            opened: now,
            last_read: now,
            last_write: now,
            generation: 0,
        }
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// The number by which an operator names a client. It is unique in the process, and 0 for other roles.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn peer(&self) -> Peer {
        Peer(self.peer)
    }

    /// Asks the kernel for the local address, unless it has been set.
    pub fn addresses(&self) -> Addresses {
        let local = self.extras.as_ref().and_then(|extras| extras.local);
        Addresses { peer: self.peer, local: local.or_else(|| self.transport.local_address()) }
    }

    pub fn set_addresses(&mut self, addresses: Addresses) {
        self.peer = addresses.peer.map(canonical);
        if let Some(local) = addresses.local {
            self.extras().local = Some(canonical(local));
        }
    }

    pub fn group(&self) -> &Arc<ChannelGroup> {
        &self.profile().group
    }

    pub fn counters(&self) -> &Counters {
        self.group().counters()
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn opened(&self) -> Instant {
        self.opened
    }

    /// When input last came. Time spent paused is not silence, so a paused channel answers `now`.
    pub fn silent_since(&self, now: Instant) -> Instant {
        if self.is_paused() { now } else { self.last_read }
    }

    pub fn partner(&self) -> Option<ChannelId> {
        self.partner
    }

    pub fn is_datagram(&self) -> bool {
        self.transport.is_datagram()
    }

    pub fn is_listening(&self) -> bool {
        self.transport.is_listening()
    }

    /// Whether it only listens, or checks something, so that shutdown need not wait for it.
    pub fn is_background(&self) -> bool {
        self.profile().is_background
    }

    pub fn is_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    /// Whether it is paused for a queue that it shares with other channels.
    pub fn waits_for_queue(&self) -> bool {
        self.paused.contains(Pause::QUEUE)
    }

    /// False from the high-water mark down to the low one.
    pub fn is_writable(&self) -> bool {
        !self.state.contains(State::ABOVE_WATER)
    }

    pub fn is_closing(&self) -> bool {
        self.state.contains(State::CLOSING)
    }

    /// Whether the daemon, and not the peer, decides where the input ends.
    pub fn is_input_cut_short(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.input_allowance.is_some())
    }

    pub fn accepts_writes(&self) -> bool {
        !self.state.intersects(State::CLOSING | State::OUTPUT_ENDING | State::OUTPUT_DONE)
    }

    pub fn close_reason(&self) -> Option<CloseReason> {
        self.reason
    }

    /// How it is closing. `Graceful` while it is open.
    pub fn close_mode(&self) -> CloseMode {
        self.close_mode
    }

    /// Output that the kernel has not taken yet.
    #[inline]
    pub fn queued(&self) -> usize {
        self.outbox.as_ref().map_or(0, |outbox| outbox.len())
    }

    /// Queued output, and what handlers hold.
    pub fn held(&self) -> usize {
        self.queued() + self.held_by_handlers
    }

    /// `None` from inside one of its own handlers.
    pub fn pipeline(&self) -> Option<&Pipeline> {
        self.pipeline.as_ref()
    }

    pub fn attribute<T: 'static>(&self) -> Option<&T> {
        self.extras.as_ref()?.attributes.get()
    }

    pub fn attributes_mut(&mut self) -> &mut Attributes {
        &mut self.extras().attributes
    }

    /// Declares that nobody wants its input, and that its writer accounts for unsent output, so
    /// neither counts as lost when it closes.
    pub fn mark_expendable(&mut self) {
        self.state |= State::EXPENDABLE;
    }

    /// Declares that its first `bytes` only open a health check, so a reset after them is no fault.
    pub fn discount_input(&mut self, bytes: usize) {
        self.extras().discounted_input = bytes.try_into().unwrap_or(u16::MAX);
    }

    /// For a pipeline that cannot splice, and holds no more than a read when it stalls. Fewer reads
    /// mean fewer acknowledgements and wake-ups.
    pub fn widen_reads(&mut self) {
        self.sizer.widen();
    }

    /// For a pipeline whose output can be many times its input.
    pub fn cap_reads(&mut self, bytes: usize) {
        self.sizer.cap(bytes);
    }

    pub(super) fn profile(&self) -> &Profile {
        self.membership.profile()
    }

    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    #[inline]
    pub(super) fn count_read(&mut self, bytes: usize, now: Instant) {
        self.last_read = now;
        self.totals.bytes_in += bytes as u64;
        self.counters().add(Stat::BytesIn, bytes);
    }

    #[inline]
    pub(super) fn count_written(&mut self, bytes: usize, now: Instant) {
        self.last_write = now;
        self.totals.bytes_out += bytes as u64;
        self.counters().add(Stat::BytesOut, bytes);
    }

    pub(super) fn count_frames_out(&mut self, frames: usize) {
        self.totals.frames_out += frames as u64;
        self.counters().add(Stat::FramesOut, frames);
    }

    /// Picks the reason that names this channel's side.
    pub(super) fn by_side(&self, client: CloseReason, server: CloseReason) -> CloseReason {
        if self.role == Role::Server { server } else { client }
    }
}
