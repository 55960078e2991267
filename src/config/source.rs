//! Where the config comes from.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use super::load::load;
use super::plan::Plan;
use super::settings::AdminOptions;
use crate::document::{Document, Renderer, Report};
use crate::values::{MIB, Size};

const EMBEDDED: &str = include_str!("../../config/default.toml");
const DEFAULT_PATH: &str = "/etc/pipewright/pipewright.toml";
const MAX_FILE: Size = Size(16 * MIB);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    File(PathBuf),
    Embedded,
}

/// All that is wrong with a config, as plain text that starts with `error: `.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl Source {
    /// The file that `--config` names, else `PIPEWRIGHT_CONFIG`, else the default path if anything
    /// is there, else the embedded config.
    pub fn locate(named: Option<PathBuf>) -> Self {
        let from_environment = || env::var_os("PIPEWRIGHT_CONFIG").filter(|path| !path.is_empty());
        // A default file that cannot be read is an error, not a reason to run something else.
        let is_absent = |error: io::Error| error.kind() == io::ErrorKind::NotFound;
        match named.or_else(|| from_environment().map(PathBuf::from)) {
            Some(path) => Self::File(path),
            None if Path::new(DEFAULT_PATH).symlink_metadata().is_err_and(is_absent) => {
                Self::Embedded
            }
            None => Self::File(DEFAULT_PATH.into()),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Embedded => None,
        }
    }

    pub fn load(&self) -> Result<Plan, ConfigError> {
        self.parse(&self.read()?)
    }

    /// Validates `text` as the content of this source.
    pub fn parse(&self, text: &str) -> Result<Plan, ConfigError> {
        let (name, body) = (self.to_string(), without_bom(text));
        let renderer = Renderer::new(&name, body);
        let mut report = Report::default();
        let plan = match Document::parse(body) {
            Ok(document) => load(document.root(), &mut report),
            Err(mut errors) => {
                // The first syntax error on a line tends to cause the others.
                errors.dedup_by_key(|(span, _)| renderer.line_number(span.start));
                errors.into_iter().for_each(|(span, message)| report.error(span, message));
                None
            }
        };
        match plan {
            Some(plan) if report.errors().len() == 0 => {
                let warnings = report.warnings().map(|warning| renderer.one_line(warning));
                Ok(Plan { warnings: warnings.collect(), text: text.into(), ..plan })
            }
            _ => {
                let errors: String = report.errors().map(|e| renderer.error(e) + "\n\n").collect();
                let count = match report.errors().len() {
                    1 => "1 error".into(),
                    count if report.is_full() => format!("at least {count} errors"),
                    count => format!("{count} errors"),
                };
                Err(ConfigError(format!("{errors}{name} has {count}")))
            }
        }
    }

    /// Reads only `[admin] control`, even from a file with errors, so that `reload` can still reach
    /// the daemon.
    pub fn control_path(&self) -> Result<Option<PathBuf>, ConfigError> {
        let text = self.read()?;
        let document = Document::parse_lenient(without_bom(&text));
        let admin = document.root().get("admin");
        Ok(admin.and_then(|admin| Report::default().read::<AdminOptions>(admin)?.control))
    }

    fn read(&self) -> Result<String, ConfigError> {
        let Self::File(path) = self else { return Ok(EMBEDDED.into()) };
        let unreadable = |why: String| ConfigError(format!("error: cannot read {self}: {why}"));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE.0 as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| unreadable(error.to_string()))?;
        if bytes.len() > MAX_FILE.0 {
            return Err(unreadable(format!("a config is at most {MAX_FILE}")));
        }
        // ASCII saved as UTF-16 is valid UTF-8, and only its NULs reveal it.
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let text = valid.split('\0').next().unwrap_or_default();
        if text.len() < bytes.len() {
            return Err(unreadable(format!(
                "line {} is not UTF-8 text; save the file as UTF-8, not as UTF-16 or Windows-1252",
                text.split('\n').count()
            )));
        }
        Ok(text.into())
    }
}

/// The parser would skip it too, but the columns of the first line would be off by one.
fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Embedded => f.write_str("the embedded default config"),
        }
    }
}
