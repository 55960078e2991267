//! Graphite's three rings. They put every key where carbon-c-relay 3.7.3 does on x86, so all of its
//! peculiarities are kept, and every release must give the same answers.

use std::cmp::Ordering;

use md5::{Digest, Md5};

use super::options::Ring;
use crate::engine::buffer_pool;

/// How many positions a server has on a circle.
const POINTS: usize = 100;

/// A server as these rings see it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CarbonNode {
    /// As written, and without the brackets of an IPv6 address.
    pub host: String,
    pub port: u16,
    pub instance: Option<String>,
}

pub enum CarbonRing {
    /// Positions in ascending order, each with the index of its server.
    Circle(Vec<(u16, usize)>),
    /// The servers' indexes in the order of the jump hash's buckets.
    Buckets(Vec<usize>),
}

#[inline]
pub fn md5_position(bytes: &[u8]) -> u16 {
    let digest = Md5::digest(bytes);
    u16::from_be_bytes([digest[0], digest[1]])
}

/// Bytes are sign-extended, as C's `char` is, so this is not quite the FNV-1a of a library.
#[inline]
pub fn fnv1a_position(bytes: &[u8]) -> u16 {
    let step = |hash: u32, &byte: &u8| (hash ^ byte as i8 as u32).wrapping_mul(0x0100_0193);
    let hash = bytes.iter().fold(0x811c_9dc5, step);
    (hash >> 16) as u16 ^ hash as u16
}

#[inline]
pub fn fnv1a_64(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ byte as i8 as u64).wrapping_mul(0x0100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

impl CarbonNode {
    /// What is hashed for one of its positions on a circle.
    pub fn label(&self, ring: Ring, point: usize) -> String {
        let Self { host, port, instance } = self;
        match (ring, instance) {
            // Carbon hashes a Python tuple as it prints.
            (Ring::CarbonCh, Some(instance)) => format!("('{host}', '{instance}'):{point}"),
            (Ring::CarbonCh, None) => format!("('{host}', None):{point}"),
            (_, Some(instance)) => format!("{point}-{instance}"),
            (_, None) => format!("{point}-{host}:{port}"),
        }
    }

    /// Which of two servers gets a position that both hash to.
    fn precedence(&self, other: &Self, ring: Ring) -> Ordering {
        self.host.cmp(&other.host).then_with(|| match (ring, &self.instance, &other.instance) {
            (Ring::CarbonCh, Some(left), Some(right)) => left.cmp(right),
            (Ring::CarbonCh, left, right) => left.is_none().cmp(&right.is_none()),
            _ => self.port.cmp(&other.port),
        })
    }

    /// Servers with an instance come first: by number if both are numbers, and otherwise as text.
    fn is_in_later_bucket(&self, other: &Self) -> bool {
        match (&self.instance, &other.instance) {
            (Some(left), Some(right)) => match (left.parse::<i64>(), right.parse::<i64>()) {
                (Ok(left), Ok(right)) => left.wrapping_sub(right) as i32 > 0,
                _ => left > right,
            },
            (left, right) => left.is_none() && right.is_some(),
        }
    }
}

impl CarbonRing {
    /// Takes each server with its index, in the order of the config.
    pub fn new(ring: Ring, mut nodes: Vec<(usize, &CarbonNode)>) -> Option<Self> {
        let position = match ring {
            Ring::Rendezvous | Ring::Ketama => return None,
            Ring::JumpFnv1aCh => {
                return Some(Self::Buckets(sort_buckets(&nodes).iter().map(|it| it.0).collect()));
            }
            Ring::CarbonCh => md5_position,
            Ring::Fnv1aCh => fnv1a_position,
        };
        nodes.sort_by(|left, right| left.1.precedence(right.1, ring));
        let points = nodes.into_iter().flat_map(|(index, node)| {
            (0..POINTS).map(move |point| (position(node.label(ring, point).as_bytes()), index))
        });
        let mut points: Vec<_> = points.collect();
        points.sort_by_key(|point| point.0);
        // The loser of a collision does not get the position for replicas either.
        points.dedup_by_key(|point| point.0);
        Some(Self::Circle(points))
    }

    /// The first server that `is_wanted`, in the ring's order for a key.
    pub fn find(&self, hash: u64, is_wanted: impl Fn(usize) -> bool) -> Option<usize> {
        match self {
            Self::Circle(points) => {
                let (before, after) =
                    points.split_at(points.partition_point(|point| u64::from(point.0) < hash));
                after.iter().chain(before).map(|point| point.1).find(|&server| is_wanted(server))
            }
            Self::Buckets(servers) => find_bucket(servers, hash, is_wanted),
        }
    }
}

/// Each further server is drawn from those that are left, with a new hash.
fn find_bucket(
    servers: &[usize],
    mut hash: u64,
    is_wanted: impl Fn(usize) -> bool,
) -> Option<usize> {
    let mut bucket = jump(hash, servers.len());
    if is_wanted(*servers.get(bucket)?) {
        return Some(servers[bucket]);
    }
    let mut rest: Vec<usize> = buffer_pool::take();
    rest.extend_from_slice(servers);
    let draw = || {
        rest.swap_remove(bucket);
        hash = xorshift(hash);
        bucket = jump(hash, rest.len());
        rest.get(bucket).copied()
    };
    let found = std::iter::from_fn(draw).find(|&server| is_wanted(server));
    buffer_pool::give(rest);
    found
}

/// With both numbers and words among the instances their order is not transitive. The result then
/// depends on the algorithm, which in glibc is this merge sort, and the standard sort may panic.
fn sort_buckets<'a>(nodes: &[(usize, &'a CarbonNode)]) -> Vec<(usize, &'a CarbonNode)> {
    if nodes.len() < 2 {
        return nodes.to_vec();
    }
    let (left, right) = nodes.split_at(nodes.len() / 2);
    let [mut left, mut right] = [left, right].map(|half| sort_buckets(half).into_iter().peekable());
    let next = || match (left.peek(), right.peek()) {
        (Some(first), Some(second)) if first.1.is_in_later_bucket(second.1) => right.next(),
        _ => left.next().or_else(|| right.next()),
    };
    std::iter::from_fn(next).collect()
}

/// Lamping and Veach's jump consistent hash.
#[inline]
fn jump(mut hash: u64, buckets: usize) -> usize {
    let mut bucket = 0;
    loop {
        hash = hash.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let next = ((bucket + 1) as f64 * (2f64.powi(31) / ((hash >> 33) + 1) as f64)) as usize;
        if next >= buckets {
            return bucket;
        }
        bucket = next;
    }
}

/// Vigna's xorshift64*.
fn xorshift(mut hash: u64) -> u64 {
    hash ^= hash >> 12;
    hash ^= hash << 25;
    hash ^= hash >> 27;
    hash.wrapping_mul(2_685_821_657_736_338_717)
}

#[cfg(test)]
mod tests {
    use crate::upstream::UpstreamOptions;
    use crate::upstream::balancer::Balancer;
    use crate::upstream::server_list::ServerList;

    /// For each key, the positions of its servers, among those that `is_up`.
    fn place<const N: usize>(ring: &str, keys: [&str; N], is_up: fn(usize) -> bool) -> [String; N] {
        let options: UpstreamOptions = toml::from_str(&format!(
            "servers = [
              {{ address = '10.0.0.1:2003', name = 'b' }},
              {{ address = 'tcp://10.0.0.1:2004', name = 'other', instance = '10' }},
              {{ address = '10.0.0.2:2003', instance = '9' }},
              '10.0.0.3:2003',
              {{ address = '[2001:DB8::0:1]:2003', instance = 'a' }},
            ]
            balance = 'hash'\nkey = {{ until = ' ' }}\nring = '{ring}'\nreplicas = 3"
        ))
        .unwrap();
        let list = ServerList::new(options.clone().into(), None, None);
        let balancer = Balancer::new(list.strategy(false), list.candidates(is_up));
        let mut cursor = balancer.cursor_after(&Default::default());
        keys.map(|key| {
            let (hash, mut servers) = (options.hash_of(key.as_bytes(), 0), Vec::new());
            balancer.replicas(&mut cursor, hash, &mut servers);
            servers.iter().map(usize::to_string).collect()
        })
    }

    /// The answers of carbon-c-relay 3.7.3. They are a promise to users.
    #[test]
    fn the_rings_are_pinned() {
        let keys = ["servers.web1.cpu", "api.requests", "a", "café.orders", "db.latency.p99", "k7"];
        for (ring, expected) in [
            ("carbon_ch", ["302", "403", "012", "321", "203", "410"]),
            ("fnv1a_ch", ["024", "123", "342", "042", "024", "432"]),
            ("jump_fnv1a_ch", ["402", "032", "403", "302", "204", "102"]),
        ] {
            assert_eq!(place(ring, keys, |_| true), expected, "{ring}");
        }
    }

    #[test]
    fn a_metrics_value_and_tags_do_not_move_it() {
        assert_eq!(place("carbon_ch", ["k7", "k7 1 2", "k7;dc=eu 1 2"], |_| true), ["410"; 3]);
    }

    #[test]
    fn without_a_server_its_keys_go_on_to_the_next_and_no_other_key_moves() {
        let keys = ["servers.web1.cpu", "api.requests", "a", "café.orders", "db.latency.p99", "k7"];
        for ring in ["rendezvous", "carbon_ch", "fnv1a_ch", "jump_fnv1a_ch"] {
            let without = place(ring, keys, |index| index != 0);
            for (usual, without) in place(ring, keys, |_| true).iter().zip(without) {
                assert!(without.starts_with(&usual.replace('0', "")), "{ring}: {usual} {without}");
                assert!(without.len() == 3 && !without.contains('0'), "{ring}: {without}");
            }
        }
    }
}
