//! Where frames would go with every server up, for a dry run.

use std::net::IpAddr;
use std::sync::Arc;

use super::connect::search::choose;
use super::hashing::{Slot, client_slot};
use super::options::Balance;
use super::pool::Pool;
use super::server_list::{HealthSnapshot, ServerProtocol};
use crate::engine::{EncodeError, Encoder, FramingId};

pub struct DryRun {
    pool: Arc<Pool>,
    snapshot: Arc<HealthSnapshot>,
    client: Slot,
    /// With `per = "connection"`, the one server that gets everything.
    chosen: Option<usize>,
    encoder: Option<Arc<dyn Encoder>>,
}

impl DryRun {
    pub fn new(
        pool: &Arc<Pool>,
        inherited: &ServerProtocol,
        client: Option<IpAddr>,
        per_frame: bool,
    ) -> Self {
        let (snapshot, client) = (pool.snapshot.load_full(), client_slot(client));
        let chosen = if per_frame { None } else { choose(pool, &snapshot, &[], || client) };
        let encoder = snapshot.server_list.protocol.as_ref().unwrap_or(inherited).encoder.clone();
        let options = &snapshot.server_list.options;
        let encoder = encoder.filter(|_| !options.is_datagram() || options.max_datagram.is_some());
        Self { pool: pool.clone(), snapshot, client, chosen, encoder }
    }

    /// The identities of the servers that get the next frame.
    pub fn servers_for(
        &self,
        payload: &[u8],
        framing: FramingId,
    ) -> Result<Vec<&str>, EncodeError> {
        self.snapshot.server_list.options.datagram_for(payload.len())?;
        if let Some(encoder) = self.encoder.as_ref().filter(|encoder| encoder.id() != framing) {
            encoder.encode(payload, &mut Vec::new())?;
        }
        let server_list = &self.snapshot.server_list;
        let members: Vec<usize> = match (self.chosen, server_list.options.balance) {
            (Some(chosen), _) => vec![chosen],
            (None, Balance::All) => (0..server_list.members.len())
                .filter(|&index| self.snapshot.serves[index])
                .collect(),
            (None, _) => choose(&self.pool, &self.snapshot, &[], || {
                server_list.options.key.slot(payload, self.client)
            })
            .into_iter()
            .collect(),
        };
        Ok(members.into_iter().map(|index| server_list.members[index].server.identity()).collect())
    }
}
