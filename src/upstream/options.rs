//! The keys of `[upstream.NAME]`, all but `pipeline`.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::check::HealthOptions;
use super::key::{HashTag, Key};
use super::requests::RequestOptions;
use super::server_options::ServerOptions;
use super::spool::SpoolOptions;
use crate::engine::MAX_DATAGRAM;
use crate::tls::ClientSetting;
use crate::values::{
    Address, Endpoint, GIB, List, MIB, Period, Size, SocketOptions, Timeout, choice,
    expand_variables, non_empty, parse_text, size_within, within,
};

/// A group of servers, and how to choose among them.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpstreamOptions {
    /// The servers: all streams, or all UDP.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub servers: List<ServerOptions>,
    /// How a server is chosen for each connection, frame or request.
    pub balance: Balance,
    /// What `balance = "hash"` hashes. Graphite's rings hash the metric's name unless it is set, and
    /// `ketama` the Redis key.
    pub key: Key,
    /// With `key = "redis_key"`: if a key has these two characters, only what lies between them is hashed.
    pub hash_tag: Option<HashTag>,
    /// How `balance = "hash"` maps keys to servers.
    pub ring: Ring,
    /// How many different servers `balance = "hash"` sends each frame to.
    #[serde(deserialize_with = "within::<1, 64, _, _>")]
    pub replicas: u32,
    /// What `balance = "hash"` does with the keys of a server that is down. With `redis_key` or
    /// a `ring` of Graphite or twemproxy it is `queue` unless set.
    pub unavailable: Unavailable,
    /// Whether traffic returns after a failover, once the server that it left is up again.
    pub failback: Failback,
    /// What happens to the connections of a server that is ejected.
    pub on_down: OnDown,
    /// What happens to the clients of a server that a reload or DNS removes, with `per = "connection"`.
    pub on_remove: OnRemove,
    /// What happens to new clients while no server is up. If unset, it is `refuse` with a
    /// `health.protocol`, and otherwise `try`.
    pub all_down: Option<AllDown>,
    /// How long one attempt to connect may take, and how long a client waits for a server to take it.
    pub connect_timeout: Timeout,
    /// Active health checks. Without them, only failed connects eject a server.
    pub health: Option<HealthOptions>,
    /// How often host names are resolved again.
    pub dns_refresh: Period,
    /// With `per = "frame"`, the limit on bytes queued for each server, summed over all workers.
    /// It also limits what the copies of a `mirror` with `per = "connection"` hold together, and the
    /// requests of UDP clients that wait for a server.
    #[serde(deserialize_with = "size_within::<1, GIB, _, _>")]
    pub queue: Size,
    /// With `per = "frame"`, what happens when a frame finds its queue full, or else its `spool`.
    pub when_full: QueuePolicy,
    /// With `per = "frame"`: when a TCP connection ends, sends the frames that its server had not
    /// acknowledged again, instead of dropping them. A server may then get a frame twice.
    pub resend: bool,
    /// With `per = "frame"`, a queue on disk for the frames that find their queue full or no server up,
    /// and for those that are left at shutdown. It turns `resend` on.
    pub spool: Option<SpoolOptions>,
    /// How requests are carried to the servers, with `per = "request"`.
    pub requests: RequestOptions,
    /// Packs `line` frames into UDP datagrams of up to this size.
    #[serde(deserialize_with = "size_within::<1, MAX_DATAGRAM, _, _>")]
    pub max_datagram: Option<Size>,
    /// Opens each connection with a PROXY protocol header.
    pub send_proxy: Option<ProxyVersion>,
    /// An HTTP CONNECT proxy to tunnel through, written "http://host:port".
    #[serde(deserialize_with = "http_proxy")]
    #[schemars(with = "Option<String>")]
    pub via: Option<Endpoint>,
    /// Connects to the servers with TLS.
    pub tls: ClientSetting,
    /// Options of the sockets to the servers.
    pub socket: SocketOptions,
}

/// A bare address in `to` gets these defaults, with itself as the only server.
impl Default for UpstreamOptions {
    fn default() -> Self {
        Self {
            servers: List::default(),
            balance: Balance::default(),
            key: Key::default(),
            hash_tag: None,
            ring: Ring::default(),
            replicas: 1,
            unavailable: Unavailable::default(),
            failback: Failback::default(),
            on_down: OnDown::default(),
            on_remove: OnRemove::default(),
            all_down: None,
            connect_timeout: Timeout::seconds(5),
            health: None,
            dns_refresh: Period::seconds(30),
            queue: Size(4 * MIB),
            when_full: QueuePolicy::default(),
            resend: false,
            spool: None,
            requests: RequestOptions::default(),
            max_datagram: None,
            send_proxy: None,
            via: None,
            tls: ClientSetting::default(),
            socket: SocketOptions::default(),
        }
    }
}

impl From<ServerOptions> for UpstreamOptions {
    fn from(server: ServerOptions) -> Self {
        Self { servers: List(vec![server]), ..Self::default() }
    }
}

impl UpstreamOptions {
    /// Whether the frames for a server that is down wait for it, instead of going to the others.
    pub(super) fn waits_for_own_server(&self) -> bool {
        self.balance == Balance::All || self.unavailable == Unavailable::Queue
    }

    /// Whether a frame goes to several servers, each of which has a copy that no other may get.
    pub(super) fn makes_copies(&self) -> bool {
        self.balance == Balance::All || self.replicas > 1
    }

    /// Whether each frame has servers of its own, for which it waits.
    pub(super) fn has_owners(&self) -> bool {
        self.waits_for_own_server() || self.makes_copies()
    }

    pub fn all_down(&self) -> AllDown {
        let has_protocol = self.health.as_ref().is_some_and(|health| health.protocol.is_some());
        self.all_down.unwrap_or(if has_protocol { AllDown::Refuse } else { AllDown::Try })
    }

    /// The HTTP proxy through which `address` is reached. It resolves the name.
    pub(super) fn proxy_for(&self, address: &Address) -> Option<&Endpoint> {
        self.via.as_ref().filter(|_| address.is_tcp())
    }

    /// Whether a connection made under `other` may stay. New content of the TLS files does not matter.
    pub(super) fn connects_like(&self, other: &Self) -> bool {
        (&self.via, &self.socket, &self.tls.options)
            == (&other.via, &other.socket, &other.tls.options)
    }

    /// The TLS that a check's connection starts with.
    pub fn tls_of_checks(&self) -> Option<&ClientSetting> {
        match &self.health {
            Some(health) if health.negotiated_tls().is_some() => None,
            Some(HealthOptions { tls: Some(own), .. }) => Some(own),
            _ => Some(&self.tls),
        }
    }

    /// Whether the servers are UDP.
    pub fn is_datagram(&self) -> bool {
        self.servers.first().is_some_and(|server| server.address.is_datagram())
    }
}

fn http_proxy<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Endpoint>, D::Error> {
    parse_text(deserializer, "a proxy such as \"http://host:3128\"", |text| {
        let text = expand_variables(text)?;
        let proxy: Endpoint = match text.split_once("://") {
            _ if text.contains('@') => return Err("a proxy cannot be given a password".into()),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => {
                rest.trim_end_matches('/').parse()?
            }
            _ => return Err("a proxy is written \"http://host:port\"".into()),
        };
        proxy.check_dialable()?;
        Ok(Some(proxy))
    })
}

choice! {
    #[derive(Default)]
    pub enum Balance {
        /// Each server in turn, by weight.
        #[default]
        RoundRobin = "round_robin",
        /// The server with the fewest open connections, or the fewest unanswered requests.
        LeastConnections = "least_connections",
        /// The server that `key` maps to.
        Hash = "hash",
        /// Each frame to every server.
        All = "all",
        /// The first server that is up, in the order of `servers`.
        First = "first",
    }
}

choice! {
    #[derive(Default)]
    pub enum Ring {
        /// Weighted rendezvous hashing.
        #[default]
        Rendezvous = "rendezvous",
        /// Graphite's ring of MD5 positions, by host and instance.
        CarbonCh = "carbon_ch",
        /// Graphite's ring of FNV-1a positions, by instance or else by host and port.
        Fnv1aCh = "fnv1a_ch",
        /// Graphite's jump hash, over the servers in the order of their instances.
        JumpFnv1aCh = "jump_fnv1a_ch",
        /// twemproxy's ring, as with its `distribution: ketama` and `hash: fnv1a_64`.
        Ketama = "ketama",
    }
}

impl Ring {
    pub fn is_graphite(self) -> bool {
        !matches!(self, Self::Rendezvous | Self::Ketama)
    }
}

choice! {
    #[derive(Default)]
    pub enum QueuePolicy {
        /// A stream client is paused. Datagrams and a mirror's copies are dropped.
        #[default]
        Pause = "pause",
        /// The frame is dropped.
        DropNewest = "drop_newest",
        /// The frame is queued, and the oldest frames of that queue are dropped.
        DropOldest = "drop_oldest",
    }
}

choice! {
    #[derive(Default)]
    pub enum Unavailable {
        /// Other servers take its keys.
        #[default]
        Rehash = "rehash",
        /// Its frames wait in its queue.
        Queue = "queue",
    }
}

choice! {
    #[derive(Default)]
    pub enum Failback {
        /// Traffic returns as soon as an earlier server is up.
        #[default]
        Auto = "auto",
        /// Traffic stays until a reload or `pipewright failback`, or until its servers are down too.
        Manual = "manual",
        /// Traffic returns only on `pipewright failback`.
        Never = "never",
    }
}

choice! {
    #[derive(Default)]
    pub enum OnDown {
        /// The connections stay open.
        #[default]
        Keep = "keep",
        /// The connections are closed. A backup's connections are closed on failback too.
        Close = "close",
    }
}

choice! {
    #[derive(Default)]
    pub enum OnRemove {
        /// The connections stay open.
        #[default]
        Keep = "keep",
        /// The connections are closed.
        Close = "close",
    }
}

choice! {
    pub enum AllDown {
        /// They are closed, and requests fail.
        Refuse = "refuse",
        /// Each server is tried anyway.
        Try = "try",
    }
}

choice! {
    pub enum ProxyVersion {
        /// The text header.
        V1 = "v1",
        /// The binary header.
        V2 = "v2",
    }
}
