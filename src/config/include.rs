//! Parses a config's files, and joins them into one document.

use super::files::{Files, without_bom};
use super::load::File;
use crate::document::{Document, Renderer, Report};

const SHARED_KEYS: [&str; 2] = ["listener", "upstream"];

/// `name` is that of the main file. The document is `None` if a file cannot be read or parsed, since
/// whatever it defines would then be reported as missing.
pub(super) fn parse<'a>(
    name: &str,
    files: &'a Files,
    report: &mut Report,
) -> (Option<Document<'a>>, Renderer<'a>) {
    let mut renderer = Renderer::default();
    let mut whole = parse_one(name, &files.main, &mut renderer, report);
    for include in &files.includes {
        if let Err(message) = &include.files {
            report.error(include.span.clone(), message);
            whole = None;
        } else if let Some(folder) = &include.missing_folder {
            report.warn(include.span.clone(), format!("there is no folder {}", folder.display()));
        }
    }
    for (path, text) in files.included() {
        let part = parse_one(&path.to_string_lossy(), text, &mut renderer, report);
        whole = whole.zip(part).map(|(mut whole, part)| {
            check_keys(&part, report);
            for (key, name, [first, second]) in whole.merge(part, &SHARED_KEYS) {
                report.error(
                    second,
                    format!("{key} `{name}` is defined at {} too", renderer.place(first.start)),
                );
            }
            whole
        });
    }
    (whole, renderer)
}

fn parse_one<'a>(
    name: &str,
    text: &'a str,
    renderer: &mut Renderer<'a>,
    report: &mut Report,
) -> Option<Document<'a>> {
    let text = without_bom(text);
    let parsed = Document::parse(text, renderer.add(name, text));
    let report_all = |mut errors: Vec<(std::ops::Range<usize>, String)>| {
        // The first syntax error on a line tends to cause the others.
        errors.dedup_by_key(|(span, _)| renderer.line_number(span.start));
        errors.into_iter().for_each(|(span, message)| report.error(span, message));
    };
    parsed.map_err(report_all).ok()
}

fn check_keys(part: &Document<'_>, report: &mut Report) {
    // It has a report of its own, which forgets its nodes before they are moved.
    let mut own = Report::default();
    own.read::<File>(part.root());
    own.errors().for_each(|error| report.error(error.start..error.end, &error.message));
    for (key, node) in part.root().entries() {
        let message = match key {
            "include" => "includes do not nest; list this in the main file".into(),
            "runtime" | "log" | "admin" => format!("`{key}` belongs in the main file"),
            _ if SHARED_KEYS.contains(&key) && !node.is_table() => {
                format!("each {key} is one table with a name, under `[{key}.NAME]`")
            }
            _ => continue,
        };
        report.error(node.key_span(), message);
    }
}
