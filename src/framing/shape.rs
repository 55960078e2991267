//! What a config alone says about the payloads at some point of a pipeline.

use std::ops::RangeInclusive;

use crate::engine::FramingId;

/// What all of the payloads have in common.
#[derive(Clone, Debug)]
pub struct Shape {
    pub lengths: RangeInclusive<usize>,
    /// Known bytes, with unknown ones between neighbours. The first begins the payload and the last
    /// ends it, so there is at least one, and any may be empty.
    runs: Vec<Vec<u8>>,
    /// The framer that found these payloads in a stream, while nothing has been put before them.
    source: Option<FramingId>,
    is_extended: bool,
}

impl Shape {
    pub fn unknown(lengths: RangeInclusive<usize>) -> Self {
        Self { lengths, runs: vec![Vec::new(); 2], source: None, is_extended: false }
    }

    pub fn literal(bytes: &[u8]) -> Self {
        Self { runs: vec![bytes.to_vec()], ..Self::unknown(bytes.len()..=bytes.len()) }
    }

    pub(super) fn found_by(source: FramingId, lengths: RangeInclusive<usize>) -> Self {
        Self { source: Some(source), ..Self::unknown(lengths) }
    }

    /// These payloads, each followed by one of `next`.
    pub fn then(mut self, next: &Self) -> Self {
        let joint = [&self.runs.pop().unwrap_or_default()[..], next.start()].concat();
        self.runs.push(joint);
        self.runs.extend_from_slice(&next.runs[1..]);
        let shortest = self.lengths.start().saturating_add(*next.lengths.start());
        let longest = self.lengths.end().saturating_add(*next.lengths.end());
        let is_extended = self.is_extended || *next.lengths.start() > 0;
        Self { lengths: shortest..=longest, is_extended, ..self }
    }

    pub(super) fn start(&self) -> &[u8] {
        &self.runs[0]
    }

    pub(super) fn end(&self) -> &[u8] {
        &self.runs[self.runs.len() - 1]
    }

    pub(super) fn contains(&self, bytes: &[u8]) -> bool {
        self.runs.iter().any(|run| memchr::memmem::find(run, bytes).is_some())
    }

    /// Whether `byte` is certain to come before the payload's last byte.
    pub(super) fn contains_before_end(&self, byte: u8) -> bool {
        let last = self.runs.len() - 1;
        let has_unknown_bytes = *self.lengths.start() > self.runs.iter().map(Vec::len).sum();
        let may_end_early = self.end().is_empty() && !(last == 1 && has_unknown_bytes);
        self.runs.iter().enumerate().any(|(index, run)| {
            let may_end = index == last || (index + 1 == last && may_end_early);
            run[..run.len().saturating_sub(may_end.into())].contains(&byte)
        })
    }

    /// Whether each payload is a whole frame of `framer`, with more bytes after it.
    pub(super) fn extends_frames_of(&self, framer: FramingId) -> bool {
        self.source == Some(framer) && self.is_extended
    }
}
