//! The `throttle` handler.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::document::Report;
use crate::engine::{Context, Event, Inbound, Initializer};
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::{Kind, Place};
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::values::{GIB, Size, size_within};

pub const KIND: Kind = Kind::with_reader::<Throttle>(
    "throttle",
    r#"[{ type = "throttle", read = "64KiB", write = "1MiB" }, "echo"]"#,
    |node, reader| reader.validated(node, Throttle::validate),
)
.places(&[Place::Listener, Place::Upstream]);

const MAX_RATE: usize = GIB.saturating_mul(1024);

/// Slows each connection to a number of bytes a second.
///
/// It limits the bytes at the socket, framing included, whatever its position in the pipeline. A
/// burst is at most a tenth of a second's worth. It works on streams only.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Throttle {
    /// The most that is read from the peer in a second.
    #[serde(deserialize_with = "size_within::<1, MAX_RATE, _, _>")]
    pub read: Option<Size>,
    /// The most that is written to the peer in a second.
    #[serde(deserialize_with = "size_within::<1, MAX_RATE, _, _>")]
    pub write: Option<Size>,
}

impl Throttle {
    fn validate(&self) -> Result<(), &'static str> {
        self.read.or(self.write).map(drop).ok_or("`throttle` needs `read` or `write`")
    }
}

impl Spec for Throttle {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        flow.require_stream(entry, report);
    }

    fn prepare(self: Arc<Self>, _context: &mut BuildContext<'_>) -> Initializer {
        Arc::new(move |pipeline| {
            pipeline.add(KIND.name, self.clone());
        })
    }
}

impl Inbound for Arc<Throttle> {
    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        if let Event::Active = event {
            let [read, write] = [self.read, self.write].map(|rate| rate.map(|rate| rate.0));
            let now = ctx.now();
            ctx.channel_mut().set_pace(read, write, now);
        }
        ctx.fire(event);
    }

    fn needs_bytes(&self) -> bool {
        false
    }
}
