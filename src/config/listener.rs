//! Reads and checks one `[listener.NAME]`.

use std::net::IpAddr;

use super::plan::{ListenerPlan, UpstreamPlan};
use super::table::{self, Table};
use crate::document::{Node, Report};
use crate::handlers::{Destinations, Flow, Place, check_handlers, check_listener_pipeline};
use crate::values::{Address, Host};

pub(super) fn read<'a>(
    name: &str,
    node: Node<'a>,
    report: &mut Report,
) -> Option<Table<'a, ListenerPlan>> {
    let mut plan: ListenerPlan = report.read(node)?;
    (plan.name, plan.definition) = (name.into(), node.to_toml());
    table::require(node, "bind", report);
    table::require(node, "pipeline", report);
    plan.pipeline = table::pipeline(node, "pipeline", Place::Listener, report).unwrap_or_default();
    plan.pipeline.has_gaps |= node.get("pipeline").is_none();
    plan.accept_pipeline =
        table::pipeline(node, "accept_pipeline", Place::Accept, report).unwrap_or_default();

    let addresses: Vec<_> = plan.bind.iter().collect();
    let are_known = !addresses.is_empty() && !report.has_error_at(node, "bind");
    if are_known && addresses.iter().all(|address| address.is_datagram()) {
        table::refuse(node, "half_close_timeout", "a stream address in `bind`", report);
    } else if are_known && !addresses.iter().any(|address| address.is_datagram()) {
        table::refuse(node, "session_timeout", "a `udp://` address in `bind`", report);
    }
    table::finish_socket(&mut plan.socket, node, are_known.then_some(&addresses), report);
    Some(Table { plan, node })
}

/// The first error that a listener's pipeline would have on a stream. A UDP listener's pipeline can
/// be valid and still have one.
pub fn error_on_stream(listener: &ListenerPlan, upstreams: &[UpstreamPlan]) -> Option<String> {
    let upstreams = upstreams.iter().map(|plan| (&*plan.name, Some(plan.destination()))).collect();
    let mut report = Report::default();
    check_listener_pipeline(&listener.pipeline, Flow::new(&upstreams, false), &mut report);
    report.errors().next().map(|error| error.message.clone())
}

/// Checks the pipelines once for each transport that they are bound to.
pub(super) fn check_pipelines(plan: &ListenerPlan, upstreams: &Destinations, report: &mut Report) {
    let (datagrams, streams): (Vec<_>, Vec<_>) = plan.bind.iter().partition(|a| a.is_datagram());
    let mut check = |flow: Flow| {
        check_handlers(&plan.accept_pipeline, flow.clone(), report);
        check_listener_pipeline(&plan.pipeline, flow, report);
    };
    if !streams.is_empty() || datagrams.is_empty() {
        check(Flow { has_gaps: streams.is_empty(), ..Flow::new(upstreams, false) });
    }
    if !datagrams.is_empty() {
        check(Flow {
            is_public: datagrams.into_iter().any(is_public),
            ..Flow::new(upstreams, true)
        });
    }
}

fn is_public(address: &Address) -> bool {
    address.endpoint().is_some_and(|endpoint| match &endpoint.host {
        Host::Any => true,
        Host::Name(name) => name != "localhost",
        Host::Ip(ip) => match ip.to_canonical() {
            IpAddr::V4(ip) => !(ip.is_loopback() || ip.is_private() || ip.is_link_local()),
            IpAddr::V6(ip) => {
                !(ip.is_loopback() || ip.is_unique_local() || ip.is_unicast_link_local())
            }
        },
    })
}
