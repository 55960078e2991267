//! Sees to it that the frames that were left in a pool's spool are sent, with no client.

use std::collections::HashMap;
use std::sync::Arc;

use super::frame_encoder::FrameEncoder;
use super::pool::Pool;
use super::send;
use super::server_list::ServerProtocol;
use super::spool::Destination;

impl Pool {
    /// `inherit` gives the protocol for a stored framer. Frames that the config gives no way to send
    /// stay in the spool until it needs their space.
    pub fn replay(self: &Arc<Self>, mut inherit: impl FnMut(&Arc<str>) -> ServerProtocol) {
        let (Some(spool), server_list) = (self.spool(), self.server_list()) else { return };
        // Until its name has resolved, the servers of an entry with `expand` are not known.
        let expands = server_list.options.servers.iter().any(|server| server.expand);
        let are_known = !expands || server_list.names.values().all(|it| !it.addresses().is_empty());
        let (mut protocols, mut needed) = (HashMap::new(), HashMap::new());
        for lane in spool.leftovers().lanes.iter().filter(|lane| lane.owner().is_none()) {
            let framer = lane.inherited.clone();
            let protocol = protocols.entry(framer.clone()).or_insert_with(|| inherit(&framer));
            let obstacle = match &lane.destination {
                Destination::Only(server) if server_list.position_of(server).is_none() => {
                    if !are_known {
                        continue;
                    }
                    Some(format!("they are copies for `{server}`, which is no longer a server"))
                }
                _ if !FrameEncoder::new(&server_list, protocol).carries_frames() => {
                    Some("they inherit no framer, and the upstream has none".into())
                }
                _ => None,
            };
            if lane.set_stranded(obstacle.is_some())
                && let Some(obstacle) = &obstacle
            {
                let upstream = &self.name;
                tracing::warn!(
                    upstream,
                    "spooled frames cannot be sent, and stay until their space is needed: {obstacle}"
                );
            }
            needed.extend(obstacle.is_none().then(|| (framer, protocol.clone())));
        }
        // The first worker gets the first client too, whose frames then follow on the same connection.
        let Some(worker) = self.network.workers.loops().first() else { return };
        for protocol in needed.into_values() {
            let pool = self.clone();
            worker.execute(move |event_loop| send::replay(event_loop, &pool, &protocol));
        }
    }
}
