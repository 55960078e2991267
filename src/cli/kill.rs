//! `kill`: closes one connection.

use serde_json::json;

use super::failure::Failure;
use super::remote::Remote;
use crate::config::Source;

#[derive(clap::Args)]
pub struct Args {
    /// The connection's id, as `connections` and the access log show it
    id: u64,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(Args { id, remote }: &Args, source: &Source) -> Result<(), Failure> {
    remote.with_daemon(source, |daemon| {
        daemon.kill(*id)?;
        remote.print_outcome(&format!("closed connection {id}"), &json!({ "ok": true, "id": id }))
    })
}
