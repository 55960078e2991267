//! `tap`: a listener's frames as they pass.

use std::io::{self, Write};

use super::failure::Failure;
use super::remote::{self, Remote};
use super::table::escaped;
use super::units::count;
use crate::config::Source;
use crate::daemon::admin::control::TapEvent;
use crate::daemon::admin::report::{Direction, Tapped};

#[derive(clap::Args)]
pub struct Args {
    /// The listener's name
    listener: String,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(Args { listener, remote }: &Args, source: &Source) -> Result<(), Failure> {
    remote.with_daemon(source, |daemon| {
        let mut tap = daemon.tap(listener)?;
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
