//! The bound addresses: finds those that overlap, and the listener that a connect would reach.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path;

use super::plan::ListenerPlan;
use super::settings::AdminOptions;
use super::table::Table;
use crate::document::{Node, Report, Span};
use crate::values::{Address, Host, UnixAddress};

/// Names cannot be resolved here, so they count as a family of their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Family {
    V4,
    V6,
    Named,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Port {
    is_datagram: bool,
    family: Family,
    number: u16,
}

/// A resource that only one socket can bind. One address may need several.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Claim {
    /// [`Host::Any`] is the whole family.
    Port(Port, Host),
    Other(Address),
}

struct Binding {
    address: Address,
    /// Names the owner in error messages.
    owner: String,
    listener: Option<usize>,
}

#[derive(Default)]
pub(super) struct Binds {
    bindings: Vec<Binding>,
    claims: HashMap<Claim, usize>,
    /// One binding for each port, to detect a conflict with a wildcard address.
    ports: HashMap<Port, usize>,
}

impl Binds {
    /// Records every address that the config binds, and reports those that overlap.
    pub fn claim(
        listeners: &[Table<ListenerPlan>],
        admin: &AdminOptions,
        root: Node,
        report: &mut Report,
    ) -> Self {
        let mut binds = Self::default();
        for (index, Table { plan, node }) in listeners.iter().enumerate() {
            for (address, item) in plan.bind.iter().zip(report.items_read(node.get("bind"))) {
                let owner = format!("listener `{}`", plan.name);
                let binding = Binding { address: address.clone(), owner, listener: Some(index) };
                binds.add(binding, plan.socket.v6_only, item.span(), report);
            }
        }
        let control = admin.control.clone().map(|path| Address::Unix(UnixAddress::Path(path)));
        let metrics = admin.metrics.clone().map(Address::Tcp);
        for (key, address) in [("control", control), ("metrics", metrics)] {
            if let (Some(address), Some(table)) = (address, root.get("admin")) {
                let binding = Binding { address, owner: format!("`admin.{key}`"), listener: None };
                binds.add(binding, false, table.span_of(key), report);
            }
        }
        binds
    }

    /// The index of the listener that certainly gets what is sent to `address`.
    pub fn listener_at(&self, address: &Address) -> Option<usize> {
        let binding = claims(address, true).into_iter().find_map(|claim| match claim {
            Claim::Port(port, host) => {
                // A connection to the unspecified address goes to loopback.
                let host = if host == Host::Any { loopback(port.family) } else { host };
                let is_own = matches!(host, Host::Ip(ip) if ip.is_loopback());
                let wildcard = self.claims.get(&Claim::Port(port, Host::Any)).filter(|_| is_own);
                self.claims.get(&Claim::Port(port, host)).or(wildcard)
            }
            other => self.claims.get(&other),
        });
        self.bindings[*binding?].listener
    }

    pub fn local_names(&self) -> Vec<&str> {
        let names = self.bindings.iter().filter_map(|binding| match &binding.address {
            Address::Local(name) => Some(name.as_str()),
            _ => None,
        });
        names.collect()
    }

    fn add(&mut self, binding: Binding, v6_only: bool, span: Span, report: &mut Report) {
        let claims = claims(&binding.address, v6_only);
        if let Some(&conflict) = claims.iter().find_map(|claim| self.conflict(claim)) {
            return report.error(span, overlap(&binding.address, &self.bindings[conflict]));
        }
        for claim in claims {
            if let Claim::Port(port, _) = claim {
                self.ports.entry(port).or_insert(self.bindings.len());
            }
            self.claims.insert(claim, self.bindings.len());
        }
        self.bindings.push(binding);
    }

    fn conflict(&self, claim: &Claim) -> Option<&usize> {
        self.claims.get(claim).or_else(|| match claim {
            Claim::Port(port, Host::Any) => self.ports.get(port),
            Claim::Port(port, _) => self.claims.get(&Claim::Port(*port, Host::Any)),
            Claim::Other(_) => None,
        })
    }
}

fn overlap(address: &Address, Binding { address: taken, owner, .. }: &Binding) -> String {
    if address == taken {
        return format!("`{address}` is already bound by {owner}");
    }
    let ip = |address: &Address| match address.endpoint()?.host {
        Host::Ip(ip) => Some(ip),
        _ => None,
    };
    let hint = match (ip(address), ip(taken)) {
        (Some(one), Some(other)) if one.is_ipv4() != other.is_ipv4() => {
            "; `[::]` takes IPv4 too, unless `socket.v6_only` is set"
        }
        _ => "",
    };
    format!("`{address}` overlaps `{taken}`, which {owner} binds{hint}")
}

fn loopback(family: Family) -> Host {
    Host::Ip(match family {
        Family::V6 => Ipv6Addr::LOCALHOST.into(),
        Family::V4 | Family::Named => Ipv4Addr::LOCALHOST.into(),
    })
}

fn claims(address: &Address, v6_only: bool) -> Vec<Claim> {
    use Family::{Named, V4, V6};

    let endpoint = match address {
        Address::Tcp(endpoint) | Address::Udp(endpoint) => endpoint,
        Address::Unix(UnixAddress::Path(path)) => {
            let path = path::absolute(path).unwrap_or_else(|_| path.clone());
            return vec![Claim::Other(Address::Unix(UnixAddress::Path(path)))];
        }
        other => return vec![Claim::Other(other.clone())],
    };
    let everywhere = || match v6_only {
        true => vec![(V6, Host::Any)],
        false => vec![(V4, Host::Any), (V6, Host::Any), (Named, Host::Any)],
    };
    let hosts = match &endpoint.host {
        // The kernel picks a free port each time.
        _ if endpoint.port == 0 => Vec::new(),
        Host::Any => everywhere(),
        Host::Name(name) if name == "localhost" => vec![(V4, loopback(V4)), (V6, loopback(V6))],
        Host::Name(_) => vec![(Named, endpoint.host.clone())],
        Host::Ip(ip) => match ip.to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => vec![(V4, Host::Any)],
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => everywhere(),
            ip => vec![(if ip.is_ipv4() { V4 } else { V6 }, Host::Ip(ip))],
        },
    };
    let port = |family| Port { is_datagram: address.is_datagram(), family, number: endpoint.port };
    hosts.into_iter().map(|(family, host)| Claim::Port(port(family), host)).collect()
}
