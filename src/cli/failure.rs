//! A command's errors and exit codes.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::config::ConfigError;

/// `EX_CONFIG` of sysexits.h, on which the systemd unit does not restart.
const BAD_CONFIG: u8 = 78;
const USAGE: u8 = 2;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Config(#[from] ConfigError),
    /// A running daemon's report on the config that it was asked to reload.
    #[error("{0}")]
    ConfigRejected(String),
    #[error("error: {0}")]
    Usage(String),
    #[error("error: {0}")]
    Runtime(String),
    /// Writing to standard output failed. Other I/O errors need a message that names the cause.
    #[error("error: cannot write the output: {0}")]
    Output(#[from] io::Error),
}

/// Prints the failure and returns its exit code. Avoids `eprintln!`, which panics on a closed
/// stream.
pub fn exit_code(outcome: Result<(), Failure>) -> ExitCode {
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    let code = match &failure {
        // The reader, such as `head`, has closed the pipe on purpose.
        Failure::Output(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Failure::Config(_) | Failure::ConfigRejected(_) => BAD_CONFIG.into(),
        Failure::Usage(_) => USAGE.into(),
        _ => ExitCode::FAILURE,
    };
    let _ = writeln!(io::stderr(), "{failure}");
    code
}
