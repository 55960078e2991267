//! twemproxy, with one connection to each server, which is its default.

use std::process::Command;

use super::{Kind, Server, first_line, locate};
use crate::Result;
use crate::scenario::Addresses;

const PROGRAM: &str = "nutcracker";

pub fn find() -> Result<Server> {
    let path = locate(PROGRAM)?;
    let banner = first_line(Command::new(&path).arg("-V"))?;
    let version = banner.rsplit('-').next().unwrap_or(&banner).to_owned();
    Ok(Server { kind: Kind::Twemproxy, name: "twemproxy".to_owned(), version, path })
}

/// It cannot be told to serve no statistics, and would serve them on every address.
pub fn stats_arguments(addresses: &Addresses) -> [String; 4] {
    [
        "-a".into(),
        addresses.metrics.ip().to_string(),
        "-s".into(),
        addresses.metrics.port().to_string(),
    ]
}

pub fn config(addresses: &Addresses) -> String {
    let servers =
        String::from_iter(addresses.backends.iter().map(|address| format!("    - {address}:1\n")));
    format!(
        "shards:\n  listen: {}\n  redis: true\n  distribution: ketama\n  hash: fnv1a_64\n  servers:\n{servers}",
        addresses.listeners[0]
    )
}
