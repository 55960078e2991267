//! What the loads share whose clients and servers are real programs. They all run on the load's CPU.

use std::process::Command;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::Result;
use crate::process::Process;
use crate::servers::locate;

/// `arguments` are separated by spaces.
pub fn start(program: &str, arguments: &str) -> Result<Process> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cpu = (0..CpuSet::count()).find(|&cpu| allowed.is_set(cpu) == Ok(true)).ok_or("no CPU")?;
    Process::spawn(&command(program, arguments)?, tempfile::tempdir()?, &cpu.to_string())
}

/// Runs a program to its end, and returns what it printed.
pub fn run(program: &str, arguments: &str) -> Result<String> {
    let output = command(program, arguments)?.output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    if output.status.success() {
        Ok(text)
    } else {
        Err(format!("{program} failed:\n{text}").into())
    }
}

fn command(program: &str, arguments: &str) -> Result<Command> {
    let mut command = Command::new(locate(program)?);
    command.args(arguments.split(' '));
    Ok(command)
}

/// The whole number that follows `label`.
pub fn number_after(text: &str, label: &str) -> Result<u64> {
    let rest = text.split_once(label).ok_or(format!("no `{label}` in:\n{text}"))?.1.trim_start();
    Ok(rest.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default().parse()?)
}

/// Fails unless the servers together got exactly `sent`, and each a fair part of it.
pub fn check_shares(shares: &[u64], sent: u64) -> Result<()> {
    let is_fair = shares.iter().all(|share| 4 * share * shares.len() as u64 >= sent);
    match is_fair && shares.iter().sum::<u64>() == sent {
        true => Ok(()),
        false => Err(format!("{sent} requests were sent, and the servers got {shares:?}").into()),
    }
}
