//! carbon-c-relay with one worker, no statistics, and queues that hold a whole turn.

use std::fs::{self, File};
use std::process::Command;

use super::{Kind, Server, first_line, locate};
use crate::Result;
use crate::scenario::{Addresses, Choice, FrameJob, Job};

pub const PROGRAM: &str = "carbon-c-relay";

/// A full queue drops lines instead of pausing the sender, and a thread that finds its queue empty
/// sleeps for a quarter of a second. So the queues are far longer than the default.
pub const ARGUMENTS: &[&str] = &["-w", "1", "-s", "-q", "8000000", "-b", "2500", "-L", "15", "-f"];

pub fn find() -> Result<Server> {
    let path = locate(PROGRAM)?;
    let banner = first_line(Command::new(&path).arg("-v"))?;
    let version = banner.split_whitespace().nth(1).unwrap_or(&banner).trim_start_matches('v');
    Ok(Server { kind: Kind::Carbon, name: PROGRAM.to_owned(), version: version.to_owned(), path })
}

pub fn config(job: Job, addresses: &Addresses) -> String {
    let mut config = format!("listen type linemode {} proto tcp;\n", addresses.listeners[0]);
    if let Job::Frames(FrameJob { choice: Choice::Rules(rules), .. }) = job {
        for (backend, address) in addresses.backends.iter().enumerate() {
            config += &format!("cluster backend{backend} forward {address};\n");
        }
        for (pattern, backend) in rules.patterns() {
            config += &format!("match {pattern} send to backend{backend} stop;\n");
        }
        return config;
    }
    let servers: Vec<_> = addresses.backends.iter().map(ToString::to_string).collect();
    config + &format!("cluster ring carbon_ch {};\nmatch * send to ring stop;\n", servers.join(" "))
}

/// The backend that carbon-c-relay's test mode gives each line. It has to be asked for each turn,
/// since the ring depends on the backends' addresses.
pub fn placement(job: Job, addresses: &Addresses, lines: &[Vec<u8>]) -> Result<Vec<usize>> {
    let directory = tempfile::tempdir()?;
    let [config_file, input] = ["config", "lines"].map(|name| directory.path().join(name));
    fs::write(&config_file, config(job, addresses))?;
    fs::write(&input, [lines.join(&b'\n'), vec![b'\n']].concat())?;
    let mut command = Command::new(locate(PROGRAM)?);
    let output = command.args(["-t", "-f"]).arg(config_file).stdin(File::open(input)?).output()?;
    // The config is printed first, and lists the servers too.
    let text = String::from_utf8(output.stdout)?;
    let answers = text.split("carbon_ch(ring)").skip(1);
    let backends: Vec<_> = answers
        .filter_map(|answer| {
            let address = answer.split_whitespace().next()?.parse().ok()?;
            addresses.backends.iter().position(|&backend| backend == address)
        })
        .collect();
    if backends.len() != lines.len() {
        return Err(
            format!("{PROGRAM} -t placed {} of {} lines", backends.len(), lines.len()).into()
        );
    }
    Ok(backends)
}
