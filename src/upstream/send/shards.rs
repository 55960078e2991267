//! Sorts a batch by the servers that its keys belong to. Each step is one tight loop over the batch,
//! so that the cache misses of different frames overlap, and each queue is written in one run.

use crate::engine::buffer_pool::Reusable;
use crate::engine::{Frames, Span};
use crate::upstream::balancer::{Balancer, Cursor};
use crate::upstream::hashing::KeyHash;
use crate::upstream::options::UpstreamOptions;

#[derive(Default)]
pub struct Shards {
    hashes: Vec<KeyHash>,
    /// The servers of each frame in turn, equally many for all.
    owners: Vec<usize>,
    /// Where the frames of each server end in `spans`.
    ends: Vec<usize>,
    spans: Vec<Span>,
}

impl Shards {
    /// Call it once. Says how many servers each frame has, which is 0 if there are none.
    pub fn sort(
        &mut self,
        frames: Frames<'_>,
        options: &UpstreamOptions,
        balancer: &Balancer,
        cursor: &mut Cursor,
    ) -> usize {
        let (Some(last_server), Some(first)) = (balancer.indexes().last(), frames.spans.first())
        else {
            return 0;
        };
        options.hash_each(frames, &mut self.hashes);
        let copies = balancer.replicas_of_each(cursor, &self.hashes, &mut self.owners);

        // A counting sort, which keeps each server's frames in order.
        self.ends.resize(last_server + 1, 0);
        self.owners.iter().for_each(|&server| self.ends[server] += 1);
        let mut start = 0;
        for count in &mut self.ends {
            start += std::mem::replace(count, start);
        }
        self.spans.resize(self.owners.len(), *first);
        for (servers, span) in self.owners.chunks_exact(copies).zip(frames.spans) {
            for &server in servers {
                self.spans[self.ends[server]] = *span;
                self.ends[server] += 1;
            }
        }
        copies
    }

    /// Each server's index, with its frames.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &[Span])> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.spans[start..end]).enumerate()
    }
}

impl Reusable for Shards {
    fn reset(&mut self) {
        self.hashes.clear();
        self.owners.clear();
        self.ends.clear();
        self.spans.clear();
    }

    fn footprint(&self) -> usize {
        let Self { hashes, owners, ends, spans } = self;
        hashes.footprint() + owners.footprint() + ends.footprint() + spans.footprint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::server_list::ServerList;

    #[test]
    fn a_batch_goes_where_its_frames_would_go_singly() {
        let mut rng = fastrand::Rng::with_seed(1);
        let data: Vec<u8> =
            (0..5000).map(|_| b"abcdefghijklmnopqrstuvwxyz. ;"[rng.usize(..29)]).collect();
        let spans: Vec<_> =
            (0..50).map(|at| Span::bare(at * 100..at * 100 + rng.usize(..100))).collect();
        for ring in ["rendezvous", "carbon_ch", "fnv1a_ch", "jump_fnv1a_ch"] {
            for (replicas, up) in [(1, 0b1111), (1, 0b0110), (3, 0b1111), (3, 0b1001), (2, 0)] {
                let options: UpstreamOptions = toml::from_str(&format!(
                    "servers = ['10.0.0.1:1', '10.0.0.2:1', '10.0.0.3:1', '10.0.0.4:1']
                    balance = 'hash'\nkey = {{ until = ' ' }}\nring = '{ring}'\nreplicas = {replicas}"
                ))
                .unwrap();
                let list = ServerList::new(options.clone().into(), None, None);
                let candidates = list.candidates(|index| up >> index & 1 == 1);
                let balancer = Balancer::new(list.strategy(false), candidates);
                let (mut expected, mut servers) = ([const { Vec::new() }; 4], Vec::new());
                for span in &spans {
                    servers.clear();
                    let hash = options.hash_of(&data[span.payload()], 0);
                    balancer.replicas(&mut balancer.cursor_at(0), hash, &mut servers);
                    servers.iter().for_each(|&server| expected[server].push(*span));
                }
                // The second time, the cursor knows every slot.
                let mut cursor = balancer.cursor_after(&Cursor::default());
                for _ in 0..2 {
                    let (mut shards, frames) = (Shards::default(), Frames::bare(&data, &spans));
                    let copies = shards.sort(frames, &options, &balancer, &mut cursor);
                    let mut sorted = [const { Vec::new() }; 4];
                    shards.iter().for_each(|(server, spans)| sorted[server] = spans.to_vec());
                    assert_eq!((copies, &sorted), (servers.len(), &expected), "{ring} {replicas}");
                }
            }
        }
    }
}
