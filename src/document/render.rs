//! Diagnostics as plain text.

use std::borrow::Cow;
use std::sync::LazyLock;

use annotate_snippets::{AnnotationKind, Level, Snippet};
use regex::{Captures, Regex};

use super::report::Diagnostic;

/// Messages quote the file, which may hold a very long string.
const MAX_MESSAGE_CHARS: usize = 400;

pub struct Renderer<'a> {
    file: &'a str,
    text: &'a str,
    line_starts: Vec<usize>,
}

impl<'a> Renderer<'a> {
    pub fn new(file: &'a str, text: &'a str) -> Self {
        let later_lines = text.match_indices('\n').map(|(at, _)| at + 1);
        Self { file, text, line_starts: std::iter::once(0).chain(later_lines).collect() }
    }

    /// The number of the line that holds the byte at `offset`.
    pub fn line_number(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    /// `FILE:LINE:COLUMN: message`, for a log.
    pub fn one_line(&self, diagnostic: &Diagnostic) -> String {
        let (number, line, span) = self.locate(diagnostic);
        let column = line[..span.start].chars().count() + 1;
        format!("{}:{number}:{column}: {}", self.file, printable(&diagnostic.message))
    }

    /// The message, `FILE:LINE:COLUMN`, and the line with the place marked.
    pub fn error(&self, diagnostic: &Diagnostic) -> String {
        let (number, line, span) = self.locate(diagnostic);
        let line = &*without_passwords(line);
        let [start, end] = [span.start, span.end].map(|at| without_c1_controls(&line[..at]).len());
        let snippet = Snippet::source(without_c1_controls(line))
            .path(self.file)
            .line_start(number)
            .annotation(AnnotationKind::Primary.span(start..end));
        let title = Level::ERROR.primary_title(printable(&diagnostic.message));
        annotate_snippets::Renderer::plain().render(&[title.element(snippet)])
    }

    /// The first line of the diagnostic: its number, its text, and the place within it.
    fn locate(&self, diagnostic: &Diagnostic) -> (usize, &'a str, std::ops::Range<usize>) {
        let number = self.line_number(diagnostic.start);
        let line_start = self.line_starts[number - 1];
        let line = self.text[line_start..].lines().next().unwrap_or_default();
        let within = |offset: usize| line.floor_char_boundary(offset.saturating_sub(line_start));
        (number, line, within(diagnostic.start)..within(diagnostic.end.max(diagnostic.start)))
    }
}

/// Hides what follows `password =` or a misspelling of it, and keeps every position in the line. A value with a syntax error
/// has no certain end, so it is taken to run to the end of the line.
fn without_passwords(line: &str) -> Cow<'_, str> {
    static PASSWORD: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
        Regex::new(
            r#"(?i)(\b(?:pa?s+w\w*|pass|secret)["']?\s*=\s*)((?:"(?:[^"\\]|\\.)*"|'[^']*')(?:\s*[,}]|\s*$)|[^{\s].*)"#,
        )
    });
    let Ok(password) = &*PASSWORD else { return line.into() };
    password.replace_all(line, |found: &Captures<'_>| {
        let value = found[2].trim_end_matches([',', '}', ' ']);
        format!("{}{}{}", &found[1], "*".repeat(value.len()), &found[2][value.len()..])
    })
}

/// The snippet renderer replaces ASCII control characters, but terminals also act on C1 controls.
fn without_c1_controls(text: &str) -> String {
    text.replace(|character| matches!(character, '\u{80}'..='\u{9f}'), "\u{fffd}")
}

fn printable(message: &str) -> String {
    let mut shown = String::new();
    for (count, character) in message.chars().enumerate() {
        match character {
            _ if count == MAX_MESSAGE_CHARS => return shown + "...",
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}
