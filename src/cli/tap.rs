//! `tap`: a listener's frames as they pass.

use std::io::{self, Write};

use super::failure::Failure;
use super::remote::{self, Remote};
use super::table::escaped;
use super::units::count;
use crate::config::Source;
use crate::daemon::admin::control::TapEvent;
use crate::daemon::admin::operations::TapOptions;
use crate::daemon::admin::report::{Direction, Tapped};
use crate::values::{Cidr, Pattern};

#[derive(clap::Args)]
pub struct Args {
    /// The listener's name
    listener: String,
    /// Show the bytes as they are on the wire, before the framer
    #[arg(long)]
    raw: bool,
    /// Show only the clients of this address or network; may be repeated
    #[arg(long, value_name = "NETWORK")]
    client: Vec<Cidr>,
    /// Show only the frames, or with --raw the reads and writes, that match
    #[arg(long, allow_hyphen_values = true)]
    regex: Option<Pattern>,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(args: Args, source: &Source) -> Result<(), Failure> {
    let Args { listener, raw, client: clients, regex, remote } = args;
    remote.with_daemon(source, |daemon| {
        let mut tap = daemon.tap(&listener, TapOptions { raw, clients, regex })?;
        // After this line every frame is shown or counted as missed, so a script can wait for it.
        let _ = writeln!(io::stderr(), "tapping {listener}; Ctrl-C stops");
        loop {
            let event = tap.next_event()?;
            if remote.json {
                remote::print_json(&event)?;
            } else {
                writeln!(io::stdout(), "{}", describe(&event))?;
            }
        }
    })
}

fn describe(event: &TapEvent) -> String {
    match event {
        TapEvent::Missed { frames } => format!("({} frames missed)", count(*frames)),
        TapEvent::Frame(Tapped { connection, peer, direction, length, payload }) => {
            let direction = match direction {
                Direction::In => "in ",
                Direction::Out => "out",
            };
            let ellipsis = if *length > payload.len() as u64 { "..." } else { "" };
            let (peer, payload) = (escaped(peer), payload.escape_ascii());
            format!("{connection}  {peer}  {direction} {length:>6} B  \"{payload}\"{ellipsis}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(payload: &[u8]) -> String {
        describe(&TapEvent::Frame(Tapped::new(7, "unix:\n".into(), Direction::In, payload)))
    }

    #[test]
    fn a_peers_bytes_are_escaped() {
        assert_eq!(line(b"a\x1b[2J\xff\n"), r#"7  unix:\n  in       7 B  "a\x1b[2J\xff\n""#);
    }

    #[test]
    fn a_truncated_payload_is_marked() {
        assert!(line(&[b'a'; 4096]).ends_with("a\""));
        assert!(line(&[b'a'; 4097]).ends_with("a\"..."));
    }
}
