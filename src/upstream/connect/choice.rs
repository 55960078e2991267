//! Which server a client's connection goes to next.

use std::sync::Arc;

use crate::upstream::balancer::Readiness;
use crate::upstream::hashing::KeyHash;
use crate::upstream::health::State;
use crate::upstream::options::Balance;
use crate::upstream::pool::Pool;
use crate::upstream::pool_state::Mode;
use crate::upstream::server::Server;
use crate::upstream::snapshot::HealthSnapshot;

pub enum Choice {
    Member(usize),
    /// There may be one soon. It holds the reason why there is none now.
    Wait(&'static str),
    Nobody,
}

/// The servers that one client has failed to reach, sorted by address in memory.
#[derive(Default)]
pub struct Tried(Vec<Arc<Server>>);

impl Tried {
    pub fn add(&mut self, server: Arc<Server>) {
        let place = self.0.partition_point(|other| Arc::as_ptr(other) < Arc::as_ptr(&server));
        self.0.insert(place, server);
    }

    fn has(&self, server: &Arc<Server>) -> bool {
        self.0.binary_search_by_key(&Arc::as_ptr(server), Arc::as_ptr).is_ok()
    }
}

/// For a client that has found no server to try.
pub fn why_nobody(snapshot: &HealthSnapshot) -> &'static str {
    let mut members = snapshot.states.iter().zip(&snapshot.modes);
    match members.any(|member| member == (&State::Up, &Mode::Enabled)) {
        true => "the standby is out, and only `pipewright failback` returns to an earlier server",
        false => "no server is up and enabled",
    }
}

pub fn choose(
    pool: &Pool,
    snapshot: &HealthSnapshot,
    tried: &Tried,
    hash: impl FnOnce() -> KeyHash,
) -> Choice {
    if snapshot.awaited.is_some() {
        return Choice::Wait("the first health checks are not decided");
    }
    let members = &snapshot.server_list.members;
    let is_untried = |&index: &usize| !tried.has(&members[index].server);
    let is_ready = |index: &usize| is_untried(index) && !members[*index].is_full();
    let chosen = if snapshot.is_all_down() {
        // It starts with the tier that had the traffic last.
        let ready =
            (0..members.len()).filter(|index| snapshot.is_last_resort(*index) && is_ready(index));
        ready.min_by_key(|&index| (members[index].tier != snapshot.tier(), members[index].tier))
    } else if snapshot.server_list.options.balance == Balance::First {
        snapshot.balancer.indexes().chain(snapshot.spares.iter().copied()).find(is_ready)
    } else {
        // A retry takes no turn, or it would shift the shares of the servers that work.
        let turn = if tried.0.is_empty() { pool.take_turn() } else { pool.next_turn() };
        snapshot.balancer.pick(
            &mut snapshot.balancer.cursor_at(turn),
            hash,
            |index| if is_ready(&index) { Readiness::Ready } else { Readiness::Skip },
            |index| members[index].server.group.size(),
        )
    };
    let is_only_full = |index| {
        is_untried(&index) && (snapshot.takes_clients(index) || snapshot.is_last_resort(index))
    };
    match chosen {
        Some(member) => Choice::Member(member),
        None if (0..members.len()).any(is_only_full) => {
            Choice::Wait("every server has its `max_connections`")
        }
        None => Choice::Nobody,
    }
}
