//! Closes clients' connections to a server that traffic has left.

use std::collections::HashMap;
use std::sync::Arc;

use super::health::State;
use super::options::{OnDown, OnRemove};
use super::pool_state::Mode;
use super::server::Server;
use super::server_list::ServerList;
use super::snapshot::HealthSnapshot;
use crate::engine::{Channel, CloseMode, EventLoop};
use crate::stats::CloseReason;

/// The servers that a change leaves without connections.
pub(super) fn to_close(
    before: &HealthSnapshot,
    after: &HealthSnapshot,
) -> Vec<(Arc<Server>, CloseReason)> {
    let options = &after.server_list.options;
    let members = before.server_list.members.iter().enumerate();
    let mut earlier: HashMap<_, _> =
        members.map(|(at, member)| (member.server.serial, at)).collect();
    // While all were down, clients may have got through to any of them.
    let is_recovery = before.is_all_down() && !after.is_all_down();
    let mut closing = Vec::new();
    for (at, member) in after.server_list.members.iter().enumerate() {
        let Some(was) = earlier.remove(&member.server.serial) else { continue };
        let is_ejected = before.states[was] == State::Up && after.states[at] != State::Up;
        let has_moved =
            before.tier() != after.tier() && before.server_list.members[was].tier == before.tier();
        let is_left = after.modes[at] == Mode::Enabled
            && !after.takes_clients(at)
            && (is_recovery || has_moved || before.takes_clients(was));
        if after.modes[at] == Mode::Disabled && before.modes[was] != Mode::Disabled {
            closing.push((member.server.clone(), CloseReason::ServerDisabled));
        } else if options.on_down == OnDown::Close
            && (is_ejected || is_left || is_back_as_standby(before.modes[was], after, at))
        {
            closing.push((member.server.clone(), CloseReason::ServerDown));
        }
    }
    let removed = earlier.into_values().filter(|_| options.on_remove == OnRemove::Close);
    closing.extend(
        removed.map(|was| {
            (before.server_list.members[was].server.clone(), CloseReason::ServerRemoved)
        }),
    );
    closing
}

/// A draining server keeps its clients. That ends if it is enabled while others have the traffic.
fn is_back_as_standby(mode_before: Mode, after: &HealthSnapshot, at: usize) -> bool {
    mode_before == Mode::Draining && after.modes[at] == Mode::Enabled && !after.takes_clients(at)
}

/// A sender's link to a server that is alive stays open. It gets no new frames, and a reset would
/// destroy those that it has written.
pub fn close_connections(event_loop: &mut EventLoop, server: &Server, reason: CloseReason) {
    let keeps_links = server.is_up() || reason != CloseReason::ServerDown;
    for id in event_loop.members(&server.group) {
        if !(keeps_links && event_loop.channel(id).is_some_and(Channel::is_shared)) {
            event_loop.close(id, reason, CloseMode::Immediate);
        }
    }
}

/// After a DNS change, ends the UDP sessions to addresses that a name no longer has, since nothing
/// else would. A client's next datagram opens a new one. Senders replace their own links. With
/// `on_remove = "close"` it ends the streams too.
pub fn close_moved(event_loop: &mut EventLoop, server_list: &ServerList) {
    let options = &server_list.options;
    let (reason, mode) = match options.on_remove {
        _ if options.is_datagram() => (CloseReason::ServerDown, CloseMode::Graceful),
        OnRemove::Close if options.via.is_none() => {
            (CloseReason::ServerRemoved, CloseMode::Immediate)
        }
        _ => return,
    };
    let members: HashMap<_, _> = server_list
        .members
        .iter()
        .map(|member| (Arc::as_ptr(&member.server.group), member))
        .collect();
    let has_moved = |channel: &Channel| {
        let member = members.get(&Arc::as_ptr(channel.group())).filter(|_| !channel.is_shared());
        member.zip(channel.peer().0).is_some_and(|(member, peer)| member.has_left(peer.ip()))
    };
    let moved: Vec<_> =
        event_loop.channels().filter(|(_, channel)| has_moved(channel)).map(|(id, _)| id).collect();
    moved.into_iter().for_each(|id| event_loop.close(id, reason, mode));
}
