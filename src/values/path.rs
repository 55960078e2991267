//! Paths of folders and files, whose variables are expanded.

use std::path::PathBuf;

use serde::Deserializer;

use super::address::expand_variables;
use super::text::parse_text;

/// For `deserialize_with`.
pub fn folder_path<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    parse_text(from, "a path such as \"/var/lib/pipewright\"", parse).map(Some)
}

/// For `deserialize_with`: a path, or an optional one.
pub fn file_path<'de, D: Deserializer<'de>, T: From<PathBuf>>(from: D) -> Result<T, D::Error> {
    parse_text(from, "the path of a file, in quotes", parse).map(T::from)
}

fn parse(text: &str) -> Result<PathBuf, String> {
    match expand_variables(text)? {
        path if path.is_empty() => Err("this cannot be empty".into()),
        path if path.contains(char::is_control) => {
            Err("a path cannot hold a control character".into())
        }
        path if path.starts_with('~') => Err("`~` is not expanded; write `${HOME}`".into()),
        path => Ok(path.into()),
    }
}
