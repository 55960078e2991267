//! Checks an upstream's `ring` and `replicas` against its servers, and sets the ring's defaults.

use std::collections::HashMap;

use super::table;
use crate::document::{Node, Report};
use crate::upstream::{Balance, Key, Ring, Unavailable, UpstreamOptions};
use crate::values::ByteString;

pub(super) fn finish(options: &mut UpstreamOptions, upstream: Node, report: &mut Report) {
    if report.has_error_at(upstream, "ring") {
        return;
    }
    let distinct = check_servers(options, upstream, report);
    if options.ring == Ring::Ketama && upstream.get("key").is_none() {
        options.key = Key::RedisKey;
    }
    if options.key != Key::RedisKey && !report.has_error_at(upstream, "key") {
        table::refuse(upstream, "hash_tag", "`key = \"redis_key\"`", report);
    }
    if options.balance != Balance::Hash {
        return;
    }
    let has_unknown_count = options.servers.iter().any(|server| server.expand)
        || options.servers.is_empty()
        || report.has_error_at(upstream, "servers");
    if options.replicas as usize > distinct.max(1) && !has_unknown_count {
        let which = match distinct == options.servers.len() {
            true => "",
            false => ", not counting backups and those that get no keys",
        };
        let message = format!("`replicas` is more than the number of servers, {distinct}{which}");
        report.error(upstream.span_of("replicas"), message);
    }
    if options.ring == Ring::Rendezvous && options.key != Key::RedisKey {
        return;
    }
    if upstream.get("unavailable").is_none() {
        options.unavailable = Unavailable::Queue;
    }
    if options.key == Key::ClientIp {
        if upstream.get("key").is_some() && !report.has_error_at(upstream, "key") {
            let message = format!("`{}` hashes a part of each frame, not the client", options.ring);
            report.error(upstream.span_of("key"), message);
        }
        options.key = Key::Until(ByteString::new(" "));
    }
}

/// Returns the number of primary servers that get keys.
fn check_servers(options: &UpstreamOptions, upstream: Node, report: &mut Report) -> usize {
    let (ring, mut labels, mut distinct) = (options.ring, HashMap::new(), 0);
    for (server, node) in options.servers.iter().zip(report.items_read(upstream.get("servers"))) {
        if !ring.is_graphite() {
            let need = "a Graphite `ring`: `carbon_ch`, `fnv1a_ch` or `jump_fnv1a_ch`";
            table::refuse(node, "instance", need, report);
        } else if server.weight != 1 {
            let message =
                format!("`{ring}` gives every server the same share, so it has no `weight`");
            report.error(node.span_of("weight"), message);
        }
        if let (Some(instance), Some(node)) = (&server.instance, node.get("instance")) {
            table::check_name(instance, node, report);
        }
        let is_circle = matches!(ring, Ring::CarbonCh | Ring::Fnv1aCh);
        let carbon_node = server.carbon_node(&server.address);
        if server.expand && ring == Ring::Fnv1aCh && carbon_node.instance.is_some() {
            let message = "`fnv1a_ch` knows a server by its `instance` or `name` alone, so one of \
                           the addresses that `expand` finds would get all their keys";
            report.error(node.span_of("expand"), message);
        }
        let label = (server.backup, carbon_node.label(ring, 0));
        match is_circle.then(|| labels.insert(label, server.identity())).flatten() {
            // carbon-c-relay accepts this too, so a cluster may depend on it.
            Some(other) => {
                let message = format!(
                    "`{ring}` cannot tell this server from `{other}`, so one of them gets no keys; \
                     give each an `instance` of its own"
                );
                report.warn(node.span(), message);
            }
            None => distinct += usize::from(!server.backup),
        }
    }
    distinct
}
