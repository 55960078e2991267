//! dnsdist with no cache, and none of its traffic to the internet.

use std::process::Command;

use super::{Kind, Server, first_line, locate};
use crate::Result;
use crate::scenario::Addresses;

pub const ARGUMENTS: &[&str] = &["--supervised", "--disable-syslog", "-C"];

pub fn find() -> Result<Server> {
    let path = locate("dnsdist")?;
    let banner = first_line(Command::new(&path).arg("--version"))?;
    let version = banner.split_whitespace().nth(1).unwrap_or(&banner).to_owned();
    Ok(Server { kind: Kind::Dnsdist, name: "dnsdist".to_owned(), version, path })
}

/// It receives and sends its clients' datagrams in batches, which is not its default.
pub fn config(addresses: &Addresses) -> String {
    let servers = String::from_iter(
        addresses.backends.iter().map(|address| format!("newServer('{address}'):setUp()\n")),
    );
    format!(
        "setSecurityPollSuffix('')\nsetLocal('{}')\nsetServerPolicy(roundrobin)\n\
         setUDPMultipleMessagesVectorSize(64)\n{servers}",
        addresses.listeners[0]
    )
}
