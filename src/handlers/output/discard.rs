//! The `discard` handler.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::dry_run;
use crate::document::Span;
use crate::engine::{CloseMode, Context, Event, Inbound, Initializer};
use crate::handlers::setup::access_log;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::Kind;
use crate::handlers::setup::spec::{Entry, Spec};
use crate::stats::CloseReason;

pub const KIND: Kind = Kind::new::<Discard>("discard", r#"["logging", "discard"]"#).last();

/// Reads everything, and sends nothing (RFC 863).
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Discard {}

pub fn entry(span: Span) -> Entry {
    Entry::implied(KIND.name, Discard {}, span)
}

impl Spec for Discard {
    fn prepare(self: Arc<Self>, context: &mut BuildContext<'_>) -> Initializer {
        dry_run::or_dry_run(context, KIND.name, || Discard {})
    }
}

impl Inbound for Discard {
    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let id = ctx.id();
        match event {
            Event::Active => access_log::open(ctx.event_loop, id, None),
            Event::InputClosed => ctx.close(CloseReason::ClientClosed, CloseMode::Graceful),
            _ => {}
        }
    }
}
