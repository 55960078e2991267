//! An upstream's options and servers at one moment, with the protocol's defaults filled in.

use std::sync::Arc;
use std::time::Duration;

use super::ids::IdField;
use super::message::{Body, Format};
use crate::engine::{Encoder, FramingId};
use crate::protocol::{Login, MANY_IN_FLIGHT, Protocol};
use crate::stats::Failure;
use crate::upstream::balancer::Balancer;
use crate::upstream::health::State;
use crate::upstream::key::Key;
use crate::upstream::options::{AllDown, Balance, UpstreamOptions};
use crate::upstream::pool::Pool;
use crate::upstream::pool_state::Mode;
use crate::upstream::server_list::{Member, ServerProtocol};
use crate::upstream::snapshot::HealthSnapshot;

pub struct Settings {
    /// The pool's version that they were made from.
    pub version: usize,
    pub snapshot: Arc<HealthSnapshot>,
    pub protocol: &'static dyn Protocol,
    pub id: Option<IdField>,
    pub in_flight: usize,
    pub connections: Option<usize>,
    pub timeout: Duration,
    pub gap: Option<Duration>,
    pub retries: u32,
    pub login: Option<Login>,
    /// That of the servers' own transport, and that for a stream to a UDP server.
    framings: [ServerFraming; 2],
    renewals: usize,
    /// Whether servers that are down take requests too: for their own keys, or as the last resort.
    uses_whole_group: bool,
}

#[derive(Clone)]
pub struct ServerFraming {
    pub protocol: ServerProtocol,
    pub framer: (FramingId, Format),
    pub is_datagram: bool,
}

impl ServerFraming {
    #[inline]
    pub fn encoder(&self) -> Option<&dyn Encoder> {
        self.protocol.encoder.as_deref()
    }
}

impl Settings {
    pub fn new(pool: &Pool, inherited: &ServerProtocol) -> Arc<Self> {
        // In this order, so that a change in between makes them look stale.
        let (version, renewals, snapshot) = (pool.version(), pool.renewals(), pool.snapshot());
        let (options, own) =
            (&snapshot.server_list.options, snapshot.server_list.protocol.as_ref());
        let framing = |own: Option<&ServerProtocol>, is_datagram| ServerFraming {
            protocol: own.unwrap_or(inherited).clone(),
            framer: (
                own.unwrap_or(inherited).framing().unwrap_or(FramingId::BARE),
                own.map_or_else(
                    || Format::inherited(&inherited.framer),
                    |own| Format::own(&own.framer),
                ),
            ),
            is_datagram,
        };
        let framings = [
            framing(own, options.is_datagram()),
            framing(own.filter(|own| own.encoder.is_some()), false),
        ];
        let rules = framings[0].protocol.rules;
        let protocol = rules.protocol_or(inherited.rules.protocol);
        let (traits, written) = (protocol.traits(), &options.requests);
        let id = written.id.map(|id| id.range()).or(traits.id).map(|range| IdField {
            range,
            is_text: rules.is_text,
            is_random: traits.has_random_ids,
        });
        let in_flight = if written.id.is_some() { MANY_IN_FLIGHT } else { traits.in_flight };
        let in_flight = written.in_flight.map_or(in_flight, |most| most as usize);
        Arc::new(Self {
            version,
            protocol,
            in_flight,
            id,
            connections: written.connections.map(|most| most as usize),
            timeout: written.timeout.0,
            gap: written.gap.map(|gap| gap.0),
            retries: written.retries.unwrap_or(traits.retries),
            login: written.login(),
            framings,
            renewals,
            uses_whole_group: options.waits_for_own_server() || snapshot.balancer.is_empty(),
            snapshot,
        })
    }

    #[inline]
    pub fn options(&self) -> &UpstreamOptions {
        &self.snapshot.server_list.options
    }

    #[inline]
    pub fn members(&self) -> &[Member] {
        &self.snapshot.server_list.members
    }

    #[inline]
    pub fn framing(&self, is_fallback: bool) -> &ServerFraming {
        &self.framings[usize::from(is_fallback)]
    }

    #[inline]
    pub fn is_sharded(&self) -> bool {
        matches!(self.options().key, Key::RedisKey)
    }

    #[inline]
    pub fn is_hashed(&self) -> bool {
        self.options().balance == Balance::Hash
    }

    /// Chooses among the members that take requests.
    #[inline]
    pub fn balancer(&self) -> &Balancer {
        if self.uses_whole_group { self.snapshot.whole_group() } else { &self.snapshot.balancer }
    }

    #[inline]
    pub fn takes_requests(&self, member: usize) -> bool {
        self.snapshot.serves[member]
            || self.snapshot.is_last_resort(member)
            || self.holds_requests(member)
            || (self.keeps_its_keys(member) && self.options().all_down() == AllDown::Try)
    }

    /// Whether requests wait in this member's queue, unwritten, for a check or for the operator.
    pub fn holds_requests(&self, member: usize) -> bool {
        let is_expected =
            self.snapshot.states[member] == State::Unchecked || !self.is_enabled(member);
        self.snapshot.awaited == Some(member) || (is_expected && self.keeps_its_keys(member))
    }

    #[inline]
    pub fn is_enabled(&self, member: usize) -> bool {
        self.snapshot.modes[member] == Mode::Enabled
    }

    fn keeps_its_keys(&self, member: usize) -> bool {
        self.options().waits_for_own_server()
            && self.members()[member].backup == self.snapshot.on_backups
    }

    pub fn member_with(&self, serial: u64) -> Option<usize> {
        self.members().iter().position(|member| member.server.serial == serial)
    }

    /// Whether every key is on the same server as under `earlier`.
    pub fn has_same_owners(&self, earlier: &Self) -> bool {
        let owners = |settings: &Self| {
            let (members, options) = (settings.members(), settings.options());
            let owners = settings
                .balancer()
                .indexes()
                .map(|it| (members[it].server.serial, members[it].weight));
            (Vec::from_iter(owners), options.ring, options.key.clone(), options.hash_tag)
        };
        owners(self) == owners(earlier)
    }

    /// Longer than `timeout`, so that one request that times out does not fail the next with it.
    pub fn longest_wait(&self) -> Duration {
        2 * self.timeout
    }

    /// Whether a connection that was opened under `earlier` is as one would be opened now.
    pub fn keeps_connections_of(&self, earlier: &Self) -> bool {
        let handlers = |settings: &Self| {
            let own = settings.snapshot.server_list.protocol.as_ref();
            own.map(|own| Arc::as_ptr(&own.handlers).addr())
        };
        let (now, then) = (self.options(), earlier.options());
        (&self.id, &self.login, self.renewals) == (&earlier.id, &earlier.login, earlier.renewals)
            && self.framings[0].framer.1 == earlier.framings[0].framer.1
            && now.connects_like(then)
            && handlers(self) == handlers(earlier)
    }

    pub fn failure_reply(&self, request: &[u8], failure: Failure) -> Option<Body> {
        let is_servers_fault = !matches!(failure, Failure::Malformed | Failure::Refused);
        let written = self.options().requests.on_failure.as_ref();
        let own = self.protocol.failure_reply(request, failure);
        let Some(written) = written.filter(|_| is_servers_fault || own.is_none()) else {
            return own.map(Body::bare);
        };
        let mut reply = written.to_vec();
        self.id.iter().for_each(|id| id.copy(request, &mut reply));
        Some(Body::bare(reply))
    }
}
