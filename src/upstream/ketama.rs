//! twemproxy's ring. It puts every key where twemproxy 0.5 does on x86 with `distribution: ketama` and
//! `hash: fnv1a_64`, and every release must give the same answers.

use md5::{Digest, Md5};

use super::carbon_ring::fnv1a_64;

/// For a server of average weight. Each gives four positions.
const DIGESTS: f32 = 40.0;
/// twemproxy leaves memcached's port out of a server's name.
const IMPLIED_PORT: &str = ":11211";

pub struct KetamaNode<'a> {
    /// Its place in the server list.
    pub index: usize,
    pub identity: &'a str,
    pub is_named: bool,
    pub weight: u32,
}

/// Positions in ascending order, each with the index of its server.
pub struct Ketama(Vec<(u32, usize)>);

/// Despite its name, twemproxy's hash works in 32 bits.
#[inline]
pub fn ketama_position(key: &[u8]) -> u32 {
    if key.is_empty() { 0 } else { fnv1a_64(key) as u32 }
}

impl Ketama {
    pub fn new(nodes: &[KetamaNode<'_>]) -> Self {
        let total: u32 = nodes.iter().map(|node| node.weight).sum();
        let mut points = Vec::new();
        for node in nodes {
            let address = node.identity.trim_start_matches("tcp://");
            let name =
                if node.is_named { node.identity } else { address.trim_end_matches(IMPLIED_PORT) };
            // In single precision, whose rounding gives some sizes of cluster one digest fewer.
            let digests = (node.weight as f32 / total as f32 * DIGESTS * nodes.len() as f32) as u32;
            for number in 0..digests {
                let digest = Md5::digest(format!("{name}-{number}"));
                points.extend(
                    digest.as_chunks().0.iter().map(|&it| (u32::from_le_bytes(it), node.index)),
                );
            }
        }
        points.sort_by_key(|point| point.0);
        Self(points)
    }

    /// The first server that `is_wanted`, in the ring's order for a key.
    #[inline]
    pub fn find(&self, hash: u64, is_wanted: impl Fn(usize) -> bool) -> Option<usize> {
        let (before, after) =
            self.0.split_at(self.0.partition_point(|point| u64::from(point.0) < hash));
        after.iter().chain(before).map(|point| point.1).find(|&server| is_wanted(server))
    }
}
