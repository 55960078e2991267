//! A sender's checks of what its servers have acknowledged, and what it does about a silent one.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::delivery::ACK_INTERVAL;
use super::io::Io;
use super::link::Link;
use super::link_set::LinkSet;
use super::reconnect::Loss;
use crate::stats::CloseReason;
use crate::upstream::options::UpstreamOptions;
use crate::upstream::pool::Pool;

const DEFAULT_ACK_TIMEOUT: Duration = Duration::from_secs(30);
/// The sender is not told when a handler writes a heartbeat, so it checks for one this often.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(2);

/// What the sender's own state means for its checks.
#[derive(Clone, Copy)]
pub struct AckPolicy {
    /// The upstream has handlers of its own, which may write when no frame does.
    pub has_heartbeats: bool,
    /// Only acknowledgements keep it from closing, so they are checked for sooner.
    pub is_closing: bool,
    /// It does not wait for servers that are down.
    pub gives_up: bool,
}

pub fn next_check(link: &Link, policy: AckPolicy) -> Option<Instant> {
    let last = link.delivery().last_check();
    if !link.delivery().awaits_acks() {
        let is_open_tcp = link.channel().is_some() && link.server().address.is_tcp();
        return (policy.has_heartbeats && is_open_tcp).then(|| last + HEARTBEAT_INTERVAL);
    }
    let idle = last.saturating_duration_since(link.last_progress());
    Some(
        last + if policy.is_closing {
            idle.clamp(SHORTEST_INTERVAL, ACK_INTERVAL)
        } else {
            ACK_INTERVAL
        },
    )
}

/// Checks the links that are due.
pub fn check(io: &mut impl Io, pool: &Arc<Pool>, links: &mut LinkSet, policy: AckPolicy) {
    let options = links.server_list().options.clone();
    let timeout = options.socket.ack_timeout.map_or(Some(DEFAULT_ACK_TIMEOUT), |set| set.0);
    let is_silent = |link: &Link| timeout.is_some_and(|limit| link.delivery().silence() >= limit);
    let mut has_silent = false;
    for link in links.all_mut() {
        if next_check(link, policy).is_some_and(|due| due <= io.now()) {
            link.check_acks(io, pool);
            link.publish(io);
            has_silent |= is_silent(link);
        }
        if link.is_waiting_out() && !is_silent(link) {
            link.set_waiting_out(io, false);
            pool.note_alive(link.server());
        }
    }
    let Some(timeout) = timeout.filter(|_| has_silent) else { return };
    // In a partition every server falls silent at about the same time, and none can take over.
    let is_answering = |link: &&Link| {
        link.channel().is_some()
            && !(link.is_lost() || link.is_draining())
            && link.server().is_up()
            && link.delivery().silence() < timeout / 2
    };
    let answering: Vec<_> =
        links.all().filter(is_answering).map(|it| it.server().clone()).take(2).collect();
    let mut has_lost = false;
    for link in links.all_mut().filter(|link| is_silent(link)) {
        let has_substitute = answering.iter().any(|other| !Arc::ptr_eq(other, link.server()));
        // A draining link's silence may date from an outage that is over.
        if !link.is_draining() && !link.is_waiting_out() {
            let message =
                format!("nothing was acknowledged for {}", humantime::format_duration(timeout));
            io.eject(pool, link.server(), &io::Error::new(io::ErrorKind::TimedOut, message));
        }
        if should_give_up(&options, has_substitute) || policy.gives_up || link.delivery().is_empty()
        {
            give_up(io, pool, link);
            has_lost = true;
        } else if !link.is_waiting_out() {
            link.set_waiting_out(io, true);
        }
    }
    if has_lost {
        links.mark_stale();
    }
}

/// Giving up a connection costs its unacknowledged frames, while waiting costs none.
fn should_give_up(options: &UpstreamOptions, has_substitute: bool) -> bool {
    options.socket.ack_timeout.is_some()
        || options.resend
        || (has_substitute && !options.waits_for_own_server())
}

fn give_up(io: &mut impl Io, pool: &Pool, link: &mut Link) {
    let Some(channel) = link.channel() else { return };
    let end = io.progress(channel);
    io.abort(channel, CloseReason::AckTimeout);
    link.lost(pool, end, Loss::Local, io.now());
    link.publish(io);
}
