//! A pool's settings and members at one moment, and which of them serve.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::balancer::{Balancer, Candidate, Strategy};
use super::carbon_ring::CarbonRing;
use super::connect::resolve::HostName;
use super::hashing::HashNode;
use super::ketama::{Ketama, KetamaNode};
use super::options::{Failback, Ring, ServerOptions, UpstreamOptions};
use super::ring::ForeignRing;
use super::server::Server;
use crate::engine::{Bootstrap, Encoder, FramingId, Pipeline, Profile, StreamOptions};
use crate::protocol::PayloadRules;
use crate::values::{Address, Endpoint, Host};

/// How long a closing connection that belongs to no client waits for a server that does not read.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(30);

/// Adds handlers to a server's channel, given whether that is a datagram channel.
pub type Handlers = Arc<dyn Fn(&mut Pipeline, bool) + Send + Sync>;

/// The framing and handlers for servers: an upstream's own `pipeline`, or the framer inherited from a listener.
#[derive(Clone)]
pub struct ServerProtocol {
    pub encoder: Option<Arc<dyn Encoder>>,
    /// The encoder's entry in the config, as TOML, which is how a spool stores it. Empty if there is none.
    pub framer: Arc<str>,
    pub handlers: Handlers,
    pub rules: PayloadRules,
}

impl ServerProtocol {
    pub(super) fn framing(&self) -> Option<FramingId> {
        self.encoder.as_ref().map(|encoder| encoder.id())
    }
}

#[derive(Clone)]
pub struct Member {
    pub server: Arc<Server>,
    pub weight: u32,
    pub backup: bool,
    /// The host name that its address comes from.
    pub(super) name: Option<Arc<HostName>>,
    pub(super) hash_node: HashNode,
    pub(super) bootstrap: Bootstrap,
}

pub struct ServerList {
    pub options: Arc<UpstreamOptions>,
    pub protocol: Option<ServerProtocol>,
    pub members: Vec<Member>,
    pub names: HashMap<String, Arc<HostName>>,
    /// The members' positions, by their identities.
    positions: HashMap<String, usize>,
    /// That of the primary servers, and that of the backups.
    rings: [Option<Arc<ForeignRing>>; 2],
}

fn host_name(endpoint: &Endpoint) -> Option<&String> {
    match &endpoint.host {
        Host::Name(name) => Some(name),
        _ => None,
    }
}

impl ServerList {
    /// Keeps the servers and the DNS answers that `previous` has in common with `options`.
    pub fn new(
        options: Arc<UpstreamOptions>,
        protocol: Option<ServerProtocol>,
        previous: Option<&Self>,
    ) -> Self {
        let dialled: Vec<&Endpoint> = match &options.via {
            // The proxy resolves the servers' names.
            Some(proxy) => vec![proxy],
            None => options.servers.iter().filter_map(|server| server.address.endpoint()).collect(),
        };
        let keep_or_make = |host: &String| {
            let known = previous.and_then(|previous| previous.names.get(host).cloned());
            (host.clone(), known.unwrap_or_else(|| HostName::new(host)))
        };
        let names: HashMap<_, _> =
            dialled.into_iter().filter_map(host_name).map(keep_or_make).collect();

        let known =
            previous.iter().flat_map(|previous| &previous.members).map(|member| &member.server);
        let known: HashMap<_, _> =
            known.map(|server| ((server.identity(), &server.address), server)).collect();
        let (mut members, mut nodes, mut positions) =
            (Vec::<Member>::new(), Vec::new(), HashMap::new());
        for written in options.servers.iter() {
            let name =
                written.address.endpoint().and_then(host_name).and_then(|host| names.get(host));
            for (identity, address) in expand(written, &names) {
                let kept = known.get(&(identity.as_str(), &address)).map(|&server| server.clone());
                let server = kept.unwrap_or_else(|| Server::new(&identity, address));
                // Two names may resolve to one address.
                if let Entry::Vacant(position) = positions.entry(identity) {
                    position.insert(members.len());
                    nodes.push((written.carbon_node(&server.address), written.name.is_some()));
                    members.push(Member::new(server, name.cloned(), written, &options));
                }
            }
        }
        let ring = |backup| {
            let nodes =
                nodes.iter().enumerate().filter(|&(index, _)| members[index].backup == backup);
            let ring = if options.ring == Ring::Ketama {
                let node = |(index, &(_, is_named)): (usize, _)| {
                    let Member { server, weight, .. } = &members[index];
                    KetamaNode { index, identity: server.identity(), is_named, weight: *weight }
                };
                ForeignRing::Ketama(Ketama::new(&Vec::from_iter(nodes.map(node))))
            } else {
                let nodes = nodes.map(|(index, (node, _))| (index, node));
                ForeignRing::Carbon(CarbonRing::new(options.ring, nodes.collect())?)
            };
            Some(Arc::new(ring))
        };
        let rings = [false, true].map(ring);
        Self { options, protocol, members, names, positions, rings }
    }

    pub(super) fn strategy(&self, on_backups: bool) -> Strategy {
        Strategy {
            balance: self.options.balance,
            ring: self.rings[usize::from(on_backups)].clone(),
            further_replicas: self.options.replicas as usize - 1,
        }
    }

    pub fn position(&self, server: &Arc<Server>) -> Option<usize> {
        self.members.iter().position(|member| Arc::ptr_eq(&member.server, server))
    }

    pub fn position_of(&self, identity: &str) -> Option<usize> {
        self.positions.get(identity).copied()
    }

    pub fn protocol_or<'a>(&'a self, inherited: &'a ServerProtocol) -> &'a ServerProtocol {
        self.protocol.as_ref().unwrap_or(inherited)
    }

    pub fn candidates(&self, is_included: impl Fn(usize) -> bool) -> Vec<Candidate> {
        let included = self.members.iter().enumerate().filter(|&(index, _)| is_included(index));
        included
            .map(|(index, member)| Candidate {
                index,
                weight: member.weight,
                node: member.hash_node,
            })
            .collect()
    }

    pub fn name_of(&self, endpoint: &Endpoint) -> Option<&Arc<HostName>> {
        self.names.get(host_name(endpoint)?)
    }
}

/// The identities and addresses that one entry of `servers` stands for. Until its name has
/// resolved, an entry with `expand` is one member like any other.
fn expand(
    written: &ServerOptions,
    names: &HashMap<String, Arc<HostName>>,
) -> Vec<(String, Address)> {
    let endpoint = written.address.endpoint().filter(|_| written.expand);
    let mut ips = endpoint
        .and_then(host_name)
        .and_then(|host| names.get(host))
        .map_or_else(Vec::new, |name| name.addresses().to_vec());
    let Some(endpoint) = endpoint.filter(|_| !ips.is_empty()) else {
        return vec![(written.identity().into(), written.address.clone())];
    };
    ips.sort_unstable();
    let transport = if written.address.is_datagram() { Address::Udp } else { Address::Tcp };
    let member = |ip| {
        let address = SocketAddr::new(ip, endpoint.port);
        let identity = written
            .name
            .as_ref()
            .map_or_else(|| address.to_string(), |name| format!("{name}/{address}"));
        (identity, transport(address.into()))
    };
    ips.into_iter().map(member).collect()
}

impl Member {
    /// Whether its host name no longer has this address.
    pub(super) fn has_left(&self, address: IpAddr) -> bool {
        self.name.as_ref().is_some_and(|name| {
            !name.addresses().iter().any(|known| known.to_canonical() == address.to_canonical())
        })
    }

    fn new(
        server: Arc<Server>,
        name: Option<Arc<HostName>>,
        written: &ServerOptions,
        options: &UpstreamOptions,
    ) -> Self {
        let profile = Profile::new(server.group.clone(), &options.socket, Some(CLOSING_TIMEOUT));
        let bootstrap = Bootstrap::new(profile).options(StreamOptions::from(&options.socket));
        Self {
            hash_node: HashNode::new(server.identity(), written.weight),
            bootstrap: bootstrap.connect_timeout(options.connect_timeout.0),
            server,
            name,
            weight: written.weight,
            backup: written.backup,
        }
    }
}

/// A server list, with its members' health taken into account.
pub(super) struct HealthSnapshot {
    pub server_list: Arc<ServerList>,
    pub on_backups: bool,
    /// For each member, whether it takes traffic.
    pub serves: Vec<bool>,
    /// Chooses among the members that serve.
    pub balancer: Balancer,
    whole_group: OnceLock<Balancer>,
}

impl HealthSnapshot {
    pub fn new(server_list: Arc<ServerList>, was_on_backups: bool) -> Self {
        let members = &server_list.members;
        let up: Vec<bool> = members.iter().map(|member| member.server.is_up()).collect();
        let any_up =
            |backup| members.iter().zip(&up).any(|(member, &up)| up && member.backup == backup);
        let on_backups = match (any_up(false), any_up(true)) {
            (true, true) => was_on_backups && server_list.options.failback == Failback::Manual,
            (false, false) => was_on_backups,
            (_, backups) => backups,
        };
        let serves: Vec<bool> =
            members.iter().zip(up).map(|(member, up)| up && member.backup == on_backups).collect();
        let balancer = Balancer::new(
            server_list.strategy(on_backups),
            server_list.candidates(|index| serves[index]),
        );
        Self { server_list, on_backups, serves, balancer, whole_group: OnceLock::new() }
    }

    /// The snapshot after a reload. Traffic leaves the backups only if a primary server is up.
    pub fn failed_back(&self, server_list: Arc<ServerList>) -> Self {
        let next = Self::new(server_list, false);
        let has_backups = next.server_list.members.iter().any(|member| member.backup);
        let stays = self.on_backups && has_backups && next.is_all_down();
        Self { on_backups: next.on_backups || stays, ..next }
    }

    /// Chooses among the primary servers or the backups, whichever have the traffic, up or not.
    #[inline]
    pub fn whole_group(&self) -> &Balancer {
        self.whole_group.get_or_init(|| {
            let is_in_group =
                |index: usize| self.server_list.members[index].backup == self.on_backups;
            Balancer::new(
                self.server_list.strategy(self.on_backups),
                self.server_list.candidates(is_in_group),
            )
        })
    }

    pub fn is_all_down(&self) -> bool {
        self.balancer.is_empty()
    }

    /// Whether this server takes no traffic while others do.
    pub fn is_replaced(&self, server: &Arc<Server>) -> bool {
        let mut members = self.server_list.members.iter().zip(&self.serves);
        !self.is_all_down()
            && members.any(|(member, serves)| !serves && Arc::ptr_eq(&member.server, server))
    }
}
