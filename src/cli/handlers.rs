//! `handlers`: the handler reference, for a terminal and as Markdown.

use std::io::{self, Write};

use super::failure::Failure;
use crate::config::reference::{HandlerReference, OptionReference};
use crate::handlers::{KINDS, Kind};
use crate::values::choose;

const WIDTH: usize = 80;

const MARKDOWN_HEAD: &str = "\
# Handlers

<!-- Generated from the handlers' options: cargo run -q -- reference > docs/handlers.md -->

An entry of a pipeline is a handler's name, or a table with `type` and options.
`pipewright handlers NAME` prints the same reference in a terminal.
[Configuration](configuration.md) explains the kinds of value, and the order of handlers.
";

#[derive(clap::Args)]
pub struct Args {
    /// The handler to describe
    name: Option<String>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let out = &mut io::stdout().lock();
    match &args.name {
        Some(name) => {
            let kind = choose("handler", name, KINDS, |kind| kind.name).map_err(Failure::Usage)?;
            Ok(describe(kind, out)?)
        }
        None => Ok(list(out)?),
    }
}

fn list(out: &mut impl Write) -> io::Result<()> {
    let width = KINDS.iter().map(|kind| kind.name.len() + 2).max().unwrap_or_default();
    for kind in KINDS {
        wrap(out, &format!("{:width$}", kind.name), HandlerReference::of(kind).summary())?;
    }
    writeln!(out, "\n`pipewright handlers NAME` shows a handler's options and an example.")
}

fn describe(kind: &Kind, out: &mut impl Write) -> io::Result<()> {
    let reference = HandlerReference::of(kind);
    writeln!(out, "{}", kind.name)?;
    for paragraph in reference.description.iter().chain([&placement(kind)]) {
        wrap(out, "  ", paragraph)?;
        writeln!(out)?;
    }
    writeln!(out, "Options{}", if reference.options.is_empty() { "\n  none" } else { "" })?;
    for option in &reference.options {
        let default = match &option.default {
            Some(value) => format!("; default {value}"),
            None if option.is_required => "; required".into(),
            None => String::new(),
        };
        writeln!(out, "  {} ({}{default})", option.name, option.takes)?;
        wrap(out, "      ", &option.description)?;
    }
    writeln!(out, "\nExample")?;
    reference.example.lines().try_for_each(|line| writeln!(out, "  {line}"))
}

/// Word-wraps `text` after `lead`, and indents later lines by the width of `lead`.
fn wrap(out: &mut impl Write, lead: &str, text: &str) -> io::Result<()> {
    let mut line = lead.to_owned();
    for word in text.split(' ') {
        if line.len() > lead.len() && line.len() + word.len() > WIDTH {
            writeln!(out, "{}", line.trim_end())?;
            line = " ".repeat(lead.len());
        }
        line.extend([word, " "]);
    }
    writeln!(out, "{}", line.trim_end())
}

fn placement(kind: &Kind) -> String {
    let places: Vec<_> = kind.places.iter().map(|place| place.describe()).collect();
    format!("It {} {}.", if kind.is_last { "ends" } else { "goes in" }, places.join(", or "))
}

pub fn markdown() -> Result<(), Failure> {
    let out = &mut io::stdout().lock();
    let references: Vec<_> = KINDS.iter().map(|kind| (kind, HandlerReference::of(kind))).collect();
    writeln!(out, "{MARKDOWN_HEAD}\n| Handler | What it does |\n|---|---|")?;
    for (Kind { name, .. }, reference) in &references {
        writeln!(out, "| [`{name}`](#{name}) | {} |", reference.summary())?;
    }
    for (kind, reference) in &references {
        writeln!(out, "\n## {}\n\n{}\n", kind.name, reference.description.join("\n\n"))?;
        writeln!(out, "{}\n", placement(kind))?;
        if !reference.options.is_empty() {
            let rows: String = reference.options.iter().map(markdown_row).collect();
            writeln!(out, "| Option | Takes | Default | Meaning |\n|---|---|---|---|\n{rows}")?;
        }
        writeln!(out, "```toml\n{}```", reference.example)?;
    }
    Ok(())
}

fn markdown_row(option: &OptionReference) -> String {
    let OptionReference { name, takes, description, .. } = option;
    let default = match &option.default {
        Some(value) => format!("`{value}`"),
        None => (if option.is_required { "required" } else { "unset" }).into(),
    };
    format!("| `{name}` | {takes} | {default} | {description} |\n")
}
