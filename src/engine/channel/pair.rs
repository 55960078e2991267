//! Coupled channels: a client and its server on one loop. Every rule that involves a partner is here.

use std::time::Instant;

use super::state::{CloseMode, Flags, Output};
use super::table::Channels;
use super::{Channel, ChannelId, Role};
use crate::engine::event_loop::EventLoop;
use crate::engine::loop_core::LoopCore;
use crate::stats::{CloseReason, Counter, Stat};

pub(in crate::engine) fn couple(channels: &mut Channels, client: ChannelId, server: ChannelId) {
    let (Some(first), Some(second)) = (channels.get(client), channels.get(server)) else { return };
    // A stream client's half-close timeout covers both sides.
    channels[server].timeout = if first.is_datagram() { second.timeout } else { first.timeout };
    for (id, partner) in [(client, server), (server, client)] {
        channels[id].partner = Some(partner);
        mark_relayed(&mut channels[id]);
    }
}

pub(in crate::engine) fn mark_relayed(channel: &mut Channel) {
    channel.flags |= Flags::RELAYED;
}

#[inline]
fn partner_of<'a>(channels: &'a Channels, channel: &Channel) -> Option<&'a Channel> {
    channels.get(channel.partner?)
}

/// The memory that a channel and its partner hold, including their outboxes' unused capacity.
pub(in crate::engine) fn held(channels: &Channels, id: ChannelId) -> usize {
    let Some(channel) = channels.get(id) else { return 0 };
    let held = |channel: &Channel| {
        channel.held() + channel.outbox.as_ref().map_or(0, |outbox| outbox.unused_capacity)
    };
    held(channel) + partner_of(channels, channel).map_or(0, held)
}

/// What TLS holds for both. It does not pause them at the limit, since only more input frees it.
pub(in crate::engine) fn held_by_tls(channels: &Channels, id: ChannelId) -> usize {
    let pair = channels.get(id).into_iter().flat_map(|it| [Some(it), partner_of(channels, it)]);
    pair.filter_map(|channel| Some(channel?.tls()?.memory())).sum()
}

/// Counts for a server's client if it has one, and otherwise for the channel itself.
pub(in crate::engine) fn count_for_client(
    channels: &Channels,
    id: ChannelId,
    counter: impl Counter,
    amount: usize,
) {
    let Some(channel) = channels.get(id) else { return };
    let client = partner_of(channels, channel).filter(|_| channel.role == Role::Server);
    client.unwrap_or(channel).counters().add(counter, amount);
}

/// Counts bytes that will never be delivered. They are logged when the channel is released.
#[inline]
pub(in crate::engine) fn count_lost(channels: &mut Channels, id: ChannelId, bytes: usize) {
    if bytes > 0 && !channels[id].flags.contains(Flags::EXPENDABLE) {
        channels[id].extras().lost_bytes += bytes;
        count_for_client(channels, id, Stat::LostBytes, bytes);
    }
}

/// The partner, if it can take spliced bytes: nothing may be queued ahead of them.
#[inline]
pub(in crate::engine) fn splice_sink<'a>(
    channels: &'a Channels,
    source: &Channel,
) -> Option<&'a Channel> {
    partner_of(channels, source).filter(|sink| sink.outbox.is_none() && sink.accepts_writes())
}

/// When the channel last made progress. Its partner's progress counts until the channel closes.
pub(super) fn last_progress(channels: &mut Channels, id: ChannelId, now: Instant) -> Instant {
    let channel = &mut channels[id];
    let own = channel.last_progress(now);
    let partner = channel.partner.filter(|_| !channel.is_closing());
    partner
        .and_then(|partner| channels.get_mut(partner))
        .map_or(own, |partner| own.max(partner.last_progress(now)))
}

/// Whether an immediate close ends a relayed stream before the partner's FIN has been passed on.
pub(super) fn is_truncated(channel: &Channel) -> bool {
    channel.flags.contains(Flags::RELAYED)
        && channel.lifecycle.output() != Output::Ended
        && channel.close_mode().is_immediate()
}

/// Closes the partner of a channel that has closed, for the same reason and in the same mode.
pub(in crate::engine) fn close_partner(
    event_loop: &mut EventLoop,
    id: ChannelId,
    reason: CloseReason,
    mode: CloseMode,
) {
    if let Some(partner) = event_loop.channels[id].partner {
        event_loop.close(partner, reason, mode);
    }
}

/// Releases the partner of a channel that has just closed, without waiting for the partner's output.
/// It is deferred, so that the close reaches the partner first.
pub(super) fn release_partner(channel: &Channel, core: &mut LoopCore) {
    let Some(partner) = channel.partner else { return };
    core.defer(move |event_loop| {
        if let Some(partner) = event_loop.channels.get_mut(partner) {
            partner.release_soon(&mut event_loop.core);
        }
    });
}
