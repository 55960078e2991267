//! Checks each `tls` of a config, and loads the files that it names.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::plan::{ListenerPlan, UpstreamPlan};
use super::table::{self, Table};
use crate::document::{Node, Report, Span};
use crate::tls::{Certificate, ClientSetting, LoadError, Loaded, Loader, Place};
use crate::upstream::{CheckProtocol, HealthOptions, UpstreamOptions};
use crate::values::Address;

/// Returns every certificate in the files, once. Paths are relative to `folder`.
pub(super) fn load(
    folder: &Path,
    listeners: &mut [Table<ListenerPlan>],
    upstreams: &mut [Table<UpstreamPlan>],
    report: &mut Report,
) -> Vec<Certificate> {
    let mut all = Loading { loader: Loader::new(folder), certificates: Vec::new(), report };
    listeners.iter_mut().for_each(|listener| all.listener(&mut listener.plan));
    for Table { plan: UpstreamPlan { options, .. }, node } in upstreams {
        check_servers(options, *node, all.report);
        all.client(&mut options.tls, node.get("tls"));
        if let Some(HealthOptions { tls: Some(own), protocol, .. }) = &mut options.health {
            // MySQL blocks a host that breaks off too many handshakes.
            let is_mysql = *protocol == Some(CheckProtocol::Mysql);
            own.options.iter_mut().for_each(|tls| tls.defers_distrust = is_mysql);
            all.client(own, node.get("health").and_then(|health| health.get("tls")));
        }
    }
    all.certificates.sort();
    all.certificates
        .dedup_by(|a, b| (&a.file, &a.subject, &a.serial) == (&b.file, &b.subject, &b.serial));
    all.certificates
}

struct Loading<'a> {
    loader: Loader,
    certificates: Vec<Certificate>,
    report: &'a mut Report,
}

impl Loading<'_> {
    fn listener(&mut self, ListenerPlan { pipeline, definition, .. }: &mut ListenerPlan) {
        pipeline.walk(&mut |entry| {
            let Some(tls) = entry.spec.tls() else { return };
            let span = |(key, pair): Place| {
                pair.map_or_else(|| entry.span_of(key), |at| tls.pairs[at].clone())
            };
            if let Some(loaded) = self.accept(self.loader.server(&tls.options), span) {
                // A new certificate under the old path is a change of the listener.
                *definition += &format!(" {:x}", loaded.digest);
                tls.loaded.get_or_init(|| loaded);
            }
        });
    }

    fn client(&mut self, setting: &mut ClientSetting, node: Option<Node>) {
        let Some((options, node)) = setting.options.as_ref().zip(node) else { return };
        if self.report.is_faulty(node) {
            return;
        }
        if options.cert.is_none() {
            table::refuse(node, "key", "a `cert`", self.report);
        }
        if options.insecure {
            table::refuse(node, "ca", "verification, which `insecure` turns off", self.report);
            let message =
                "with `insecure`, anyone between here and a server can read and change the traffic";
            self.report.warn(node.span_of("insecure"), message);
        }
        let loaded = self.accept(self.loader.client(options), |(key, _)| node.span_of(key));
        setting.loaded = loaded.map(Arc::new);
    }

    fn accept<T: ?Sized>(
        &mut self,
        outcome: Result<Loaded<T>, LoadError>,
        span: impl Fn(Place) -> Span,
    ) -> Option<Loaded<T>> {
        let loaded =
            outcome.map_err(|error| self.report.error(span(error.place), error.message)).ok()?;
        for (place, certificate) in &loaded.essential {
            if let Some(warning) = certificate.warning(SystemTime::now()) {
                self.report.warn(span(*place), warning);
            }
        }
        self.certificates.extend_from_slice(&loaded.certificates);
        Some(loaded)
    }
}

fn check_servers(options: &UpstreamOptions, upstream: Node, report: &mut Report) {
    let (own, health) = (upstream.get("tls"), options.health.as_ref());
    let servers = options.servers.iter().map(|server| server.address.clone());
    check_addresses(&options.tls, own, servers, report);
    let Some(health) = health.filter(|_| !report.has_error_at(upstream, "health")) else { return };
    let checked =
        options.servers.iter().filter_map(|it| health.address_for(&it.address, it.health_port));
    match &health.tls {
        Some(tls) => check_addresses(
            tls,
            upstream.get("health").and_then(|it| it.get("tls")),
            checked,
            report,
        ),
        None if !options.is_datagram() => check_addresses(&options.tls, own, checked, report),
        None => {}
    }
    // PostgreSQL 17 and later take TLS at once from a client that offers their protocol by ALPN.
    if let (Some(CheckProtocol::Postgres | CheckProtocol::Mysql), Some(node)) =
        (health.protocol, own)
        && options.tls.options.as_ref().is_some_and(|tls| tls.alpn.is_empty())
    {
        let message = "PostgreSQL and MySQL negotiate TLS with each client themselves; \
                       for TLS in their checks, move this to `health.tls`";
        report.warn(node.key_span(), message);
    }
}

fn check_addresses(
    setting: &ClientSetting,
    node: Option<Node>,
    addresses: impl Iterator<Item = Address>,
    report: &mut Report,
) {
    let Some((options, node)) = setting.options.as_ref().zip(node) else { return };
    for address in addresses {
        if address.is_datagram() {
            report.error(node.key_span(), "`tls` works on streams only, and this is UDP");
        } else if address.endpoint().is_none()
            && options.server_name.is_none()
            && !report.is_faulty(node)
        {
            report.error(
                node.key_span(),
                format!("`{address}` has no host, so `tls` needs a `server_name`"),
            );
        }
    }
}
