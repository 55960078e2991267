//! Checks an upstream's `health` against its protocol and its servers.

use super::table;
use crate::document::{Node, Report};
use crate::upstream::CheckProtocol::{self, Http, Mysql, Postgres, Redis};
use crate::upstream::{CheckAddress, HealthOptions, UpstreamOptions};
use crate::values::alternatives;

/// The keys that only some protocols use.
const KEYS: [(&str, &[CheckProtocol]); 8] = [
    ("path", &[Http]),
    ("method", &[Http]),
    ("host", &[Http]),
    ("status", &[Http]),
    ("user", &[Redis, Postgres, Mysql]),
    ("password", &[Redis, Postgres, Mysql]),
    ("database", &[Postgres]),
    ("role", &[Redis, Postgres]),
];

pub(super) fn check(options: &UpstreamOptions, upstream: Node, report: &mut Report) {
    let servers = options.servers.iter().zip(report.items_read(upstream.get("servers")));
    if report.has_error_at(upstream, "health") {
        return;
    }
    let Some((health, node)) = options.health.as_ref().zip(upstream.get("health")) else {
        return servers
            .for_each(|(_, server)| table::refuse(server, "health_port", "`health`", report));
    };
    check_protocol(health, node, report);
    if let Some(CheckAddress::Whole(_)) = health.address {
        table::refuse(node, "port", "an `address` that is only a host, or none", report);
    }
    for (server, _) in servers {
        let message = match health.address_for(&server.address, server.health_port) {
            None => format!(
                "`{}` has no host and port, so its check needs both or neither",
                server.identity()
            ),
            Some(address)
                if address.is_datagram() && (health.send.is_none() || health.expect.is_none()) =>
            {
                "UDP has no connect to test, so `health` needs both `send` and `expect`".into()
            }
            Some(_) => continue,
        };
        report.error(node.span(), message);
    }
    let is_redirected =
        options.servers.iter().all(|it| it.health_port.is_some()) || health.port.is_some();
    if options.is_datagram() && !is_redirected && health.address.is_none() {
        table::refuse(
            node,
            "protocol",
            "the `port` or `address` of a stream, since these servers are UDP",
            report,
        );
    }
}

fn check_protocol(health: &HealthOptions, node: Node, report: &mut Report) {
    for (key, protocols) in KEYS {
        if !health.protocol.is_some_and(|protocol| protocols.contains(&protocol)) {
            let names = Vec::from_iter(protocols.iter().map(|protocol| protocol.name()));
            table::refuse(node, key, &format!("the `protocol` {}", alternatives(&names)), report);
        }
    }
    let Some(protocol) = health.protocol else { return };
    table::refuse(node, "send", "a check with no `protocol`", report);
    match protocol {
        Http if health.method.name() == "head" => {
            table::refuse(node, "expect", "a body, which HEAD does not get", report)
        }
        Http => {}
        _ => table::refuse(node, "expect", "the `protocol` `http`, or none", report),
    }
    match protocol {
        Redis if health.password.is_none() => table::refuse(node, "user", "a `password`", report),
        Mysql => table::require(node, "user", report),
        _ => {}
    }
}
