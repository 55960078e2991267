//! Whether what a pipeline carries can be delivered to a target.

use super::spec::{Destination, Entry, Flow, no_frame_can_pass};
use super::target::{Per, Target};
use crate::document::Report;
use crate::engine::MAX_DATAGRAM;
use crate::framing::Codec;
use crate::protocol::{Opaque, Protocol, Redis};
use crate::upstream::{Balance, Key, Unavailable, UpstreamOptions};
use crate::values::{nearest, unknown_name};

/// Checks an entry that has the options `to` and `per`.
pub fn check(to: &Target, per: Per, flow: &Flow, entry: &Entry, report: &mut Report) {
    let bare;
    let destination = match to {
        Target::Address(server) => {
            bare = UpstreamOptions::from(server.clone());
            Destination { options: &bare, pipeline: None }
        }
        Target::Upstream(name) => match flow.upstreams.get(name.as_str()) {
            Some(Some(destination)) => *destination,
            // Finding a near match is slow, so skip it once the report is full.
            None if !report.is_full() => {
                return report.error(entry.span_of("to"), unknown_upstream(name, flow));
            }
            _ => return,
        },
    };
    if let Some(message) = conflict_with_per(to, per, destination.options) {
        report.error(entry.span_of("to"), message);
    }
    if flow.is_unframed() {
        check_unframed(to, per, destination, entry, report);
    } else if !flow.has_gaps && !destination.pipeline.is_some_and(|own| own.has_gaps) {
        check_framed(to, per, destination, flow, entry, report);
        if per == Per::Request {
            check_requests(to, destination, flow, entry, report);
        }
    }
}

fn unknown_upstream(name: &str, flow: &Flow) -> String {
    let names: Vec<_> = flow.upstreams.keys().copied().collect();
    let message = unknown_name("upstream", name, &names);
    match nearest(name, &names) {
        Some(_) => message,
        None => format!("{message} (an address needs a port, as in `host:port`)"),
    }
}

fn conflict_with_per(to: &Target, per: Per, options: &UpstreamOptions) -> Option<String> {
    let (setting, needed) = match per {
        Per::Frame | Per::Request if options.send_proxy.is_some() => {
            ("`send_proxy`", Per::Connection)
        }
        Per::Frame | Per::Connection if options.key == Key::RedisKey => {
            ("`key = \"redis_key\"`", Per::Request)
        }
        Per::Frame => return None,
        Per::Request if options.balance == Balance::All => ("`balance = \"all\"`", Per::Frame),
        Per::Request if options.replicas > 1 => ("`replicas`", Per::Frame),
        Per::Request => (options.max_datagram.map(|_| "`max_datagram`")?, Per::Frame),
        Per::Connection if options.balance == Balance::All => ("`balance = \"all\"`", Per::Frame),
        Per::Connection if options.ring.is_graphite() => ("a Graphite `ring`", Per::Frame),
        Per::Connection if options.replicas > 1 => ("`replicas`", Per::Frame),
        Per::Connection if options.key != Key::ClientIp => ("a payload `key`", Per::Frame),
        Per::Connection if options.unavailable == Unavailable::Queue => {
            ("`unavailable = \"queue\"`", Per::Frame)
        }
        Per::Connection => (options.max_datagram.map(|_| "`max_datagram`")?, Per::Frame),
    };
    Some(format!("upstream `{to}` has {setting}, which needs `per = \"{needed}\"` here"))
}

fn check_unframed(to: &Target, per: Per, into: Destination, entry: &Entry, report: &mut Report) {
    let (option, what) = if per != Per::Connection {
        ("per", format!("`per = \"{per}\"`"))
    } else if into.options.is_datagram() {
        ("to", format!("`{to}` is UDP, and"))
    } else if into.pipeline.is_some_and(|own| own.codec().is_some()) {
        ("to", format!("upstream `{to}` has a framer, and"))
    } else {
        return;
    };
    let remedy = "put a framer such as `line` earlier in this pipeline";
    report.error(entry.span_of(option), format!("{what} needs frames; {remedy}"));
}

fn check_framed(
    to: &Target,
    per: Per,
    into: Destination,
    flow: &Flow,
    entry: &Entry,
    report: &mut Report,
) {
    let span = entry.span_of("to");
    let outgoing = into.pipeline.map_or_else(|| flow.codec.clone(), |own| own.codec());
    let receiver = format!("`{to}`");
    if into.options.is_datagram() {
        let largest = into.options.max_datagram.map_or(MAX_DATAGRAM, |size| size.0);
        let shortest = *flow.shape.lengths.start();
        let packer =
            outgoing.filter(|codec| into.options.max_datagram.is_some() && codec.is_line());
        if into.options.max_datagram.is_some() && packer.is_none() {
            let message = format!(
                "upstream `{to}` has `max_datagram`, which needs the `line` framer: its own, or \
                 without a `pipeline` this listener's"
            );
            report.error(span.clone(), message);
        } else if shortest > largest {
            let reason = format!(
                "each payload has at least {shortest} bytes, and a datagram at most {largest}"
            );
            report.warn(span.clone(), no_frame_can_pass(&receiver, &reason));
        } else if let Some(codec) = packer {
            flow.warn_if_all_refused(&*codec, &receiver, span.clone(), report);
        }
    } else if let Some(codec) = outgoing {
        match into.pipeline {
            Some(_) => flow.warn_if_all_refused(&*codec, &receiver, span.clone(), report),
            None => flow.require_writable(&receiver, span.clone(), report),
        }
    } else {
        let frames = if flow.is_datagram { "datagrams" } else { "frames" };
        let place = match into.pipeline {
            Some(_) => "in the upstream's `pipeline`",
            None => "earlier in this pipeline",
        };
        let message = format!(
            "`{to}` is a stream, where {frames} would run together; put a framer such as `line` \
             {place}"
        );
        report.error(span.clone(), message);
    }

    let converts_replies = into.pipeline.is_some() || into.options.is_datagram();
    let has_replies = entry.is_last && per != Per::Frame && !flow.is_datagram;
    if has_replies
        && converts_replies
        && let Some(reason) = flow.codec.as_ref().and_then(|own| own.cannot_write())
    {
        report.warn(span, format!("replies from `{to}` cannot reach the client: {reason}"));
    }
}

fn check_requests(to: &Target, into: Destination, flow: &Flow, entry: &Entry, report: &mut Report) {
    let protocol = |codec: Option<&dyn Codec>| {
        codec.map_or(&Opaque as &dyn Protocol, |it| it.payload_rules().protocol)
    };
    let (client, own) = (
        protocol(flow.codec.as_deref()),
        protocol(into.pipeline.and_then(|it| it.codec()).as_deref()),
    );
    let names = [client.name(), own.name()];
    let is_redis = client.name() == Redis::NAME;
    let has_id = into.options.requests.id.is_some()
        || [client, own].iter().any(|it| it.traits().id.is_some());
    let message = if names[0] != names[1] && !names.contains(&Opaque::NAME) {
        format!(
            "upstream `{to}` has the `{}` framer, and these requests are `{}`",
            names[1], names[0]
        )
    } else if !is_redis && (own.name() == Redis::NAME || into.options.key == Key::RedisKey) {
        format!(
            "upstream `{to}` takes Redis commands, which need the `redis` framer earlier in this pipeline"
        )
    } else if is_redis && (flow.is_datagram || into.options.is_datagram()) {
        "`redis` requests work on streams only, and this is UDP".into()
    } else if into.options.is_datagram() && !has_id {
        format!(
            "`{to}` is UDP, where replies can be lost or overtake each other, so requests need an id; set \
             `requests.id` in an upstream, or use the `dns` or `modbus` framer"
        )
    } else {
        return;
    };
    report.error(entry.span_of("to"), message);
}
