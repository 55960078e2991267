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
use super::server_list::{Member, Roster, View, Wire};
use crate::engine::{EventLoop, Repeat};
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
    pub(super) view: ArcSwap<View>,
    pub(super) turn: AtomicUsize,
    /// How often standing connections have been told to make way for new ones.
    pub(super) renewals: AtomicUsize,
    is_removed: AtomicBool,
    /// Orders changes of the view. Traffic only reads the view, and never takes this.
    changing: Mutex<()>,
}

impl Pool {
    /// Nothing is resolved or checked until [`Self::configure`].
    pub fn new(
        name: &str,
        options: &UpstreamOptions,
        wire: Option<Wire>,
        network: &Arc<Network>,
    ) -> Arc<Self> {
        let roster = Roster::new(Arc::new(options.clone()), wire, None);
        Arc::new(Self {
            name: name.into(),
            counters: Counters::default(),
            unassigned_bytes: 0.into(),
            network: network.clone(),
            view: ArcSwap::from_pointee(View::new(Arc::new(roster), false)),
            turn: 0.into(),
            renewals: 0.into(),
            is_removed: false.into(),
            changing: Mutex::new(()),
        })
    }

    /// Takes new settings, and starts the lookups and checks that they call for.
    pub fn configure(self: &Arc<Self>, options: &UpstreamOptions, wire: Option<Wire>) {
        let options = Arc::new(options.clone());
        self.change(|view| {
            view.failed_back(Arc::new(Roster::new(options.clone(), wire, Some(&view.roster))))
        });
        // Begun here and not by the timer, so that the first client finds a lookup to wait for.
        self.refresh_names();
        let pool = self.clone();
        self.network.workers.next().execute(move |event_loop| {
            if !pool.roster().names.is_empty() {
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
        self.view.load().on_backups
    }

    /// Ends a stay on the backups, if another server is up.
    pub fn fail_back(self: &Arc<Self>) {
        if self.is_on_backups() {
            self.change(|view| view.failed_back(view.roster.clone()));
        }
    }

    /// A client has got through to `member`. If all are down, its side is now the one that serves.
    pub(super) fn follow_last_resort(self: &Arc<Self>, member: &Member) {
        let moves = |view: &View| view.is_all_down() && view.on_backups != member.backup;
        if moves(&self.view.load()) {
            self.change(|view| {
                let on_backups = if moves(view) { member.backup } else { view.on_backups };
                View::new(view.roster.clone(), on_backups)
            });
        }
    }

    /// The config no longer has this pool. Its remaining clients keep its last servers.
    pub fn remove(&self) {
        self.is_removed.store(true, Relaxed);
    }

    pub fn members(&self) -> Vec<Member> {
        self.view.load().roster.members.clone()
    }

    /// The most that may wait for all its servers together.
    pub fn capacity(&self) -> usize {
        let roster = &self.view.load().roster;
        roster.options.queue.0.saturating_mul(roster.members.len())
    }

    pub(super) fn roster(&self) -> Arc<Roster> {
        self.view.load().roster.clone()
    }

    pub(super) fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }

    /// Whether the pool still runs on these very options.
    pub(super) fn has(&self, options: &Arc<UpstreamOptions>) -> bool {
        Arc::ptr_eq(&self.view.load().roster.options, options)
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
        self.roster().names.values().for_each(|name| self.refresh(name));
    }

    pub(super) fn refresh(self: &Arc<Self>, name: &Arc<HostName>) {
        let pool = self.clone();
        name.refresh(&self.network.resolver, move || pool.renew_roster());
    }

    fn renew_roster(self: &Arc<Self>) {
        self.change(|view| {
            let Roster { options, wire, .. } = &*view.roster;
            let roster = Roster::new(options.clone(), wire.clone(), Some(&view.roster));
            View::new(Arc::new(roster), view.on_backups)
        });
    }

    /// Replaces its standing connections, each once it has written what it began.
    pub fn renew_connections(self: &Arc<Self>) {
        self.renewals.fetch_add(1, Relaxed);
        self.renew_roster();
    }

    pub fn has_local_servers(&self) -> bool {
        self.roster().options.servers.iter().any(|server| server.address.is_local())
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
            self.change(|view| View::new(view.roster.clone(), view.on_backups));
        }
        changed
    }

    fn change(self: &Arc<Self>, next: impl FnOnce(&View) -> View) {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let before = self.view.load_full();
        let after = Arc::new(next(&before));
        if after.on_backups != before.on_backups {
            let to = if after.on_backups { "to the backups" } else { "back from the backups" };
            tracing::warn!(upstream = self.name, "traffic moves {to}");
        }
        let closing = to_close(&before, &after);
        self.view.store(after);
        let pool = self.clone();
        self.network.workers.broadcast(move |event_loop| {
            closing
                .iter()
                .for_each(|server| event_loop.close_group(&server.group, CloseReason::ServerDown));
            if let Some(notify) = event_loop.local::<Watcher>().0.get() {
                notify(event_loop, &pool);
            }
        });
    }
}

/// With `on_down = "close"`, the servers that must be left without connections.
fn to_close(before: &View, after: &View) -> Vec<Arc<Server>> {
    if after.roster.options.on_down == OnDown::Keep {
        return Vec::new();
    }
    let members = before.roster.members.iter().zip(&before.serves);
    let served: HashMap<_, _> =
        members.map(|(member, &serves)| (Arc::as_ptr(&member.server), serves)).collect();
    // While all were down, clients may have got through to any of them.
    let is_recovery = before.is_all_down() && !after.is_all_down();
    let members = after.roster.members.iter().zip(&after.serves);
    let idle = members.filter(|&(_, &serves)| !serves).map(|(member, _)| member);
    let is_left = |member: &&Member| {
        is_recovery
            || served.get(&Arc::as_ptr(&member.server)) == Some(&true)
            || (before.on_backups != after.on_backups && member.backup == before.on_backups)
    };
    idle.filter(is_left).map(|member| member.server.clone()).collect()
}
