//! The `mirror` handler.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::upstream_ref::UpstreamRef;
use super::{connection_mirror, dry_run};
use crate::document::Report;
use crate::engine::{Context, Event, Inbound, Initializer, Message};
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::delivery;
use crate::handlers::setup::kind::Kind;
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::handlers::setup::target::{Per, Target};
use crate::upstream::send::{Producer, Source};

pub const KIND: Kind = Kind::with_reader::<Mirror>(
    "mirror",
    r#"[
  "line",
  { type = "mirror", to = "new.internal:2003", per = "frame" },
  { type = "forward", to = "old.internal:2003" },
]"#,
    |node, reader| {
        let mirror: Mirror = reader.options(node)?;
        (!reader.report.has_error_at(node, "per")).then(|| Arc::new(mirror) as _)
    },
);

/// Sends a copy of what the client sends to another server, and ignores its replies.
///
/// It never slows or breaks the main path. When the copy falls behind, it drops whole frames, or
/// on an unframed stream ends the copy, and counts that.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mirror {
    /// Where the copy goes: an address if it holds a `:`, and otherwise the name of an upstream.
    pub to: Target,
    /// Whether each client's copy has its own connection, or frames share persistent ones. It cannot
    /// be `request`.
    #[serde(default)]
    pub per: Per,
}

impl Spec for Mirror {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        if self.per == Per::Request {
            let message =
                "a `mirror` drops its replies, so it has no `per = \"request\"`; use `\"frame\"`";
            return report.error(entry.span_of("per"), message);
        }
        delivery::check(&self.to, self.per, flow, entry, report);
        flow.record_reader(entry);
    }

    fn prepare(self: Arc<Self>, context: &mut BuildContext<'_>) -> Initializer {
        let upstream = UpstreamRef::new(context, &self.to);
        match self.per {
            _ if context.is_dry_run => dry_run::sending(KIND.name, upstream, self.per, false),
            Per::Connection => connection_mirror::prepare(KIND.name, upstream),
            Per::Frame | Per::Request => Arc::new(move |pipeline| {
                pipeline.add(KIND.name, FrameMirror { upstream: upstream.clone(), producer: None });
            }),
        }
    }

    fn target(&self) -> Option<(&Target, Per)> {
        Some((&self.to, self.per))
    }
}

struct FrameMirror {
    upstream: Arc<UpstreamRef>,
    producer: Option<Producer>,
}

impl Inbound for FrameMirror {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        if let (Some(producer), Message::Frames(frames)) = (&mut self.producer, message) {
            producer.send(ctx.event_loop, frames);
        }
        ctx.fire_read(message);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        if let Event::Active = event {
            let client = ctx.id();
            self.producer = Some(self.upstream.producer(ctx.event_loop, client, Source::Mirror));
        }
        ctx.fire(event);
    }
}
