//! Diagnostics as plain text.

use std::borrow::Cow;
use std::sync::LazyLock;

use annotate_snippets::{AnnotationKind, Level, Snippet};
use regex::{Captures, Regex};

use super::node::Span;
use super::report::Diagnostic;

/// Messages quote the file, which may hold a very long string.
const MAX_MESSAGE_CHARS: usize = 400;

/// The files of a document, which follow each other in one range of positions.
#[derive(Default)]
pub struct Renderer<'a> {
    files: Vec<File<'a>>,
}

struct File<'a> {
    name: String,
    text: &'a str,
    /// The position of its first byte.
    offset: usize,
    line_starts: Vec<usize>,
}

/// The first line of a span.
struct Line<'a> {
    file: &'a str,
    number: usize,
    text: &'a str,
    /// The span's place within the line.
    marked: Span,
}

impl<'a> Renderer<'a> {
    /// Returns the position at which the text starts.
    pub fn add(&mut self, name: &str, text: &'a str) -> usize {
        // One more, since a span may point just past the end of a file.
        let offset = self.files.last().map_or(0, |last| last.offset + last.text.len() + 1);
        let later_lines = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = std::iter::once(0).chain(later_lines).collect();
        self.files.push(File { name: name.into(), text, offset, line_starts });
        offset
    }

    /// The number, within its file, of the line that holds the byte at `position`.
    pub fn line_number(&self, position: usize) -> usize {
        self.locate(position..position).number
    }

    /// `FILE:LINE:COLUMN`
    pub fn place(&self, position: usize) -> String {
        let Line { file, number, text, marked } = self.locate(position..position);
        format!("{file}:{number}:{}", text[..marked.start].chars().count() + 1)
    }

    /// `FILE:LINE:COLUMN: message`, for a log.
    pub fn one_line(&self, diagnostic: &Diagnostic) -> String {
        format!("{}: {}", self.place(diagnostic.start), printable(&diagnostic.message))
    }

    /// The message, `FILE:LINE:COLUMN`, and the line with the place marked.
    pub fn error(&self, diagnostic: &Diagnostic) -> String {
        let Line { file, number, text, marked } = self.locate(diagnostic.start..diagnostic.end);
        let line = &*without_passwords(text);
        let [start, end] =
            [marked.start, marked.end].map(|at| without_c1_controls(&line[..at]).len());
        let snippet = Snippet::source(without_c1_controls(line))
            .path(file)
            .line_start(number)
            .annotation(AnnotationKind::Primary.span(start..end));
        let title = Level::ERROR.primary_title(printable(&diagnostic.message));
        annotate_snippets::Renderer::plain().render(&[title.element(snippet)])
    }

    fn locate(&self, span: Span) -> Line<'_> {
        let file = &self.files[self.files.partition_point(|file| file.offset <= span.start) - 1];
        let number = file.line_starts.partition_point(|&start| start <= span.start - file.offset);
        let line_start = file.line_starts[number - 1];
        let text = file.text[line_start..].lines().next().unwrap_or_default();
        let within =
            |at: usize| text.floor_char_boundary(at.saturating_sub(file.offset + line_start));
        Line {
            file: &file.name,
            number,
            text,
            marked: within(span.start)..within(span.end.max(span.start)),
        }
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
