//! `server`: takes a server out of use, and puts it back.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::failure::Failure;
use super::remote::Remote;
use super::table::escaped;
use crate::config::Source;
use crate::daemon::admin::control::Client;
use crate::daemon::admin::report::ServerChange;
use crate::upstream::Mode;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give it nothing new, and let what it has finish
    Drain(Leaving),
    /// Give it nothing new, and close its connections
    Disable(Leaving),
    /// Put it back in use
    Enable(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The server, as `status` shows it
    #[arg(value_name = "UPSTREAM/SERVER")]
    server: String,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
pub struct Leaving {
    #[command(flatten)]
    target: Target,
    /// Return only when it has no connection left
    #[arg(long)]
    wait: bool,
    /// Fail if it is not empty after this long
    #[arg(long, requires = "wait", default_value = "1h", value_name = "DURATION")]
    timeout: humantime::Duration,
}

pub fn run(command: &Command, source: &Source) -> Result<(), Failure> {
    let (Target { server, remote }, mode, patience) = match command {
        Command::Drain(it) => (&it.target, Mode::Draining, it.wait.then_some(it.timeout)),
        Command::Disable(it) => (&it.target, Mode::Disabled, it.wait.then_some(it.timeout)),
        Command::Enable(target) => (target, Mode::Enabled, None),
    };
    remote.with_daemon(source, |daemon| {
        let change = daemon.set_mode(server, mode)?;
        patience.map(|timeout| wait_until_empty(daemon, &change, timeout)).transpose()?;
        let ServerChange { upstream, servers, .. } = &change;
        let empty = if patience.is_some() { ", and has no connection" } else { "" };
        let lines = servers
            .iter()
            .map(|it| format!("{}/{} is {}{empty}", escaped(upstream), escaped(it), mode.name()));
        let json = json!({ "ok": true, "upstream": upstream, "servers": servers, "mode": mode });
        remote.print_outcome(&Vec::from_iter(lines).join("\n"), &json)
    })
}

fn wait_until_empty(
    daemon: &Client,
    change: &ServerChange,
    timeout: humantime::Duration,
) -> Result<(), Failure> {
    let started = Instant::now();
    loop {
        let upstreams =
            daemon.status()?.upstreams.into_iter().filter(|it| it.name == change.upstream);
        let servers = Vec::from_iter(
            upstreams.flat_map(|it| it.servers).filter(|it| change.servers.contains(&it.name)),
        );
        let open: u64 = servers.iter().map(|server| server.connections_open).sum();
        let failure = match open {
            _ if servers.is_empty() => {
                "the server has left the config, and may still have connections".into()
            }
            _ if servers.iter().any(|server| server.mode == Mode::Enabled) => {
                "the server was enabled again".into()
            }
            0 => return Ok(()),
            _ if started.elapsed() < *timeout => {
                thread::sleep(POLL_INTERVAL);
                continue;
            }
            _ => format!(
                "after {timeout} the server is still {}, with connections open: {open}",
                change.mode.name()
            ),
        };
        return Err(Failure::Runtime(failure));
    }
}
