//! Chooses a route from a client's address and first bytes, with no I/O.
//!
//! Each route is indexed by its most selective matcher, so a client is compared only with the
//! routes indexed under its own name, protocols, first bytes and networks.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::hello::{Hello, Offer};
use crate::handlers::admission::networks::Networks;
use crate::tls::Details;
use crate::values::{ByteString, Cidr, Host, text_value};

/// A server name to match, in lower case and without a final dot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServerName {
    Exact(String),
    /// `*.` and this name: matches exactly one more label.
    Wildcard(String),
}

impl FromStr for ServerName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parent = text.strip_prefix("*.");
        let name = parent.unwrap_or(text);
        match name.strip_suffix('.').unwrap_or(name).parse() {
            Ok(Host::Name(name)) if parent.is_some() => Ok(Self::Wildcard(name)),
            Ok(Host::Name(name)) => Ok(Self::Exact(name)),
            _ => Err(format!("`{text}` is not a name such as `example.com` or `*.example.com`")),
        }
    }
}

text_value!(ServerName, "name", "a name such as \"example.com\"", str::parse);

impl fmt::Display for ServerName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exact(name) => f.write_str(name),
            Self::Wildcard(parent) => write!(f, "*.{parent}"),
        }
    }
}

/// One route's matchers. An empty list matches every client.
#[derive(Clone, Copy, Debug, Default)]
pub struct Matchers<'a> {
    pub sni: &'a [ServerName],
    pub alpn: &'a [ByteString],
    pub prefix: &'a [ByteString],
    pub client: &'a [Cidr],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// By its position in the table.
    Route(usize),
    Undecided,
    NoMatch,
}

/// Positions of routes, in ascending order.
type RouteList = Vec<usize>;

#[derive(Default)]
pub struct Table {
    conditions: Vec<Conditions>,
    by_name: HashMap<Vec<u8>, RouteList>,
    by_parent: HashMap<Vec<u8>, RouteList>,
    by_protocol: HashMap<Vec<u8>, RouteList>,
    /// All the routes of the three indexes above, used while the ClientHello is unfinished.
    by_hello: RouteList,
    by_prefix: PrefixTree,
    by_client: Networks<RouteList>,
    defaults: RouteList,
}

/// What remains to be checked for a route found in an index. The index lookup has already checked
/// `sni`.
struct Conditions {
    needs_hello: bool,
    alpn: Vec<ByteString>,
    prefix: Vec<ByteString>,
    client: Option<Networks<()>>,
}

impl Table {
    pub fn new<'a>(routes: impl IntoIterator<Item = Matchers<'a>>) -> Self {
        let mut table = Self::default();
        routes.into_iter().for_each(|route| table.add(route));
        table
    }

    fn add(&mut self, Matchers { sni, alpn, prefix, client }: Matchers) {
        let route = self.conditions.len();
        let needs_hello = !sni.is_empty() || !alpn.is_empty();
        if needs_hello {
            self.by_hello.push(route);
            let names = sni.iter().map(|name| match name {
                ServerName::Exact(name) => (name, false),
                ServerName::Wildcard(parent) => (parent, true),
            });
            for (name, is_parent) in names {
                let index = if is_parent { &mut self.by_parent } else { &mut self.by_name };
                index.entry(name.as_bytes().into()).or_default().push(route);
            }
            for protocol in alpn.iter().filter(|_| sni.is_empty()) {
                self.by_protocol.entry(protocol.to_vec()).or_default().push(route);
            }
        } else if !prefix.is_empty() {
            prefix.iter().for_each(|prefix| self.by_prefix.add(prefix, route));
        } else if !client.is_empty() {
            client.iter().for_each(|&network| self.by_client.entry(network).push(route));
        } else {
            self.defaults.push(route);
        }
        let client = (!client.is_empty()).then(|| Networks::of(client));
        self.conditions.push(Conditions {
            needs_hello,
            alpn: alpn.into(),
            prefix: prefix.into(),
            client,
        });
    }

    /// Visits every list that may contain a route for this client.
    fn visit_candidates(&self, client: &Client, input: &[u8], mut visit: impl FnMut(&RouteList)) {
        match &client.hello {
            Hello::Unfinished(_) => visit(&self.by_hello),
            Hello::Absent => {}
            Hello::Read(offer) => {
                let name = offer.name.as_deref().unwrap_or_default();
                let dot = memchr::memchr(b'.', name).filter(|&dot| dot > 0);
                let by_wildcard = dot.and_then(|dot| self.by_parent.get(&name[dot + 1..]));
                let offered = offer.protocols.iter().filter_map(|name| self.by_protocol.get(name));
                self.by_name
                    .get(name)
                    .into_iter()
                    .chain(by_wildcard)
                    .chain(offered)
                    .for_each(&mut visit);
            }
        }
        self.by_prefix.visit_candidates(input, &mut visit);
        self.by_client.containing(client.address).for_each(&mut visit);
        visit(&self.defaults);
    }
}

/// One client's progress toward a route.
pub struct Client {
    address: Option<IpAddr>,
    hello: Hello,
}

impl Client {
    pub fn new(address: Option<IpAddr>) -> Self {
        Self { address, hello: Hello::default() }
    }

    /// For a client whose TLS has been terminated, so that its ClientHello is no part of the input.
    pub fn after_tls(address: Option<IpAddr>, tls: &Details) -> Self {
        let bytes = |text: &Option<Box<str>>| text.as_deref().map(|text| text.as_bytes().to_vec());
        let offer =
            Offer { name: bytes(&tls.sni), protocols: bytes(&tls.alpn).into_iter().collect() };
        Self { address, hello: Hello::Read(offer) }
    }

    /// `input` is the stream from its start, and only ever grows. If it `is_final`, routes that
    /// need more bytes do not match.
    pub fn choose(&mut self, table: &Table, input: &[u8], is_final: bool) -> Choice {
        if !table.by_hello.is_empty() {
            self.hello.advance(input);
        }
        if is_final && matches!(self.hello, Hello::Unfinished(_)) {
            self.hello = Hello::Absent;
        }
        let least = if is_final { Match::Yes } else { Match::Undecided };
        let mut first: Option<(usize, Match)> = None;
        table.visit_candidates(self, input, |routes| {
            let earlier = routes.iter().take_while(|&&at| first.is_none_or(|(best, _)| at < best));
            let mut matches = earlier.map(|&at| (at, self.evaluate(&table.conditions[at], input)));
            first = matches.find(|&(_, result)| result >= least).or(first);
        });
        match first {
            Some((route, Match::Yes)) => Choice::Route(route),
            Some(_) => Choice::Undecided,
            None => Choice::NoMatch,
        }
    }

    pub fn held(&self) -> usize {
        self.hello.held()
    }

    fn evaluate(&self, route: &Conditions, input: &[u8]) -> Match {
        if route.client.as_ref().is_some_and(|networks| !networks.contains(self.address)) {
            return Match::No;
        }
        let by_hello = match &self.hello {
            _ if !route.needs_hello => Match::Yes,
            Hello::Unfinished(_) => Match::Undecided,
            Hello::Read(_) if route.alpn.is_empty() => Match::Yes,
            Hello::Read(offer)
                if route.alpn.iter().any(|name| offer.protocols.contains(&**name)) =>
            {
                Match::Yes
            }
            _ => Match::No,
        };
        let by_prefix = route.prefix.iter().map(|prefix| match input.starts_with(prefix) {
            true => Match::Yes,
            false if prefix.starts_with(input) => Match::Undecided,
            false => Match::No,
        });
        by_prefix.max().unwrap_or(Match::Yes).min(by_hello)
    }
}

/// Ordered so that `min` means "all of" and `max` means "any of".
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    Undecided,
    Yes,
}

/// A trie of the prefixes. The root is the first node.
struct PrefixTree(Vec<PrefixNode>);

#[derive(Default)]
struct PrefixNode {
    next: HashMap<u8, usize>,
    /// The routes with a prefix that ends at this node; `longer` has those whose prefix continues.
    ending: RouteList,
    longer: RouteList,
}

impl Default for PrefixTree {
    fn default() -> Self {
        Self(vec![PrefixNode::default()])
    }
}

impl PrefixTree {
    fn add(&mut self, prefix: &[u8], route: usize) {
        let mut at = 0;
        for &byte in prefix {
            let unused = self.0.len();
            self.0[at].longer.push(route);
            at = *self.0[at].next.entry(byte).or_insert(unused);
            if at == unused {
                self.0.push(PrefixNode::default());
            }
        }
        self.0[at].ending.push(route);
    }

    fn visit_candidates(&self, input: &[u8], mut visit: impl FnMut(&RouteList)) {
        let mut node = &self.0[0];
        for byte in input {
            let Some(&next) = node.next.get(byte) else { return };
            node = &self.0[next];
            visit(&node.ending);
        }
        visit(&node.longer);
    }
}
