//! Warns of a framer's options that have nothing to act on where the framer stands.

use super::plan::{ListenerPlan, UpstreamPlan};
use crate::document::Report;
use crate::handlers::{Destinations, Entries, Entry, Per, Target};

pub(super) fn check_listener(plan: &ListenerPlan, upstreams: &Destinations, report: &mut Report) {
    let has_streams = plan.bind.iter().any(|address| !address.is_datagram());
    if !plan.bind.is_empty() {
        check_pipeline(&plan.pipeline, has_streams, upstreams, report);
    }
}

fn check_pipeline(
    pipeline: &Entries,
    has_streams: bool,
    upstreams: &Destinations,
    report: &mut Report,
) {
    for (index, entry) in pipeline.iter().enumerate() {
        for (_, branch) in entry.spec.branches() {
            check_pipeline(branch, has_streams, upstreams, report);
        }
        let Some(codec) = entry.spec.codec().filter(|_| !pipeline.has_gaps) else { continue };
        if !has_streams && !codec.splits_datagrams() {
            for option in ["flush_partial", "on_corrupt"] {
                warn(entry, option, "on UDP, where each datagram is one frame", report);
            }
        }
        let sends = |later: &Entry| {
            later.spec.target().is_some_and(|(to, _)| inherits_framing(to, upstreams))
        };
        let writes = |later: &Entry| {
            (has_streams && may_answer(later))
                || sends(later)
                || later.spec.branches().iter().any(|(_, route)| route.iter().any(sends))
        };
        if !pipeline[index + 1..].iter().any(writes) {
            let why = "here, since this framer writes nothing; give it to the framer in the \
                       upstream's `pipeline`";
            warn(entry, "on_newline", why, report);
        }
    }
}

/// Whether the handler may write to the client.
fn may_answer(entry: &Entry) -> bool {
    match entry.spec.target() {
        Some((_, per)) => entry.is_last && per != Per::Frame,
        None => matches!(entry.name, "echo" | "idle") || entry.spec.routes_per() == Per::Request,
    }
}

/// Whether frames for `to` are written by the listener's framer. An unknown upstream's may be.
fn inherits_framing(to: &Target, upstreams: &Destinations) -> bool {
    match to {
        Target::Address(server) => !server.address.is_datagram(),
        Target::Upstream(name) => {
            upstreams.get(name.as_str()).copied().flatten().is_none_or(|to| {
                to.pipeline.is_none()
                    && (!to.options.is_datagram() || to.options.max_datagram.is_some())
            })
        }
    }
}

/// `has_replies` says whether some client gets this upstream's replies.
pub(super) fn check_upstream(plan: &UpstreamPlan, has_replies: bool, report: &mut Report) {
    for entry in plan.pipeline.iter().flat_map(|pipeline| pipeline.iter()) {
        if plan.options.is_datagram() && plan.options.max_datagram.is_none() {
            warn(entry, "on_newline", "toward UDP without `max_datagram`", report);
        }
        if has_replies {
            continue;
        }
        let why = "here, since it is for reading and this upstream's replies are dropped";
        warn(entry, "on_corrupt", why, report);
        if entry.name == "syslog" {
            ["delimiters", "flush_partial"].iter().for_each(|key| warn(entry, key, why, report));
        }
    }
}

fn warn(entry: &Entry, option: &str, why: &str, report: &mut Report) {
    if let Some(written) = entry.options.iter().find(|written| written.key == option) {
        report.warn(written.span.clone(), format!("`{option}` has no effect {why}"));
    }
}
