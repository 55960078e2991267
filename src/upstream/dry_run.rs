//! Where frames would go with every server up, for a dry run.

use std::net::IpAddr;
use std::sync::Arc;

use super::connect::search::choose;
use super::hashing::{Slot, client_slot};
use super::options::Balance;
use super::pool::Pool;
use super::server_list::{View, Wire};
use crate::engine::{Encoder, FramingId, Unfit};

pub struct Rehearsal {
    pool: Arc<Pool>,
    view: Arc<View>,
    client: Slot,
    /// With `per = "connection"`, the one server that gets everything.
    chosen: Option<usize>,
    encoder: Option<Arc<dyn Encoder>>,
}

impl Rehearsal {
    pub fn new(
        pool: &Arc<Pool>,
        inherited: &Wire,
        client: Option<IpAddr>,
        per_frame: bool,
    ) -> Self {
        let (view, client) = (pool.view.load_full(), client_slot(client));
        let chosen = if per_frame { None } else { choose(pool, &view, &[], || client) };
        let encoder = view.roster.wire.as_ref().unwrap_or(inherited).encoder.clone();
        let options = &view.roster.options;
        let encoder = encoder.filter(|_| !options.is_datagram() || options.max_datagram.is_some());
        Self { pool: pool.clone(), view, client, chosen, encoder }
    }

    /// The identities of the servers that get the next frame.
    pub fn servers_for(&self, payload: &[u8], framing: FramingId) -> Result<Vec<&str>, Unfit> {
        self.view.roster.options.datagram_for(payload.len())?;
        if let Some(encoder) = self.encoder.as_ref().filter(|encoder| encoder.id() != framing) {
            encoder.encode(payload, &mut Vec::new())?;
        }
        let roster = &self.view.roster;
        let members: Vec<usize> = match (self.chosen, roster.options.balance) {
            (Some(chosen), _) => vec![chosen],
            (None, Balance::All) => {
                (0..roster.members.len()).filter(|&index| self.view.serves[index]).collect()
            }
            (None, _) => choose(&self.pool, &self.view, &[], || {
                roster.options.key.slot(payload, self.client)
            })
            .into_iter()
            .collect(),
        };
        Ok(members.into_iter().map(|index| roster.members[index].server.identity()).collect())
    }
}
