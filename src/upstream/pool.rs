//! A destination: a named upstream, or a bare address. It lasts across reloads, so that long-lived
//! clients follow its servers, and its health and counters carry on.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::ArcSwap;

use super::connect::resolve::HostName;
use super::network::Network;
use super::options::{OnDown, UpstreamOptions};
use super::server::Server;
use super::server_list::{HealthSnapshot, Member, ServerList, ServerProtocol};
use crate::engine::{CloseMode, EventLoop, Repeat};
use crate::stats::{CloseReason, Counters};

/// Tells the users of pools on one loop that one has changed.
#[derive(Default)]
pub(super) struct Watcher(pub std::cell::Cell<Option<Notify>>);

type Notify = fn(&mut EventLoop, &Arc<Pool>);

pub struct Pool {
    pub name: String,
    pub counters: Counters,
    /// Held for mirrors by anything other than a server's queue, or by frames that wait for a server.
    pub unassigned_bytes: AtomicUsize,
    pub(super) network: Arc<Network>,
    pub(super) snapshot: ArcSwap<HealthSnapshot>,
    pub(super) turn: AtomicUsize,
    /// How often standing connections have been told to make way for new ones.
    pub(super) renewals: AtomicUsize,
    is_removed: AtomicBool,
    /// Orders changes of the snapshot. Traffic only reads the snapshot, and never takes this.
    changing: Mutex<()>,
}

impl Pool {
    /// Nothing is resolved or checked until [`Self::configure`].
    pub fn new(
        name: &str,
        options: &UpstreamOptions,
        protocol: Option<ServerProtocol>,
        network: &Arc<Network>,
    ) -> Arc<Self> {
        let server_list = ServerList::new(Arc::new(options.clone()), protocol, None);
        Arc::new(Self {
            name: name.into(),
            counters: Counters::default(),
            unassigned_bytes: 0.into(),
            network: network.clone(),
            snapshot: ArcSwap::from_pointee(HealthSnapshot::new(Arc::new(server_list), false)),
            turn: 0.into(),
            renewals: 0.into(),
            is_removed: false.into(),
            changing: Mutex::new(()),
        })
    }

    /// Takes new settings, and starts the lookups and checks that they call for.
    pub fn configure(
        self: &Arc<Self>,
        options: &UpstreamOptions,
        protocol: Option<ServerProtocol>,
    ) {
        let options = Arc::new(options.clone());
        self.change(|snapshot| {
            snapshot.failed_back(Arc::new(ServerList::new(
                options.clone(),
                protocol,
                Some(&snapshot.server_list),
            )))
        });
        // Begun here and not by the timer, so that the first client finds a lookup to wait for.
        self.refresh_names();
        let pool = self.clone();
        self.network.workers.next().execute(move |event_loop| {
            if !pool.server_list().names.is_empty() {
                pool.repeat(
                    event_loop,
                    Repeat::FixedDelay(options.dns_refresh.0),
                    &options,
                    |pool, _| pool.refresh_names(),
                );
            }
            pool.start_checks(event_loop, &options);
        });
    }

    pub fn is_on_backups(&self) -> bool {
        self.snapshot.load().on_backups
    }

    /// Ends a stay on the backups, if another server is up.
    pub fn fail_back(self: &Arc<Self>) {
        if self.is_on_backups() {
            self.change(|snapshot| snapshot.failed_back(snapshot.server_list.clone()));
        }
    }

    /// A client has got through to `member`. If all are down, its side is now the one that serves.
    pub(super) fn follow_last_resort(self: &Arc<Self>, member: &Member) {
        let moves = |snapshot: &HealthSnapshot| {
            snapshot.is_all_down() && snapshot.on_backups != member.backup
        };
        if moves(&self.snapshot.load()) {
            self.change(|snapshot| {
                let on_backups = if moves(snapshot) { member.backup } else { snapshot.on_backups };
                HealthSnapshot::new(snapshot.server_list.clone(), on_backups)
            });
        }
    }

    /// The config no longer has this pool. Its remaining clients keep its last servers.
    pub fn remove(&self) {
        self.is_removed.store(true, Relaxed);
    }

    pub fn members(&self) -> Vec<Member> {
        self.snapshot.load().server_list.members.clone()
    }

    /// The most that may wait for all its servers together.
    pub fn capacity(&self) -> usize {
        let server_list = &self.snapshot.load().server_list;
        server_list.options.queue.0.saturating_mul(server_list.members.len())
    }

    pub(super) fn server_list(&self) -> Arc<ServerList> {
        self.snapshot.load().server_list.clone()
    }

    pub(super) fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }

    /// Whether the pool still runs on these very options.
    pub(super) fn has(&self, options: &Arc<UpstreamOptions>) -> bool {
        Arc::ptr_eq(&self.snapshot.load().server_list.options, options)
    }

    /// Runs `task` periodically for as long as `options` are in force.
    pub(super) fn repeat(
        self: &Arc<Self>,
        event_loop: &mut EventLoop,
        repeat: Repeat,
        options: &Arc<UpstreamOptions>,
        task: fn(&Arc<Self>, &mut EventLoop),
    ) {
        // Weak, so that a removed pool is looked after exactly as long as it has clients.
        let (pool, options) = (Arc::downgrade(self), options.clone());
        event_loop.repeat(repeat, move |event_loop| match pool.upgrade() {
            Some(pool) if pool.has(&options) => {
                task(&pool, event_loop);
                ControlFlow::Continue(())
            }
            _ => ControlFlow::Break(()),
        });
    }

    fn refresh_names(self: &Arc<Self>) {
        self.server_list().names.values().for_each(|name| self.refresh(name));
    }

    pub(super) fn refresh(self: &Arc<Self>, name: &Arc<HostName>) {
        let pool = self.clone();
        name.refresh(&self.network.resolver, move || pool.renew_server_list());
    }

    fn renew_server_list(self: &Arc<Self>) {
        self.change(|snapshot| {
            let ServerList { options, protocol, .. } = &*snapshot.server_list;
            let server_list =
                ServerList::new(options.clone(), protocol.clone(), Some(&snapshot.server_list));
            HealthSnapshot::new(Arc::new(server_list), snapshot.on_backups)
        });
    }

    /// Replaces its standing connections, each once it has written what it began.
    pub fn renew_connections(self: &Arc<Self>) {
        self.renewals.fetch_add(1, Relaxed);
        self.renew_server_list();
    }

    pub fn has_local_servers(&self) -> bool {
        self.server_list().options.servers.iter().any(|server| server.address.is_local())
    }

    pub(super) fn set_up(self: &Arc<Self>, server: &Server, up: bool) -> bool {
        let changed = server.is_ejected.swap(!up, Relaxed) == up;
        if changed {
            server.contrary_checks.store(0, Relaxed);
            let (upstream, name) = (&self.name, server.identity());
            match server.last_error.load().as_deref() {
                Some(error) if !up => {
                    tracing::warn!(upstream, server = name, error, "server is down")
                }
                _ => tracing::info!(upstream, server = name, "server is up"),
            }
            self.change(|snapshot| {
                HealthSnapshot::new(snapshot.server_list.clone(), snapshot.on_backups)
            });
        }
        changed
    }

    fn change(self: &Arc<Self>, next: impl FnOnce(&HealthSnapshot) -> HealthSnapshot) {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let before = self.snapshot.load_full();
        let after = Arc::new(next(&before));
        if after.on_backups != before.on_backups {
            let to = if after.on_backups { "to the backups" } else { "back from the backups" };
            tracing::warn!(upstream = self.name, "traffic moves {to}");
        }
        let closing = to_close(&before, &after);
        self.snapshot.store(after);
        let pool = self.clone();
        self.network.workers.broadcast(move |event_loop| {
            closing.iter().for_each(|server| {
                event_loop.close_group(&server.group, CloseReason::ServerDown, CloseMode::Immediate)
            });
            if let Some(notify) = event_loop.local::<Watcher>().0.get() {
                notify(event_loop, &pool);
            }
        });
    }
}

/// With `on_down = "close"`, the servers that must be left without connections.
fn to_close(before: &HealthSnapshot, after: &HealthSnapshot) -> Vec<Arc<Server>> {
    if after.server_list.options.on_down == OnDown::Keep {
        return Vec::new();
    }
    let members = before.server_list.members.iter().zip(&before.serves);
    let served: HashMap<_, _> =
        members.map(|(member, &serves)| (Arc::as_ptr(&member.server), serves)).collect();
    // While all were down, clients may have got through to any of them.
    let is_recovery = before.is_all_down() && !after.is_all_down();
    let members = after.server_list.members.iter().zip(&after.serves);
    let idle = members.filter(|&(_, &serves)| !serves).map(|(member, _)| member);
    let is_left = |member: &&Member| {
        is_recovery
            || served.get(&Arc::as_ptr(&member.server)) == Some(&true)
            || (before.on_backups != after.on_backups && member.backup == before.on_backups)
    };
    idle.filter(is_left).map(|member| member.server.clone()).collect()
}
