//! `health`: the exit status says whether the daemon is serving.

use serde_json::json;

use super::failure::Failure;
use super::remote::Remote;
use crate::config::Source;

pub fn run(remote: &Remote, source: &Source) -> Result<(), Failure> {
    let outcome = remote.with_daemon(source, |daemon| {
        daemon.health()?;
        remote.print_outcome("healthy", &json!({ "ok": true }))
    });
    // Docker's health check defines only the exit codes 0 and 1.
    outcome.map_err(|failure| match failure {
        Failure::Config(error) => Failure::Runtime(error.to_string().replacen("error: ", "", 1)),
        other => other,
    })
}
