//! Where frames would go with every server up, for a dry run.

use std::net::IpAddr;
use std::sync::Arc;

use super::balancer::Readiness;
use super::frame_encoder::FrameEncoder;
use super::hashing::{KeyHash, Slot, client_slot};
use super::options::Balance;
use super::pool::Pool;
use super::server_list::ServerProtocol;
use super::snapshot::HealthSnapshot;
use crate::engine::{EncodeError, Frames, FramingId, Span};

pub struct DryRun {
    pool: Arc<Pool>,
    snapshot: Arc<HealthSnapshot>,
    client: Slot,
    /// With `per = "connection"`, the one server that gets everything.
    chosen: Option<usize>,
    /// `None` for an unframed stream.
    encoder: Option<FrameEncoder>,
}

impl DryRun {
    pub fn new(
        pool: &Arc<Pool>,
        inherited: &ServerProtocol,
        client: Option<IpAddr>,
        per_frame: bool,
    ) -> Self {
        let (snapshot, client) = (pool.snapshot(), client_slot(client));
        let chosen = if per_frame { None } else { pick(pool, &snapshot, client.into()) };
        let encoder = Some(FrameEncoder::new(&snapshot.server_list, inherited))
            .filter(FrameEncoder::carries_frames);
        Self { pool: pool.clone(), snapshot, client, chosen, encoder }
    }

    /// The identities of the servers that would get this frame.
    pub fn servers_for(
        &self,
        payload: &[u8],
        framing: FramingId,
    ) -> Result<Vec<&str>, EncodeError> {
        let (spans, mut scratch) = ([Span::bare(0..payload.len())], Vec::new());
        // The key is taken from the payload as the servers get it.
        let (data, span) = match &self.encoder {
            Some(encoder) => encoder.encode(
                Frames { data: payload, spans: &spans, framing },
                &spans[0],
                &mut scratch,
            )?,
            None => (payload, spans[0]),
        };
        let options = &self.snapshot.server_list.options;
        let indexes = match (self.chosen, options.balance) {
            (Some(chosen), _) => vec![chosen],
            (None, Balance::All) => self.snapshot.balancer.indexes().collect(),
            (None, Balance::Hash) => {
                let (balancer, mut servers) = (&self.snapshot.balancer, Vec::new());
                let hash = options.hash_of(&data[span.payload()], self.client);
                balancer.replicas(&mut balancer.cursor_at(0), hash, &mut servers);
                servers
            }
            (None, _) => Vec::from_iter(pick(&self.pool, &self.snapshot, KeyHash::default())),
        };
        let members = &self.snapshot.server_list.members;
        Ok(indexes.into_iter().map(|index| members[index].server.identity()).collect())
    }
}

/// Nothing is sent, so every server is ready and has no load.
fn pick(pool: &Pool, snapshot: &HealthSnapshot, hash: KeyHash) -> Option<usize> {
    let mut cursor = snapshot.balancer.cursor_at(pool.take_turn());
    snapshot.balancer.pick(&mut cursor, || hash, |_| Readiness::Ready, |_| 0)
}
