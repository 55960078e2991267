//! The `filter` handler.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::edit::{Client, FrameEdit, Loss, Outcome, Output, Step};
use super::report::{fire_dropped, pairs_frames};
use super::scratch::Scratch;
use crate::document::Report;
use crate::engine::{Context, Frames, Inbound, Initializer, Message, Span};
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::Kind;
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::stats::Dropped;
use crate::values::Pattern;

pub const KIND: Kind = Kind::with_reader::<Filter>(
    "filter",
    r#"["line", { type = "filter", drop = '^DEBUG\b' }, "echo"]"#,
    |node, reader| reader.validated(node, Filter::validate),
)
.edits_frames();

/// Drops some of the client's frames, by a regular expression.
///
/// The expression may match anywhere in the payload, and works on bytes: `.` is any one byte.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Only the frames that match pass.
    pub keep: Option<Pattern>,
    /// Only the frames that do not match pass.
    pub drop: Option<Pattern>,
}

impl Filter {
    fn validate(&self) -> Result<(), &'static str> {
        match (&self.keep, &self.drop) {
            (None, None) => Err("`filter` needs `keep` or `drop`"),
            (Some(_), Some(_)) => Err("`filter` has `keep` or `drop`; for both, use two filters"),
            _ => Ok(()),
        }
    }

    fn passes(&self, payload: &[u8]) -> bool {
        self.keep.as_ref().is_none_or(|keep| keep.0.is_match(payload))
            && self.drop.as_ref().is_none_or(|drop| !drop.0.is_match(payload))
    }
}

impl Spec for Filter {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        flow.require_frames(entry, report);
    }

    fn prepare(self: Arc<Self>, _context: &mut BuildContext<'_>) -> Initializer {
        Arc::new(move |pipeline| {
            pipeline.add(KIND.name, self.clone());
        })
    }

    fn frame_edit(self: Arc<Self>) -> Option<Arc<dyn FrameEdit>> {
        Some(self)
    }
}

impl FrameEdit for Filter {
    fn edit(&self, payload: &[u8], _: &mut Client<'_>, _: &mut Output<'_>) -> Outcome {
        if self.passes(payload) { Ok(Step::Kept) } else { Err(Loss::Filtered) }
    }

    fn growth(&self) -> usize {
        0
    }
}

impl Inbound for Arc<Filter> {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let Message::Frames(frames) = message else {
            unreachable!("the config puts a framer before a filter")
        };
        Scratch::with(|Scratch { spans: kept, .. }| {
            kept.extend(
                frames.spans.iter().filter(|span| self.passes(&frames.data[span.payload()])),
            );
            if kept.len() < frames.len() {
                ctx.count_dropped(Dropped::Filtered, frames.len() - kept.len());
            }
            if kept.len() < frames.len() && pairs_frames(ctx) {
                fire_in_place(ctx, frames, kept);
            } else if !kept.is_empty() {
                ctx.fire_read(Message::Frames(Frames { spans: kept, ..frames }));
            }
        });
    }
}

/// Passes on the frames that are `kept`, and word of each other one, in their order.
fn fire_in_place(ctx: &mut Context<'_>, frames: Frames<'_>, mut kept: &[Span]) {
    for span in frames.spans {
        match kept.first() == Some(span) {
            true => {
                ctx.fire_read(Message::Frames(Frames { spans: &kept[..1], ..frames }));
                kept = &kept[1..];
            }
            false => fire_dropped(ctx, &frames.data[span.payload()], Dropped::Filtered),
        }
    }
}
