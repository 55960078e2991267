//! Applies a plan to the loops, at the start and at each reload.
//!
//! The steps that can fail come first, and change nothing that is running. The loops are updated
//! only after those.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;

use nix::sys::resource::{Resource, getrlimit};

use super::admin::status::{Inventory, KernelDrops, ListenerEntry};
use super::listener::{Listener, ListenerContext};
use super::loops::{LOOP_TIMEOUT, Loops};
use super::pools::Pools;
use super::sockets::Sockets;
use super::sockets::wanted::{self, Owner, SocketKey, Wanted};
use crate::config::{ListenerPlan, Plan};
use crate::engine::{Bound, EventLoopGroup, ServerChannel};
use crate::stats::CloseReason;
use crate::upstream::{Network, Pool, send};
use crate::values::Address;

/// The local port on which `pipe` serves standard input. No config can name it.
pub const STDIO_PORT: &str = "";

/// A listening socket's channels.
struct Serving {
    listener: String,
    channels: Vec<ServerChannel>,
    drops: Vec<Arc<KernelDrops>>,
}

pub struct Services {
    pub loops: Loops,
    pub sockets: Sockets,
    pub network: Arc<Network>,
    pools: Pools,
    listeners: HashMap<String, Listener>,
    serving: HashMap<SocketKey, Serving>,
    is_dry_run: bool,
}

/// The result of applying a plan.
pub struct Applied {
    pub inventory: Inventory,
    pub notes: Vec<String>,
}

impl Services {
    pub fn new(loops: Loops, sockets: Sockets, is_dry_run: bool) -> std::io::Result<Self> {
        let network = Network::new(EventLoopGroup::of(loops.workers.loops().into()))?;
        let pools = Pools::new(network.clone(), !is_dry_run);
        Ok(Self {
            loops,
            sockets,
            network,
            pools,
            listeners: HashMap::new(),
            serving: HashMap::new(),
            is_dry_run,
        })
    }

    /// `admin` lists further sockets to bind. If any socket fails to bind, none is kept.
    pub fn apply(&mut self, plan: &Plan, admin: Vec<Wanted>) -> Result<Applied, String> {
        let mut wanted = admin;
        for listener in &plan.listeners {
            wanted.extend(wanted::sockets(
                &Owner::Listener(listener.name.clone()),
                &listener.bind,
                &listener.socket,
            )?);
        }
        let staged = self.sockets.stage(&wanted)?;

        let mut notes = self.sockets.commit(staged, &wanted);
        self.loops.settings.io_ratio.store(plan.runtime.io_ratio, Relaxed);
        self.loops.settings.budget.set_limit(plan.runtime.buffer_limit.0);
        self.publish_local_ports(&wanted);
        let mut changed_pools = self.pools.apply(plan);
        let stale = self.pools_into_changed_listeners(plan, &changed_pools);
        changed_pools.extend(stale.iter().map(|pool| pool.name.clone()));
        let changed = self.update_listeners(plan, &changed_pools);
        notes.extend(self.serve(&wanted, &changed));
        stale.iter().for_each(Pool::renew_connections);
        let kept: HashSet<_> = wanted.iter().map(|wanted| &wanted.key).collect();
        let listening: HashSet<_> = wanted
            .iter()
            .filter(|wanted| matches!(wanted.owner, Owner::Listener(_)))
            .map(|wanted| &wanted.key)
            .collect();
        self.stop_serving(|key| !listening.contains(key), CloseReason::Finished);
        self.sockets.close_all_but(|key| kept.contains(key));
        if !changed.is_empty() {
            let unchanged = self.listeners.keys().filter(|name| !changed.contains(*name));
            let unchanged = Arc::new(unchanged.cloned().collect());
            self.loops
                .workers
                .broadcast(move |event_loop| send::close_unused(event_loop, &unchanged));
        }
        Ok(Applied { inventory: self.inventory(plan, &wanted), notes })
    }

    fn publish_local_ports(&self, wanted: &[Wanted]) {
        let port = |Wanted { key, .. }: &Wanted| match (
            &key.address,
            self.sockets.get(key)?.bound.first()?,
        ) {
            (Address::Local(name), Bound::Local(port)) => Some((name.clone(), port.clone())),
            _ => None,
        };
        self.network.local_ports.store(Arc::new(wanted.iter().filter_map(port).collect()));
    }

    /// Returns the pools that must reconnect, because their long-lived connections and sessions
    /// would keep a `local:` listener's old pipeline for ever. One such listener may send to
    /// another, so a change to any of them counts for all.
    fn pools_into_changed_listeners(
        &self,
        plan: &Plan,
        changed_pools: &HashSet<String>,
    ) -> Vec<Arc<Pool>> {
        let mut local =
            plan.listeners.iter().filter(|planned| planned.bind.iter().any(Address::is_local));
        let has_changed = local.any(|planned| {
            let known = self.listeners.get(&planned.name);
            known.is_some_and(|known| !known.is_unchanged_by(planned, changed_pools))
        });
        self.pools.all().filter(|pool| has_changed && pool.has_local_servers()).cloned().collect()
    }

    /// Returns the listeners that are new, removed or changed, or whose pools have changed. The
    /// others are not touched, and keep their UDP sessions and their connections to servers.
    fn update_listeners(
        &mut self,
        plan: &Plan,
        changed_pools: &HashSet<String>,
    ) -> HashSet<String> {
        let mut before = std::mem::take(&mut self.listeners);
        let mut changed = HashSet::new();
        for planned in &plan.listeners {
            let listener = match before.remove(&planned.name) {
                Some(same) if same.is_unchanged_by(planned, changed_pools) => same,
                known => {
                    changed.insert(planned.name.clone());
                    let mut listener = known.unwrap_or_else(|| Listener::new(planned.clone()));
                    listener.set_plan(planned.clone());
                    listener
                }
            };
            self.listeners.insert(planned.name.clone(), listener);
        }
        before.values().for_each(|removed| removed.state.tap.end());
        changed.extend(before.into_keys());
        changed
    }

    /// Starts the new listening channels, and gives the kept ones their new pipelines.
    fn serve(&mut self, wanted: &[Wanted], changed: &HashSet<String>) -> Vec<String> {
        let max_connections = allowed_connections(self.loops.all.loops().len(), wanted.len());
        let context = ListenerContext {
            workers: &self.loops.workers,
            pools: &self.pools,
            max_connections,
            is_dry_run: self.is_dry_run,
        };
        let mut binds = Vec::new();
        for Wanted { key, owner, .. } in wanted {
            let Owner::Listener(name) = owner else { continue };
            let (Some(listener), Some(listening)) =
                (self.listeners.get_mut(name), self.sockets.get(key))
            else {
                continue;
            };
            let bootstrap = listener.bootstrap(&key.address, &context);
            if let Some(serving) = self.serving.get_mut(key) {
                if changed.contains(name) || serving.listener != *name {
                    serving
                        .channels
                        .iter()
                        .for_each(|channel| channel.reconfigure(bootstrap.clone()));
                }
                serving.listener.clone_from(name);
                continue;
            }
            for bound in &listening.bound {
                // A UDP socket goes on a worker, because its sessions run on its loop.
                let handle = if key.address.is_datagram() {
                    self.network.workers.next()
                } else {
                    self.loops.boss.next()
                };
                binds.push((key, &listening.shown, bootstrap.bind(handle, bound.clone())));
            }
            let udp = listening
                .bound
                .iter()
                .filter_map(Bound::socket)
                .filter(|_| key.address.is_datagram());
            let drops = udp.map(|socket| KernelDrops::new(socket.clone())).collect();
            self.serving.insert(
                key.clone(),
                Serving { listener: name.clone(), channels: Vec::new(), drops },
            );
        }
        let mut notes = Vec::new();
        for (key, address, pending) in binds {
            let Some(Serving { listener, channels, .. }) = self.serving.get_mut(key) else {
                continue;
            };
            match pending.wait(LOOP_TIMEOUT).flatten() {
                Ok(channel) => {
                    if !matches!(&key.address, Address::Local(name) if name == STDIO_PORT) {
                        tracing::info!(%listener, %address, "listening");
                    }
                    channels.push(channel);
                }
                Err(error) => {
                    notes.push(format!("listener `{listener}` cannot serve {address}: {error}"))
                }
            }
        }
        // Wait for every loop, so that the reload is in effect when it returns.
        self.loops.ask(|_| ());
        notes
    }

    /// Closes the selected listening channels, waits until they have gone, and returns their keys.
    /// Their streams stay open.
    pub fn stop_serving(
        &mut self,
        is_selected: impl Fn(&SocketKey) -> bool,
        reason: CloseReason,
    ) -> HashSet<SocketKey> {
        let (alive, all_gone) = channel::<()>();
        let mut stopped = HashSet::new();
        for (key, serving) in self.serving.extract_if(|key, _| is_selected(key)) {
            // Leave waiting streams for the next process if systemd keeps the socket. Always read
            // waiting datagrams: a stop cannot be told from a restart here, and would lose them
            // uncounted.
            let has_successor = reason == CloseReason::Shutdown
                && !key.address.is_datagram()
                && self.sockets.get(&key).is_some_and(|socket| socket.outlives_process());
            for channel in serving.channels {
                let alive = alive.clone();
                channel.close(reason, !has_successor, || drop(alive));
            }
            stopped.insert(key);
        }
        drop(alive);
        let _ = all_gone.recv_timeout(LOOP_TIMEOUT);
        stopped
    }

    fn inventory(&self, plan: &Plan, wanted: &[Wanted]) -> Inventory {
        let mut keys: HashMap<&Owner, Vec<&SocketKey>> = HashMap::new();
        wanted.iter().for_each(|wanted| keys.entry(&wanted.owner).or_default().push(&wanted.key));
        let entry = |ListenerPlan { name, .. }: &ListenerPlan| {
            let keys = keys.get(&Owner::Listener(name.clone()))?;
            Some(ListenerEntry {
                state: self.listeners.get(name)?.state.clone(),
                addresses: keys
                    .iter()
                    .filter_map(|key| Some(self.sockets.get(key)?.shown.clone()))
                    .collect(),
                drops: keys
                    .iter()
                    .filter_map(|key| self.serving.get(key))
                    .flat_map(|serving| &serving.drops)
                    .map(Arc::downgrade)
                    .collect(),
            })
        };
        Inventory {
            listeners: plan.listeners.iter().filter_map(entry).collect(),
            pools: self.pools.all().cloned().collect(),
        }
    }
}

/// The number of connections that the descriptor limit allows at two descriptors each, after the
/// daemon's own and a margin for pipes, health checks and the admin endpoints.
fn allowed_connections(loops: usize, sockets: usize) -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE)
        .map_or(1024, |(soft, _)| usize::try_from(soft).unwrap_or(usize::MAX));
    let own = 8 + 2 * (loops + sockets) + (limit / 8).min(256);
    (limit.saturating_sub(own) / 2).max(1)
}
