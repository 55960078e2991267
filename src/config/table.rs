//! What the tables of listeners and of upstreams have in common.

use crate::document::{Node, Report};
use crate::handlers::{Entries, KINDS, PipelineReader, Place};
use crate::values::{self, Address, Size, SocketOptions};

/// The value read from a table, with the table's node for later error positions.
pub(super) struct Table<'a, T> {
    pub plan: T,
    pub node: Node<'a>,
}

/// The tables `[kind.NAME]`, in the order of the file.
pub(super) fn named_tables<'a>(
    root: Node<'a>,
    kind: &str,
    report: &mut Report,
) -> Vec<(&'a str, Node<'a>)> {
    let Some(all) = root.get(kind) else { return Vec::new() };
    let (tables, others): (Vec<_>, Vec<_>) =
        all.entries().into_iter().partition(|(_, node)| node.is_table());
    let misshapen = if all.is_table() { others.first().map(|&(_, node)| node) } else { Some(all) };
    if let Some(node) = misshapen {
        let message = format!("each {kind} is one table with a name, under `[{kind}.NAME]`");
        report.error(node.key_span(), message);
    }
    for (name, node) in &tables {
        // In `to`, a colon or a dollar sign marks an address.
        if name.contains([':', '$']) {
            report.error(node.key_span(), "a name cannot hold `:` or `$`");
        }
        check_name(name, *node, report);
    }
    tables
}

pub(super) fn check_name(name: &str, node: Node, report: &mut Report) {
    if let Err(message) = values::check_name(name) {
        report.error(node.key_span(), message);
    }
}

pub(super) fn require(table: Node, key: &str, report: &mut Report) {
    if table.get(key).is_none() && !report.has_error_at(table, key) {
        report.error(table.span(), format!("the key `{key}` is missing"));
    }
}

/// Reports an error if `key` is set, since it would have no effect without `need`.
pub(super) fn refuse(table: Node, key: &str, need: &str, report: &mut Report) {
    if let Some(value) = table.get(key) {
        report.error(value.key_span(), format!("`{key}` needs {need}"));
    }
}

pub(super) fn pipeline(
    table: Node,
    key: &str,
    place: Place,
    report: &mut Report,
) -> Option<Entries> {
    Some(PipelineReader::new(KINDS, report).pipeline(table.get(key)?, place))
}

/// Checks the `socket` of `table`, and adjusts a default water mark to the one that is set.
/// `addresses` is `None` if they have errors.
pub(super) fn finish_socket(
    options: &mut SocketOptions,
    table: Node,
    addresses: Option<&[&Address]>,
    report: &mut Report,
) {
    let Some(socket) = table.get("socket") else { return };
    for (key, _) in socket.entries() {
        if let Some(need) = addresses.and_then(|all| SocketOptions::unmet_need(key, all)) {
            refuse(socket, key, need, report);
        }
    }
    if options.group.as_ref().is_some_and(String::is_empty) {
        report.error(socket.span_of("group"), "this cannot be empty");
    }
    let (low, high) = (options.low_water, options.high_water);
    if low > high && !report.is_faulty(socket) {
        match (socket.get("low_water"), socket.get("high_water")) {
            (None, _) => options.low_water = Size(high.0 / 2),
            (_, None) => options.high_water = Size(low.0 * 2),
            (Some(node), Some(_)) => {
                report.error(node.span(), format!("`low_water` is above `high_water`, {high}"));
            }
        }
    }
}
