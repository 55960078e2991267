//! `failback`: ends an upstream's failover.

use serde_json::json;

use super::failure::Failure;
use super::remote::Remote;
use super::table::escaped;
use crate::config::Source;
use crate::daemon::admin::report::Failback;

#[derive(clap::Args)]
pub struct Args {
    /// The upstream's name
    upstream: String,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(Args { upstream, remote }: &Args, source: &Source) -> Result<(), Failure> {
    remote.with_daemon(source, |daemon| {
        let Failback { upstream, left } = daemon.fail_back(upstream)?;
        let text = match left.is_empty() {
            true => format!("{upstream} has not failed over"),
            false => format!("{upstream} has failed back from {}", left.join(", ")),
        };
        remote.print_outcome(
            &escaped(&text),
            &json!({ "ok": true, "upstream": upstream, "left": left }),
        )
    })
}
