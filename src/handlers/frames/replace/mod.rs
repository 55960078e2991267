//! The `replace` handler.

mod effort;
mod template;

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use regex::bytes::{CaptureLocations, Regex};
use regex_automata::hybrid::dfa::Cache;
use schemars::JsonSchema;
use serde::Deserialize;
use thread_local::ThreadLocal;

use self::effort::{Budget, Gauge};
use self::template::Piece;
use super::edit::{self, Client, FrameEdit, Outcome, Output, Step};
use crate::document::{Node, Report};
use crate::engine::Initializer;
use crate::framing::Shape;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::{Kind, PipelineReader};
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::values::{ByteString, Pattern};

pub const KIND: Kind = Kind::with_reader::<Options>(
    "replace",
    r#"["line", { type = "replace", regex = '^servers\.(\w+)\.', with = "hosts.$1." }, "echo"]"#,
    read,
)
.edits_frames();

/// Replaces what a regular expression matches in each of the client's frames.
///
/// The expression works on bytes: `.` is any one byte. A frame that does not match leaves exactly
/// as it came.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// What to replace.
    regex: Pattern,
    /// What replaces it, which may be nothing. `$1`, `${1}` and `${name}` are groups, `$0` is the
    /// whole match, and `$$` is a `$`. Hex bytes are taken as they are.
    with: ByteString,
    /// Replaces every match, and not only the first.
    #[serde(default)]
    all: bool,
}

fn read(node: Node, reader: &mut PipelineReader) -> Option<Arc<dyn Spec>> {
    let Options { regex: Pattern(regex), with, all } = reader.options(node)?;
    let pieces = match node.get("with").and_then(|with| with.as_str()) {
        Some(_) => template::parse(&with, &regex),
        None => Ok(vec![Piece::Text(with.to_vec())]),
    };
    let pieces = pieces.map_err(|why| reader.report.error(node.span_of("with"), why)).ok()?;
    let gauge = all.then(|| Gauge::new(&regex).map(Box::new)).transpose();
    let gauge = gauge.map_err(|why| reader.report.error(node.span_of("all"), why)).ok()?;
    let needs_groups = pieces.iter().any(|piece| matches!(piece, Piece::Group(1..)));
    Some(Arc::new(Replace { regex, pieces, needs_groups, gauge, searchers: ThreadLocal::new() }))
}

struct Replace {
    regex: Regex,
    pieces: Vec<Piece>,
    /// Finding only the whole match is several times faster.
    needs_groups: bool,
    /// Set if every match is replaced.
    gauge: Option<Box<Gauge>>,
    searchers: ThreadLocal<RefCell<Searcher>>,
}

/// One thread's search state. A `Regex` that threads share locks twice for each search, and builds
/// a new cache whenever two of them collide. A clone shares only the compiled pattern.
struct Searcher {
    regex: Regex,
    groups: CaptureLocations,
    gauge_cache: Option<Box<Cache>>,
}

impl Replace {
    #[inline]
    fn find(&self, searcher: &mut Searcher, payload: &[u8], start: usize) -> Option<Range<usize>> {
        let found = match self.needs_groups {
            true => searcher.regex.captures_read_at(&mut searcher.groups, payload, start),
            false => searcher.regex.find_at(payload, start),
        };
        found.map(|found| found.range())
    }
}

impl FrameEdit for Replace {
    fn edit(&self, payload: &[u8], _: &mut Client<'_>, out: &mut Output<'_>) -> Outcome {
        let searcher = self.searchers.get_or(|| {
            let (regex, groups) = (self.regex.clone(), self.regex.capture_locations());
            RefCell::new(Searcher { regex, groups, gauge_cache: None })
        });
        let searcher = &mut *searcher.borrow_mut();
        let (mut start, mut last_end, mut budget) = (0, None, Budget::new(payload));
        while let Some(found) = self.find(searcher, payload, start) {
            // As in sed, an empty match that touches the previous one does not count.
            if last_end != Some(found.end) {
                out.push(&payload[last_end.unwrap_or(0)..found.start])?;
                for piece in &self.pieces {
                    out.push(match *piece {
                        Piece::Text(ref text) => text,
                        Piece::Group(0) => &payload[found.clone()],
                        Piece::Group(group) => {
                            searcher.groups.get(group).map_or(&[], |(from, to)| &payload[from..to])
                        }
                    })?;
                }
                last_end = Some(found.end);
            }
            start = found.end + usize::from(found.is_empty());
            let Some(gauge) = self.gauge.as_ref().filter(|_| start <= payload.len()) else { break };
            budget.spend(gauge, &mut searcher.gauge_cache, payload, start)?;
        }
        let Some(last_end) = last_end else { return Ok(Step::Kept) };
        out.push(&payload[last_end..])?;
        Ok(Step::Written)
    }

    /// Each group may repeat each byte once.
    fn growth(&self) -> usize {
        let growth = |piece: &Piece| if let Piece::Text(text) = piece { text.len() } else { 1 };
        self.pieces.iter().map(growth).sum()
    }
}

impl Spec for Replace {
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

impl fmt::Debug for Replace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let all = self.gauge.is_some();
        f.debug_tuple("Replace").field(&self.regex).field(&self.pieces).field(&all).finish()
    }
}
