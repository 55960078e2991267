//! `reload`: has the daemon read its config again, and reports how that went.

use serde_json::json;

use super::failure::Failure;
use super::remote::Remote;
use crate::config::Source;

pub fn run(remote: &Remote, source: &Source) -> Result<(), Failure> {
    remote.with_daemon(source, |daemon| {
        let notes = daemon.reload()?;
        let text: String = notes.iter().map(|note| format!("\nnote: {note}")).collect();
        remote.print_outcome(&format!("reloaded{text}"), &json!({ "ok": true, "notes": notes }))
    })
}
