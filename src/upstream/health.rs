//! Ejecting servers and bringing them back: by active checks, and by what connects report.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::connect::dial::is_shortage;
use super::options::{HealthOptions, UpstreamOptions};
use super::pool::Pool;
use super::probe::probe;
use super::server::Server;
use crate::engine::{EventLoop, Repeat};
use crate::stats::Stat;

pub(super) const FIRST_BACKOFF: Duration = Duration::from_millis(100);
pub(super) const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

impl Pool {
    /// A connect has worked. For UDP that proves nothing: only a reply does.
    pub(super) fn note_connected(self: &Arc<Self>, server: &Server) {
        if !server.address.is_datagram() {
            self.note_alive(server);
        }
    }

    pub fn note_alive(self: &Arc<Self>, server: &Server) {
        if server.failed_connects.load(Relaxed) > 0 {
            server.failed_connects.store(0, Relaxed);
        }
        // With active checks, it takes `rise` of those.
        if !server.is_up() && self.server_list().options.health.is_none() {
            self.set_up(server, true);
        }
    }

    /// A connect has failed, or a UDP server's port is closed.
    pub fn note_failure(
        self: &Arc<Self>,
        event_loop: &mut EventLoop,
        server: &Arc<Server>,
        error: &io::Error,
    ) {
        let options = self.server_list().options.clone();
        self.doubt_address(server, error);
        server.counters().add(Stat::ConnectFailures, 1);
        server.last_error.store(Some(Arc::new(error.to_string())));
        if server.is_up() {
            tracing::warn!(upstream = self.name, server = server.identity(), %error, "cannot reach a server");
        }
        let fall =
            options.health.as_ref().map_or(HealthOptions::default().fall, |health| health.fall);
        if server.failed_connects.fetch_add(1, Relaxed).saturating_add(1) >= fall
            && self.set_up(server, false)
        {
            self.retry_later(event_loop, server, &options, FIRST_BACKOFF);
        }
    }

    /// The server's name may have moved, or it may listen on another of the name's addresses.
    fn doubt_address(self: &Arc<Self>, server: &Arc<Server>, error: &io::Error) {
        if server.address.is_datagram() && error.kind() != io::ErrorKind::TimedOut {
            server.first_address.store(server.last_address.load(Relaxed) + 1, Relaxed);
        }
        let server_list = self.server_list();
        let member = server_list.members.iter().find(|member| Arc::ptr_eq(&member.server, server));
        let name = member.and_then(|member| member.name.as_ref());
        if let Some(name) = name.filter(|name| !name.was_resolved_lately()) {
            self.refresh(name);
        }
    }

    pub(super) fn start_checks(
        self: &Arc<Self>,
        event_loop: &mut EventLoop,
        options: &Arc<UpstreamOptions>,
    ) {
        match &options.health {
            Some(health) => self.repeat(
                event_loop,
                Repeat::FixedRate(health.interval.0),
                options,
                Self::check_all,
            ),
            None => self.members().iter().for_each(|member| {
                self.retry_later(event_loop, &member.server, options, FIRST_BACKOFF)
            }),
        }
    }

    /// Without active checks, finds out when an ejected server is back. It uses a connect of its own,
    /// since a client's would put writers on two servers.
    fn retry_later(
        self: &Arc<Self>,
        event_loop: &mut EventLoop,
        server: &Arc<Server>,
        options: &Arc<UpstreamOptions>,
        delay: Duration,
    ) {
        if options.health.is_some() || server.is_up() {
            return;
        }
        // A UDP server can only be given another chance, which costs datagrams if it is still away.
        let delay = if options.is_datagram() { LONGEST_BACKOFF } else { delay };
        let (pool, server, options) = (Arc::downgrade(self), server.clone(), options.clone());
        event_loop.schedule(delay, move |event_loop| {
            let Some(pool) = pool.upgrade().filter(|pool| pool.has(&options) && !server.is_up())
            else {
                return;
            };
            let server_list = pool.server_list();
            let Some(member) =
                server_list.members.iter().position(|member| Arc::ptr_eq(&member.server, &server))
            else {
                return;
            };
            let next_delay = (delay * 2).min(LONGEST_BACKOFF);
            if server_list.members.len() == 1 && !options.is_datagram() {
                // Every client tries a lone server anyway.
                return pool.retry_later(event_loop, &server, &options, LONGEST_BACKOFF);
            }
            let timeout = options.connect_timeout.0.unwrap_or(LONGEST_BACKOFF);
            probe(
                event_loop,
                &pool.clone(),
                &server_list,
                member,
                timeout,
                move |event_loop, outcome| match outcome {
                    Ok(()) => {
                        pool.set_up(&server, true);
                        pool.note_connected(&server);
                    }
                    Err(_) => pool.retry_later(event_loop, &server, &options, next_delay),
                },
            );
        });
    }

    fn check_all(self: &Arc<Self>, event_loop: &mut EventLoop) {
        let server_list = self.server_list();
        let Some(HealthOptions { timeout, rise, fall, .. }) = server_list.options.health else {
            return;
        };
        for (index, member) in server_list.members.iter().enumerate() {
            if member.server.is_being_checked.swap(true, Relaxed) {
                continue;
            }
            let (pool, server) = (self.clone(), member.server.clone());
            probe(event_loop, self, &server_list, index, timeout.0, move |_, outcome| {
                server.is_being_checked.store(false, Relaxed);
                match &outcome {
                    Err(error) if is_shortage(error) => return,
                    Err(error) => {
                        pool.doubt_address(&server, error);
                        server.last_error.store(Some(Arc::new(format!("health check: {error}"))))
                    }
                    Ok(()) => {}
                }
                let passed = outcome.is_ok();
                let needed = if passed { rise } else { fall };
                if passed == server.is_up() {
                    server.contrary_checks.store(0, Relaxed);
                } else if server.contrary_checks.fetch_add(1, Relaxed) + 1 >= needed {
                    server.failed_connects.store(0, Relaxed);
                    pool.set_up(&server, passed);
                }
            });
        }
    }
}
