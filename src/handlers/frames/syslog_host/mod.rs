//! The `syslog_host` handler.

mod header;
mod timestamp;

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use self::header::Header;
use super::edit::{self, Client, FrameEdit, LONGEST_IP, Outcome, Output, Step};
use crate::document::Report;
use crate::engine::Initializer;
use crate::framing::Shape;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::Kind;
use crate::handlers::setup::spec::{Entry, Flow, Spec};

pub const KIND: Kind = Kind::new::<SyslogHost>(
    "syslog_host",
    r#"["syslog", "syslog_host", { type = "forward", to = "logs.internal:514", per = "frame" }]"#,
)
.edits_frames();

/// user.notice, which RFC 3164 has a relay give to a message without a priority.
const DEFAULT_PRIORITY: &[u8] = b"<13>";

/// Puts the sender's address into each RFC 3164 or RFC 5424 message that has no host name.
///
/// A message that lacks a priority or a timestamp gets those too. A client without an address, such
/// as that of a Unix socket, gets this machine's host name.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SyslogHost {
    /// Replaces the host name of a message that has one, too.
    #[serde(default)]
    always: bool,
    #[serde(skip, default = "own_name")]
    own_name: Box<[u8]>,
}

fn own_name() -> Box<[u8]> {
    let system = nix::sys::utsname::uname().ok();
    let name = system.as_ref().map(|system| system.nodename().as_bytes());
    name.filter(|name| header::is_name(name)).unwrap_or(b"localhost").into()
}

impl FrameEdit for SyslogHost {
    fn edit(&self, payload: &[u8], client: &mut Client<'_>, out: &mut Output<'_>) -> Outcome {
        let header = Header::of(payload);
        // A blank line is no message, and should not become one.
        if (header.has_host() && !self.always) || payload.trim_ascii_start().is_empty() {
            return Ok(Step::Kept);
        }
        out.push(if header.priority.is_empty() { DEFAULT_PRIORITY } else { header.priority })?;
        // Receivers look for a host name after a timestamp.
        match header.stamp {
            [] => out.push(&timestamp::now())?,
            stamp => out.push(stamp.strip_suffix(b" ").unwrap_or(stamp))?,
        }
        out.push(b" ")?;
        out.push(match &client.texts().ip {
            Some(ip) if header.is_rfc5424 => ip.plain.as_bytes(),
            // Here rsyslog would take an IPv6 address, up to its first colon, for the tag.
            Some(ip) => ip.as_name.as_bytes(),
            None => &self.own_name,
        })?;
        if header.host.is_empty() && !header.is_rfc5424 {
            // An empty tag, or else the start of a bare JSON text would be taken for one.
            let is_json = header.stamp.is_empty() && matches!(header.rest, [b'{' | b'[', ..]);
            out.push(if is_json { b"  " } else { b" " })?;
        }
        out.push(header.rest)?;
        Ok(Step::Written)
    }

    fn growth(&self) -> usize {
        DEFAULT_PRIORITY.len() + timestamp::NOW_LENGTH + LONGEST_IP.max(self.own_name.len()) + 3
    }
}

impl Spec for SyslogHost {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        flow.require_frames(entry, report);
        flow.is_modified = true;
        flow.shape = Shape::unknown(0..=usize::MAX);
    }

    fn prepare(self: Arc<Self>, context: &mut BuildContext<'_>) -> Initializer {
        edit::prepare(KIND.name, self, context)
    }

    fn frame_edit(self: Arc<Self>) -> Option<Arc<dyn FrameEdit>> {
        Some(self)
    }
}
