//! Whether the handlers of a pipeline can work in their order.

use super::spec::{Entries, Flow};
use crate::document::Report;

/// Checks a listener's `pipeline` and its branches for one transport.
pub fn check_listener_pipeline(entries: &Entries, flow: Flow, report: &mut Report) {
    let end = entries.iter().position(|entry| entry.is_last);
    match end {
        Some(end) if end + 1 < entries.len() => {
            let (last, next) = (entries[end].name, &entries[end + 1]);
            let message =
                format!("`{last}` ends the pipeline, so `{}` is never reached", next.name);
            report.error(next.span.clone(), message);
        }
        None if !entries.has_gaps => {
            let span = entries.last().map_or(&entries.span, |entry| &entry.span).clone();
            report.error(span, "a pipeline must end in `echo`, `discard`, `forward` or `route`");
        }
        _ => {}
    }
    check_handlers(entries, flow, report);
}

/// Lets each handler check what reaches it.
pub fn check_handlers(entries: &Entries, mut flow: Flow, report: &mut Report) {
    flow.has_gaps |= entries.has_gaps;
    for entry in entries.iter() {
        entry.spec.check(&mut flow, entry, report);
        for (_, branch) in entry.spec.branches() {
            match entry.routes_frames() {
                true => check_handlers(branch, flow.clone(), report),
                false => check_listener_pipeline(branch, flow.clone(), report),
            }
        }
    }
}
