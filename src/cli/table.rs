//! Aligned tables for a person to read.

use std::io::{self, Write};

use clap::builder::styling::{AnsiColor, Style};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
const HEADING: Style = Style::new().bold();

pub struct Cell {
    text: String,
    style: Style,
}

impl Cell {
    pub fn styled(text: impl AsRef<str>, style: Style) -> Self {
        Self { text: escaped(text.as_ref()), style }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(text, Style::new())
    }
}

/// Makes text safe for a terminal. A peer chooses some of it, such as its Unix socket's path.
pub fn escaped(text: &str) -> String {
    text.escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
}

#[derive(Clone, Copy)]
pub enum Column {
    Left(&'static str),
    Right(&'static str),
}

pub struct Table<const N: usize> {
    columns: [Column; N],
    rows: Vec<[Cell; N]>,
    shown: usize,
}

impl<const N: usize> Table<N> {
    pub fn new(columns: [Column; N], rows: impl IntoIterator<Item = [Cell; N]>) -> Self {
        let headings =
            columns.map(|(Column::Left(name) | Column::Right(name))| Cell::styled(name, HEADING));
        Self { columns, rows: [headings].into_iter().chain(rows).collect(), shown: N }
    }

    /// Leaves out the last `count` columns.
    pub fn without_last(self, count: usize) -> Self {
        Self { shown: N - count, ..self }
    }

    /// Writes the table after a blank line, or nothing if it has no rows.
    pub fn write_section(&self, out: &mut impl Write, colour: bool) -> io::Result<()> {
        if self.rows.len() == 1 {
            return Ok(());
        }
        writeln!(out)?;
        self.write(out, colour)
    }

    pub fn write(&self, out: &mut impl Write, colour: bool) -> io::Result<()> {
        let widths: [usize; N] = std::array::from_fn(|index| {
            self.rows.iter().map(|row| row[index].text.chars().count()).max().unwrap_or(0)
        });
        for row in &self.rows {
            let mut line = String::new();
            for ((Cell { text, style }, column), width) in
                row.iter().zip(self.columns).zip(widths).take(self.shown)
            {
                let style = if colour { *style } else { Style::new() };
                let padding = " ".repeat(width - text.chars().count());
                line += &match column {
                    Column::Left(_) => format!("{style}{text}{style:#}{padding}  "),
                    Column::Right(_) => format!("{padding}{style}{text}{style:#}  "),
                };
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(colour: bool) -> String {
        let rows = [["é\x1b\"".into(), Cell::styled("1", GOOD)], ["b".into(), "1,000".into()]];
        let mut out = Vec::new();
        Table::new([Column::Left("NAME"), Column::Right("N")], rows)
            .write(&mut out, colour)
            .unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn cells_are_escaped_and_aligned() {
        assert_eq!(written(false), "NAME          N\né\\u{1b}\"      1\nb         1,000\n");
    }

    #[test]
    fn colour_takes_no_room() {
        assert!(written(true).contains("\"      \x1b[32m1\x1b[0m\n"));
    }
}
