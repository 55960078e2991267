//! The options of `route`, and their checks.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::matching::{Matchers, ServerName, Table};
use super::switch::{self, Routes};
use crate::document::{Node, Report, Span, read_later};
use crate::engine::Initializer;
use crate::handlers::output::forward::{self, Forward};
use crate::handlers::setup::assembly::prepare_branch;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::{Kind, PipelineReader, PipelineSchema, Place};
use crate::handlers::setup::spec::{Entries, Entry, Flow, Spec};
use crate::handlers::setup::target::{Per, Target};
use crate::values::{ByteString, Cidr, List, Timeout, non_empty};

pub const KIND: Kind = Kind::with_reader::<Router>(
    "route",
    r#"[{ type = "route", routes = [
  { sni = ["example.com", "*.example.com"], to = "web.internal:443" },
  { prefix = "SSH-", client = "10.0.0.0/8", to = "127.0.0.1:22" },
  { pipeline = ["logging", "discard"] },
] }]"#,
    read,
)
.last();

/// A protocol name in a ClientHello has a length of one byte.
const MAX_ALPN: usize = 255;

/// Chooses the rest of the pipeline by a stream's first bytes, or by its client's address.
///
/// The first route that matches wins. If an earlier route needs more bytes to decide, `route` waits
/// for them. It then replaces itself with the chosen route's pipeline, which gets every byte. A
/// client that matches no route is closed. It works on streams only, before any framer. TLS passes
/// through untouched.
///
/// A ClientHello may span any number of records, and be as long as TLS allows (131,396 bytes).
/// Names match in any letter case. `sni` and `alpn` fail as soon as the bytes cannot be a
/// ClientHello.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Router {
    /// The routes, in order. A route matches if all of its matchers do, and a list matches if any
    /// of its items does. A route without matchers is the default, and must come last.
    #[serde(deserialize_with = "read_later")]
    #[schemars(with = "List<Route>")]
    pub routes: Vec<Route>,
    /// How long to wait for the bytes that decide the route. After that, or when the client ends
    /// its input, routes that still need bytes are skipped. The first remaining route that matches
    /// wins, which may be the default.
    #[serde(default = "default_timeout")]
    pub timeout: Timeout,
}

fn default_timeout() -> Timeout {
    Timeout::seconds(5)
}

/// An empty list is a matcher that is not set.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(inline, description = "")]
pub struct Route {
    /// The server name in a TLS ClientHello: exact, or `*.example.com` for any one label.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub sni: List<ServerName>,
    /// A protocol that a TLS ClientHello offers, such as `h2`.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub alpn: List<ByteString>,
    /// The bytes that the stream starts with.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub prefix: List<ByteString>,
    /// The client's address.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub client: List<Cidr>,
    /// Short for a `pipeline` that only forwards to this address or upstream.
    to: Option<Target>,
    /// The handlers that replace `route` for this client.
    #[serde(deserialize_with = "read_later")]
    #[schemars(with = "PipelineSchema")]
    pub pipeline: Entries,
}

impl Route {
    pub fn is_default(&self) -> bool {
        self.sni.is_empty()
            && self.alpn.is_empty()
            && self.prefix.is_empty()
            && self.client.is_empty()
    }
}

fn read(node: Node, reader: &mut PipelineReader) -> Option<Arc<dyn Spec>> {
    let router = reader.options::<Router>(node);
    let list = node.get("routes")?;
    let items = list.items();
    if items.is_empty() {
        reader.report.error(list.span(), "`routes` cannot be empty");
    }
    let mut routes = Vec::new();
    for (index, &item) in items.iter().enumerate() {
        let Some(route) = read_route(item, reader) else { continue };
        if route.is_default() && index + 1 < items.len() && !reader.report.is_faulty(item) {
            let message = "this route has no matcher, so the routes after it are never reached; \
                           put the default last";
            reader.report.error(item.span(), message);
        }
        routes.push(route);
    }
    Some(Arc::new(Router { routes, ..router? }))
}

fn read_route(node: Node, reader: &mut PipelineReader) -> Option<Route> {
    let mut route: Route = reader.report.read(node)?;
    let report = &mut *reader.report;
    if route.prefix.iter().any(|prefix| prefix.is_empty()) {
        report.error(node.span_of("prefix"), "a prefix cannot be empty");
    }
    if route.alpn.iter().any(|name| !(1..=MAX_ALPN).contains(&name.len())) {
        report.error(node.span_of("alpn"), format!("a protocol name has 1 to {MAX_ALPN} bytes"));
    }
    route.pipeline = match (route.to.take(), node.get("pipeline")) {
        (Some(to), None) => forward_to(to, node.span_of("to")),
        (None, Some(pipeline)) => reader.pipeline(pipeline, Place::Listener),
        _ => {
            if !report.has_error_at(node, "to") && !report.has_error_at(node, "pipeline") {
                report.error(node.span(), "a route has either `to` or a `pipeline`");
            }
            return None;
        }
    };
    Some(route)
}

fn forward_to(to: Target, span: Span) -> Entries {
    let entry = Entry {
        name: forward::KIND.name,
        span: span.clone(),
        spec: Arc::new(Forward { to, per: Per::Connection }),
        is_last: true,
        options: Vec::new(),
    };
    Entries { entries: vec![entry], span, has_gaps: false }
}

impl Spec for Router {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        flow.require_stream(entry, report);
        if flow.codec.is_some() {
            let message =
                "`route` comes before any framer; move the framer into a route's `pipeline`";
            report.error(entry.span.clone(), message);
        }
        // Check the routes as if this handler were correctly placed, to avoid follow-on errors.
        (flow.is_datagram, flow.has_gaps) = (false, flow.codec.take().is_some() || flow.has_gaps);
    }

    fn prepare(self: Arc<Self>, context: &mut BuildContext<'_>) -> Initializer {
        let table = Table::new(self.routes.iter().map(|route| {
            let Route { sni, alpn, prefix, client, .. } = route;
            Matchers { sni, alpn, prefix, client }
        }));
        let branches = self.routes.iter().map(|route| {
            context.routes.push(route.to_string());
            let branch = prepare_branch(&route.pipeline, context);
            context.routes.pop();
            branch
        });
        switch::prepare(KIND.name, Routes { table, branches: branches.collect() }, self.timeout)
    }

    fn branches(&self) -> Vec<(String, &Entries)> {
        self.routes.iter().map(|route| (route.to_string(), &route.pipeline)).collect()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let matchers = [
            ("sni", self.sni.to_string()),
            ("alpn", self.alpn.to_string()),
            ("prefix", self.prefix.to_string()),
            ("client", self.client.to_string()),
        ];
        let set = matchers.iter().filter(|(_, values)| !values.is_empty());
        let set: Vec<_> = set.map(|(matcher, values)| format!("{matcher} {values}")).collect();
        match self.is_default() {
            true => f.write_str("otherwise"),
            false => write!(f, "if {}", set.join(" and ")),
        }
    }
}
