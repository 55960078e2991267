//! One listener of the running config.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::admin::status::ListenerState;
use super::descriptors::Allowance;
use super::pools::Pools;
use crate::config::ListenerPlan;
use crate::engine::{ChannelGroup, EventLoopGroup, Profile, ServerBootstrap, StreamOptions};
use crate::framing::Codec;
use crate::handlers::route::RouteCounts;
use crate::handlers::{
    BuildContext, ReloadState, Target, Transport, prepare_accept, prepare_listener,
    shares_connections,
};
use crate::stats::Counters;
use crate::values::Address;

/// The default cap on sessions. They have their own, because UDP source addresses can be forged at
/// no cost.
const DEFAULT_SESSIONS: usize = 65_536;

/// The shared inputs for building a listener's pipelines.
pub struct ListenerContext<'a> {
    pub workers: &'a EventLoopGroup,
    pub pools: &'a Pools,
    pub is_dry_run: bool,
}

/// How many clients one of a listener's addresses admits. It can change with the rest of the config.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    pub max_children: usize,
    pub child_descriptors: usize,
}

pub struct Listener {
    pub state: Arc<ListenerState>,
    pub plan: ListenerPlan,
    reload_state: ReloadState,
    accept_reload_state: ReloadState,
    bootstraps: HashMap<Transport, ServerBootstrap>,
}

impl Listener {
    pub fn new(plan: ListenerPlan) -> Self {
        let counters = Arc::<Counters>::default();
        let group = || ChannelGroup::new(&plan.name, counters.clone());
        let state = Arc::new(ListenerState {
            streams: group(),
            sessions: group(),
            tap: Arc::default(),
            routes: RouteCounts::default(),
            counters,
        });
        Self {
            state,
            plan,
            reload_state: ReloadState::default(),
            accept_reload_state: ReloadState::default(),
            bootstraps: HashMap::new(),
        }
    }

    /// Whether a reload changes neither the listener's config table nor the pools that it sends to.
    pub fn is_unchanged_by(&self, planned: &ListenerPlan, changed_pools: &HashSet<String>) -> bool {
        let mut is_same = self.plan.definition == planned.definition;
        planned.pipeline.walk(&mut |entry| {
            let target = entry.spec.target();
            is_same &=
                target.is_none_or(|(target, _)| !changed_pools.contains(&target.to_string()));
        });
        is_same
    }

    /// Its framer with this entry, if it has one and sends to `pool`.
    pub fn framer_toward(&self, pool: &str, entry: &str) -> Option<Arc<dyn Codec>> {
        let mut sends = false;
        self.plan.pipeline.walk(&mut |entry| {
            sends |= matches!(entry.spec.target(), Some((Target::Upstream(name), _)) if name == pool);
        });
        self.reload_state.codec(entry).filter(|_| sends)
    }

    pub fn set_plan(&mut self, plan: ListenerPlan) {
        self.state.routes.follow(&plan.pipeline);
        self.plan = plan;
        self.bootstraps.clear();
    }

    pub fn capacity(&self, address: &Address, allowance: Allowance) -> Capacity {
        let Allowance { connections, for_servers } = allowance;
        let default =
            if address.is_datagram() { connections.min(DEFAULT_SESSIONS) } else { connections };
        Capacity {
            max_children: self.plan.max_connections.map_or(default, |max| max as usize),
            // A client from outside always leaves one free, which a persistent connection may need.
            child_descriptors: for_servers.max(usize::from(!address.is_local())),
        }
    }

    pub fn bootstrap(
        &mut self,
        address: &Address,
        context: &ListenerContext<'_>,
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
            .unwrap_or_else(|| self.prepare(transport, context));
        self.bootstraps.insert(transport, bootstrap.clone());
        bootstrap
    }

    fn prepare(&mut self, transport: Transport, context: &ListenerContext<'_>) -> ServerBootstrap {
        let (plan, state) = (&self.plan, &self.state);
        let (group, timeout) = match transport {
            Transport::Datagram => (&state.sessions, plan.session_timeout),
            Transport::Stream | Transport::Local => (&state.streams, plan.half_close_timeout),
        };
        let (tap, pools) = (state.tap.clone(), |target: &Target| context.pools.get(target));
        let mut build = BuildContext::new(transport, &mut self.reload_state);
        build.pools = Some(&pools);
        build.route_counts = state.routes.by_name();
        build.is_dry_run = context.is_dry_run;
        build.finishing = Arc::new(move |pipeline| tap.join(pipeline));
        let child = state.tap.around(prepare_listener(&plan.pipeline, &mut build, plan.access_log));
        let parent = prepare_accept(
            &plan.accept_pipeline,
            &mut BuildContext::new(transport, &mut self.accept_reload_state),
        );
        ServerBootstrap::new(
            context.workers.clone(),
            Profile::new(group.clone(), &plan.socket, timeout.0),
            child,
        )
        .parent(parent)
        .evicts_sessions(shares_connections(&plan.pipeline))
        .child_options(StreamOptions::from(&plan.socket))
    }
}
