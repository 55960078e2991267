//! How the frames of a lane get to the links, under the present config and health.

use std::time::{Duration, Instant};

use crate::upstream::options::{Balance, UpstreamOptions};
use crate::upstream::send::link::Link;
use crate::upstream::send::link_set::LinkSet;
use crate::upstream::spool::Destination;

/// More is read only for a link that holds less. That bounds what a crash repeats, and what the loss
/// of a server writes again.
pub const READ_AHEAD: usize = 512 << 10;
/// Frames that any server may take wait this long for the one that was chosen.
const STUCK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// They have no server that is up.
    Down,
    /// Their servers have enough to write.
    Wait,
    /// To this link.
    Direct(usize),
    /// Through the balancer. The lane is that of the `own` link, which must not divert them.
    Balanced { own: Option<usize> },
}

/// The lane of a link's new frames, if they have owners.
pub fn destination_of(link: &Link, options: &UpstreamOptions) -> Destination {
    let server = link.server().group.name().clone();
    if options.makes_copies() { Destination::Only(server) } else { Destination::Chosen(server) }
}

/// Whether a server was chosen for these frames, and new frames no longer wait for that server.
pub fn is_unplaced(destination: &Destination, links: &LinkSet) -> bool {
    let Destination::Chosen(server) = destination else { return false };
    let options = &links.server_list().options;
    !(options.waits_for_own_server()
        && !options.makes_copies()
        && links.position(server).is_some_and(|at| links.is_target(at)))
}

pub fn route(destination: &Destination, links: &LinkSet, now: Instant) -> Route {
    let options = &links.server_list().options;
    let wants_more = |link: &Link| {
        link.channel().is_some()
            && link.held() < READ_AHEAD
            && links.tight_size.is_none_or(|most| link.size() < most)
    };
    let position = destination.server().and_then(|server| links.position(server));
    let by_own_link = |route: fn(usize) -> Route| match position.filter(|&at| links.is_usable(at)) {
        Some(at) if wants_more(links.get(at)) => route(at),
        Some(_) => Route::Wait,
        None => Route::Down,
    };
    // Each server's frames were in order, and would no longer be if the balancer mixed them.
    let stays = |at: usize| {
        let link = links.get(at);
        matches!(options.balance, Balance::RoundRobin | Balance::LeastConnections | Balance::First)
            && links.serves(at)
            && (wants_more(link) || now < link.last_progress() + STUCK)
    };
    match destination {
        Destination::Only(_) => by_own_link(Route::Direct),
        Destination::Chosen(_) if !is_unplaced(destination, links) => {
            by_own_link(|at| Route::Balanced { own: Some(at) })
        }
        Destination::Chosen(_) if position.is_some_and(stays) => by_own_link(Route::Direct),
        _ if !links.has_server() => Route::Down,
        // A lone server gets the batches as they are, with no copy.
        _ if links.len() == 1 && !options.has_owners() && wants_more(links.get(0)) => {
            Route::Direct(0)
        }
        _ if options.has_owners() || links.serving().any(wants_more) => {
            Route::Balanced { own: None }
        }
        _ => Route::Wait,
    }
}
