//! One route as it is written, for either `per`.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use super::matching::ServerName;
use super::priority::{Facilities, Severities};
use crate::document::{Node, Report, read_later};
use crate::handlers::setup::kind::PipelineSchema;
use crate::handlers::setup::spec::Entries;
use crate::handlers::setup::target::{Per, Target};
use crate::values::{ByteString, Cidr, List, ParsedPattern, non_empty};

pub const CONNECTION_KEYS: [&str; 2] = ["sni", "alpn"];
pub const FRAME_KEYS: [&str; 6] = ["name", "regex", "facility", "severity", "drop", "continue"];

/// An empty list is a key that is not set.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(inline, description = "")]
pub struct Route {
    /// Per frame: the route's name in `status`, the metrics and a dry run. If unset, it is the
    /// route's position, from 1.
    pub name: Option<String>,
    /// Per connection: the server name in a TLS ClientHello: exact, or `*.example.com` for any one
    /// label.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub sni: List<ServerName>,
    /// Per connection: a protocol that a TLS ClientHello offers, such as `h2`.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub alpn: List<ByteString>,
    /// The bytes that the stream, or the frame's payload, starts with.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub prefix: List<ByteString>,
    /// Per frame: a regular expression that matches anywhere in the payload.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub regex: List<ParsedPattern>,
    /// Per frame: a syslog facility such as `"auth"` or `4`, or a range such as `"local0..local7"`.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub facility: List<Facilities>,
    /// Per frame: a syslog severity such as `"err"` or `3`, or a range. Lower numbers are more
    /// severe, so `"<=warning"` is warnings and worse.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub severity: List<Severities>,
    /// The client's address.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub client: List<Cidr>,
    /// Per connection: short for a `pipeline` that only forwards to this address or upstream. Per
    /// frame: the addresses and upstreams that each get the frame.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub to: List<Target>,
    /// Per frame: discards the frame.
    pub drop: bool,
    /// Per frame: the later routes are tried too, with the frame as it came.
    #[serde(rename = "continue")]
    pub continues: bool,
    /// Per connection: the handlers that replace `route` for this client. Per frame: the `replace`,
    /// `syslog_host`, `filter` and `insert` handlers that only this route's frames pass.
    #[serde(deserialize_with = "read_later")]
    #[schemars(with = "PipelineSchema")]
    pub pipeline: Entries,
}

impl Route {
    /// Refuses the `foreign_keys`, which are for the `other` value of `per`.
    pub fn read(
        node: Node,
        foreign_keys: &[&str],
        other: Per,
        report: &mut Report,
    ) -> Option<Self> {
        let route: Self = report.read(node)?;
        for (key, value) in node.entries().into_iter().filter(|(key, _)| foreign_keys.contains(key))
        {
            report.error(
                value.key_span(),
                format!("`{key}` needs `per = \"{other}\"` on its `route`"),
            );
        }
        if route.prefix.iter().any(|prefix| prefix.is_empty()) {
            report.error(node.span_of("prefix"), "a prefix cannot be empty");
        }
        Some(route)
    }

    /// The matchers that are set, each with its values.
    fn matchers(&self) -> Vec<String> {
        let matchers = [
            ("sni", self.sni.to_string()),
            ("alpn", self.alpn.to_string()),
            ("facility", self.facility.to_string()),
            ("severity", self.severity.to_string()),
            ("prefix", self.prefix.to_string()),
            ("regex", self.regex.to_string()),
            ("client", self.client.to_string()),
        ];
        let set = matchers.iter().filter(|(_, values)| !values.is_empty());
        set.map(|(matcher, values)| format!("{matcher} {values}")).collect()
    }

    pub fn is_default(&self) -> bool {
        self.matchers().is_empty()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.matchers() {
            none if none.is_empty() => {
                f.write_str(if self.continues { "always" } else { "otherwise" })
            }
            set => write!(f, "if {}", set.join(" and ")),
        }
    }
}
