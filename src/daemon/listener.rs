//! One listener of the running config.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::admin::status::Identity;
use super::pools::Pools;
use crate::config::ListenerPlan;
use crate::engine::{ChannelGroup, EventLoopGroup, Profile, ServerBootstrap, StreamOptions};
use crate::handlers::{
    BuildContext, ReloadState, Target, Transport, is_one_way, prepare_accept, prepare_listener,
};
use crate::stats::Counters;
use crate::values::Address;

/// A source address costs an attacker nothing, so sessions have a cap of their own by default.
const DEFAULT_SESSIONS: usize = 65_536;

/// What listeners are prepared with.
pub struct ListenerContext<'a> {
    pub workers: &'a EventLoopGroup,
    pub pools: &'a Pools,
    /// What the descriptor limit allows.
    pub max_connections: usize,
    pub is_dry_run: bool,
}

pub struct Listener {
    pub identity: Arc<Identity>,
    pub plan: ListenerPlan,
    lasting: ReloadState,
    lasting_on_accept: ReloadState,
    bootstraps: HashMap<Transport, ServerBootstrap>,
}

impl Listener {
    pub fn new(plan: ListenerPlan) -> Self {
        let counters = Arc::<Counters>::default();
        let group = || ChannelGroup::new(&plan.name, counters.clone());
        let identity = Arc::new(Identity {
            streams: group(),
            sessions: group(),
            tap: Arc::default(),
            counters,
        });
        Self {
            identity,
            plan,
            lasting: ReloadState::default(),
            lasting_on_accept: ReloadState::default(),
            bootstraps: HashMap::new(),
        }
    }

    /// Whether a reload leaves both its table and the pools that it sends to as they were.
    pub fn is_unchanged_by(&self, planned: &ListenerPlan, changed_pools: &HashSet<String>) -> bool {
        let mut is_same = self.plan.definition == planned.definition;
        planned.pipeline.walk(&mut |entry| {
            let target = entry.spec.target();
            is_same &=
                target.is_none_or(|(target, _)| !changed_pools.contains(&target.to_string()));
        });
        is_same
    }

    pub fn replan(&mut self, plan: ListenerPlan) {
        self.plan = plan;
        self.bootstraps.clear();
    }

    pub fn bootstrap(
        &mut self,
        address: &Address,
        around: &ListenerContext<'_>,
    ) -> ServerBootstrap {
        let transport = match address {
            Address::Udp(_) => Transport::Datagram,
            Address::Local(_) => Transport::Local,
            Address::Tcp(_) | Address::Unix(_) => Transport::Stream,
        };
        let bootstrap = self
            .bootstraps
            .get(&transport)
            .cloned()
            .unwrap_or_else(|| self.prepare(transport, around));
        self.bootstraps.insert(transport, bootstrap.clone());
        bootstrap
    }

    fn prepare(&mut self, transport: Transport, around: &ListenerContext<'_>) -> ServerBootstrap {
        let (plan, identity) = (&self.plan, &self.identity);
        let (group, patience, default_max) = match transport {
            Transport::Datagram => (
                &identity.sessions,
                plan.session_timeout,
                around.max_connections.min(DEFAULT_SESSIONS),
            ),
            Transport::Stream | Transport::Local => {
                (&identity.streams, plan.half_close_timeout, around.max_connections)
            }
        };
        let (tap, pools) = (identity.tap.clone(), |target: &Target| around.pools.get(target));
        let mut build = BuildContext::new(transport, &mut self.lasting);
        build.pools = Some(&pools);
        build.is_dry_run = around.is_dry_run;
        build.finishing = Arc::new(move |pipeline| tap.join(pipeline));
        let child = prepare_listener(&plan.pipeline, &mut build, plan.access_log);
        let parent = prepare_accept(
            &plan.accept_pipeline,
            &mut BuildContext::new(transport, &mut self.lasting_on_accept),
        );
        ServerBootstrap::new(
            around.workers.clone(),
            Profile::new(group.clone(), &plan.socket, patience.0),
            child,
        )
        .parent(parent)
        .evicts_sessions(is_one_way(&plan.pipeline))
        .child_options(StreamOptions::from(&plan.socket))
        .max_children(plan.max_connections.map_or(default_max, |max| max as usize))
    }
}
