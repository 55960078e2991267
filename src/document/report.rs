//! Everything that is wrong with a document, found in one run.

use std::collections::{BTreeSet, HashSet};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::deserializer::{Error, NodeDeserializer, Problem};
use super::node::{Node, NodeId, Span};
use crate::values::{nearest, unknown_name};

/// Each error costs another pass over its table, so this also bounds the time to read a file.
const MAX_ERRORS: usize = 100;

/// A message about a place in the text. Diagnostics sort in the order of the file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    pub start: usize,
    pub end: usize,
    pub message: String,
}

#[derive(Default)]
pub struct Report {
    // Sets, because a pipeline that is checked for two transports reports most errors twice.
    errors: BTreeSet<Diagnostic>,
    warnings: BTreeSet<Diagnostic>,
    /// Values that the deserializer skips, mostly because their error has been reported.
    hidden: HashSet<NodeId>,
    /// Values with an error in them, at any depth.
    faulty: HashSet<NodeId>,
    /// Pairs of a table and a key that it seems to contain misspelt.
    misspelt: HashSet<(NodeId, String)>,
}

impl Report {
    pub fn error(&mut self, span: Span, message: impl Into<String>) {
        if !self.is_full() {
            let Span { start, end } = span;
            self.errors.insert(Diagnostic { start, end, message: message.into() });
        }
    }

    pub fn warn(&mut self, span: Span, message: impl Into<String>) {
        let Span { start, end } = span;
        self.warnings.insert(Diagnostic { start, end, message: message.into() });
    }

    pub fn errors(&self) -> impl ExactSizeIterator<Item = &Diagnostic> {
        self.errors.iter()
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Diagnostic> {
        self.warnings.iter()
    }

    /// Whether further errors are being dropped.
    pub fn is_full(&self) -> bool {
        self.errors.len() >= MAX_ERRORS
    }

    /// Reads `node` as a `T`, and reports all its errors.
    ///
    /// Serde stops at the first error, so this hides the failed value and starts again. The result
    /// may therefore have defaults where the file has errors. Call [`Self::doubts`] before
    /// reporting an error about such a value.
    pub fn read<T: DeserializeOwned>(&mut self, node: Node) -> Option<T> {
        self.read_with_extra_key(node, None)
    }

    /// Like [`Self::read`], without `key`, which the caller reads for itself.
    pub fn read_without<T: DeserializeOwned>(&mut self, node: Node, key: &str) -> Option<T> {
        self.hidden.extend(node.get(key).map(Node::id));
        self.read_with_extra_key(node, Some(key).filter(|key| node.get(key).is_none()))
    }

    /// `other_key` is valid in `node` too, and so worth suggesting.
    fn read_with_extra_key<T: DeserializeOwned>(
        &mut self,
        node: Node,
        other_key: Option<&str>,
    ) -> Option<T> {
        while !self.is_full() {
            let error = match T::deserialize(NodeDeserializer { node, hidden: &self.hidden }) {
                Ok(value) => return Some(value),
                Err(error) => error,
            };
            let failed_value = error.path.first().copied();
            self.record(node, other_key, error);
            self.hidden.insert(failed_value?);
        }
        None
    }

    /// Reads a `T` from an empty table. A required key is reported at `span`, with the message from
    /// `missing`.
    pub fn read_defaults<T: DeserializeOwned>(
        &mut self,
        span: Span,
        missing: impl FnOnce(&str) -> String,
    ) -> Option<T> {
        let empty = Spanned::new(span.clone(), DeValue::Table(DeTable::new()));
        let deserializer = NodeDeserializer { node: Node::new(&empty), hidden: &self.hidden };
        match T::deserialize(deserializer).map_err(|error| error.problem) {
            Ok(value) => return Some(value),
            Err(Problem::MissingKey(key)) => self.error(span, missing(key)),
            Err(problem) => self.error(span, problem.to_string()),
        }
        None
    }

    /// Whether `node` was read with an error in it.
    pub fn is_faulty(&self, node: Node) -> bool {
        self.faulty.contains(&node.id())
    }

    /// Whether `key` has an error or seems misspelt in `table`, so that its value may be only a
    /// default.
    pub fn has_error_at(&self, table: Node, key: &str) -> bool {
        table.get(key).is_some_and(|value| self.is_faulty(value))
            || self.misspelt.contains(&(table.id(), key.to_owned()))
    }

    /// The items of a list that were read without error, so that they pair up with the values read.
    pub fn items_read<'a>(&self, list: Option<Node<'a>>) -> Vec<Node<'a>> {
        let mut items = list.map(Node::items).unwrap_or_default();
        items.retain(|item| !self.hidden.contains(&item.id()));
        items
    }

    /// Reports `error`, unless it is only a consequence of a value that was hidden earlier.
    fn record(&mut self, root: Node, other_key: Option<&str>, mut error: Error) {
        error.path.push(root.id());
        let span = error.span.take().unwrap_or_else(|| root.span());
        match (&error.problem, &error.path[..]) {
            (Problem::UnknownKey { key, valid }, [_, table, ..]) => {
                let other_key = other_key.filter(|_| *table == root.id());
                let valid = &valid.iter().copied().chain(other_key).collect::<Vec<_>>();
                self.misspelt.extend(nearest(key, valid).map(|meant| (*table, meant.into())));
                self.error(span, unknown_name("key", key, valid));
            }
            (Problem::MissingKey(key), path) => {
                if !descend(root, path).is_some_and(|table| self.has_error_at(table, key)) {
                    self.error(span, error.to_string());
                }
            }
            (_, [value, ..]) if self.faulty.contains(value) => {}
            _ => self.error(span, error.to_string()),
        }
        self.faulty.extend(error.path);
    }
}

/// Finds the first node of `path`, whose last is `root`.
fn descend<'a>(root: Node<'a>, path: &[NodeId]) -> Option<Node<'a>> {
    path.iter().rev().skip(1).try_fold(root, |node, &id| {
        let values = node.entries().into_iter().map(|(_, value)| value);
        values.chain(node.items()).find(|child| child.id() == id)
    })
}
