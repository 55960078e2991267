//! The `echo` handler.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::dry_run;
use crate::document::Report;
use crate::engine::{Context, Event, Inbound, Initializer, Message};
use crate::handlers::setup::access_log;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::Kind;
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::stats::CloseReason;

pub const KIND: Kind = Kind::new::<Echo>("echo", r#"["echo"]"#).last();

/// Sends back what it receives (RFC 862).
///
/// After a framer it sends back whole frames, with their original framing.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Echo {}

impl Spec for Echo {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        if !flow.is_datagram {
            flow.require_writable("the client", entry.span.clone(), report);
        } else if flow.is_public {
            let message = "UDP `echo` on a public address can be used for reflection attacks; \
                           bind a loopback or private address";
            report.warn(entry.span.clone(), message);
        }
    }

    fn prepare(self: Arc<Self>, context: &mut BuildContext<'_>) -> Initializer {
        dry_run::or_dry_run(context, KIND.name, || Echo {})
    }
}

impl Inbound for Echo {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        ctx.write(message);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let id = ctx.id();
        match event {
            Event::Active => access_log::open(ctx.event_loop, id, None),
            Event::ReadComplete => ctx.flush(),
            Event::WritabilityChanged => ctx.event_loop.apply_backpressure(id, id),
            Event::InputClosed => ctx.event_loop.shutdown_output(id, CloseReason::ClientClosed),
            _ => {}
        }
    }
}
