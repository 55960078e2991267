//! Values that the config names, and does not hold: `{ env = "NAME" }` and `{ file = "path" }`.

use std::os::unix::ffi::OsStringExt;
use std::{env, fmt};

use super::address::expand_variables;
use super::file::read_named_file;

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
            Self::File(path) => read_named_file(expand_variables(path)?.as_ref()),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "{{ env = {name:?} }}"),
            Self::File(path) => write!(f, "{{ file = {path:?} }}"),
        }
    }
}
