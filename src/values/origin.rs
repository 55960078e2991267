//! Values that the config names, and does not hold: `{ env = "NAME" }` and `{ file = "path" }`.

use std::os::unix::ffi::OsStringExt;
use std::{env, fmt};

use super::address::expand_variables;
use super::file::read_at_most;
use super::size::{MIB, Size};

const LARGEST_FILE: Size = Size(MIB);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Env(String),
    File(String),
}

impl Origin {
    /// `None` unless exactly one is set.
    pub fn one_of(env: Option<String>, file: Option<String>) -> Option<Self> {
        env.map(Self::Env).xor(file.map(Self::File))
    }

    pub fn read(&self) -> Result<Vec<u8>, String> {
        match self {
            Self::Env(name) => env::var_os(name)
                .map(OsStringExt::into_vec)
                .ok_or(format!("the environment variable `{name}` is not set")),
            Self::File(path) => read_file(&expand_variables(path)?),
        }
    }
}

fn read_file(path: &str) -> Result<Vec<u8>, String> {
    let bytes = read_at_most(path.as_ref(), LARGEST_FILE.0 + 1)
        .map_err(|error| format!("cannot read `{path}`: {error}"))?;
    if bytes.len() > LARGEST_FILE.0 {
        return Err(format!("`{path}` is larger than {LARGEST_FILE}"));
    }
    Ok(bytes)
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "{{ env = {name:?} }}"),
            Self::File(path) => write!(f, "{{ file = {path:?} }}"),
        }
    }
}
