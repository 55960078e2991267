//! `schema`, `completions` and `man`: files that other programs read.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;

use super::failure::Failure;
use crate::config;

pub fn schema() -> Result<(), Failure> {
    Ok(writeln!(io::stdout(), "{:#}", config::schema())?)
}

pub fn completions(mut command: Command, shell: Shell) -> Result<(), Failure> {
    // Generate into memory, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "pipewright", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn man_page(command: Command) -> Result<(), Failure> {
    Ok(clap_mangen::Man::new(command).render(&mut io::stdout())?)
}
