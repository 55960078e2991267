//! Closes clients' connections to a server that traffic has left.

use std::collections::HashMap;
use std::sync::Arc;

use super::options::OnDown;
use super::server::Server;
use super::server_list::{HealthSnapshot, Member, ServerList};
use crate::engine::{Channel, CloseMode, EventLoop};
use crate::stats::CloseReason;

/// With `on_down = "close"`, the servers that must be left without connections.
pub(super) fn to_close(before: &HealthSnapshot, after: &HealthSnapshot) -> Vec<Arc<Server>> {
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

/// A sender's link to a server that is alive stays open. It gets no new frames, and a reset would
/// destroy those that it has written.
pub fn close_connections(event_loop: &mut EventLoop, server: &Server) {
    for id in event_loop.members(&server.group) {
        if !(server.is_up() && event_loop.channel(id).is_some_and(Channel::is_shared)) {
            event_loop.close(id, CloseReason::ServerDown, CloseMode::Immediate);
        }
    }
}

/// After a DNS change, ends the UDP sessions to addresses that a name no longer has, since nothing
/// else would. A client's next datagram opens a new one. Senders replace their own links.
pub fn close_moved_sessions(event_loop: &mut EventLoop, server_list: &ServerList) {
    let named = server_list.members.iter().filter(|member| member.server.address.is_datagram());
    let members: HashMap<_, _> =
        named.map(|member| (Arc::as_ptr(&member.server.group), member)).collect();
    let has_moved = |channel: &Channel| {
        let member = members.get(&Arc::as_ptr(channel.group())).filter(|_| !channel.is_shared());
        member.zip(channel.peer().0).is_some_and(|(member, peer)| member.has_left(peer.ip()))
    };
    let moved: Vec<_> =
        event_loop.channels().filter(|(_, channel)| has_moved(channel)).map(|(id, _)| id).collect();
    moved
        .into_iter()
        .for_each(|id| event_loop.close(id, CloseReason::ServerDown, CloseMode::Graceful));
}
