//! What the commands that talk to a running daemon share.

use std::env;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;

use super::failure::Failure;
use crate::config::Source;
use crate::daemon::admin::control::{self, Client};

const CONTROL_SOCKET_HINT: &str = "Set `control = \"/path/to/control.sock\"` under [admin] in the daemon's \
                           config, and give this command that config with --config, or that path \
                           with --control.";

#[derive(clap::Args)]
pub struct Remote {
    /// The daemon's control socket [default: `[admin] control` of the config, else the socket of
    /// the systemd unit]
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::FilePath)]
    control: Option<PathBuf>,
    /// Print JSON, one value a line
    #[arg(long)]
    pub json: bool,
}

impl Remote {
    /// Finds the daemon and runs `command` with it. With `--json`, a failure is printed as JSON too.
    pub fn with_daemon(
        &self,
        source: &Source,
        command: impl FnOnce(&Client) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.client(source).and_then(|daemon| command(&daemon)).inspect_err(|failure| {
            if self.json {
                let text = failure.to_string();
                let error = text.strip_prefix("error: ").unwrap_or(&text);
                let _ = print_json(&json!({ "ok": false, "error": error }));
            }
        })
    }

    fn client(&self, source: &Source) -> Result<Client, Failure> {
        let named = match &self.control {
            Some(path) => Some(path.clone()),
            None => source.control_path()?,
        };
        control::locate(named).map(Client::new).ok_or_else(|| {
            Failure::Runtime(format!("{source} names no control socket\n{CONTROL_SOCKET_HINT}"))
        })
    }

    pub fn print_outcome(&self, text: &str, json: &impl Serialize) -> Result<(), Failure> {
        if self.json { print_json(json) } else { Ok(writeln!(io::stdout(), "{text}")?) }
    }
}

pub fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    let line = serde_json::to_string(value).map_err(io::Error::from)?;
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub fn colour() -> bool {
    io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

impl From<control::Error> for Failure {
    fn from(error: control::Error) -> Self {
        match &error {
            control::Error::BadConfig(report) => Self::ConfigRejected(report.clone()),
            control::Error::Connect { cause, .. } => Self::Runtime(match cause.kind() {
                ErrorKind::PermissionDenied => {
                    format!("{error}\nOnly the daemon's user and root may use the control socket.")
                }
                _ => format!(
                    "{error}\nIs the daemon running? If it is, it has no control socket there. {CONTROL_SOCKET_HINT}"
                ),
            }),
            _ => Self::Runtime(error.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::net::UnixListener;
    use std::process::ExitCode;
    use std::sync::Arc;

    use super::*;
    use crate::daemon::admin::operations::ReloadError;
    use crate::daemon::admin::operations::fake::Fake;

    #[test]
    fn a_broken_config_still_finds_the_daemon_and_reports_its_result() {
        let directory = tempfile::tempdir().unwrap();
        let [config, socket] = ["config", "socket"].map(|name| directory.path().join(name));
        fs::write(&config, format!("[admin]\ncontrol = {socket:?}\n[listener.")).unwrap();
        let remote = Remote { control: None, json: false };
        let source = Source::File(config);
        let reload = || remote.with_daemon(&source, |daemon| Ok(daemon.reload().map(drop)?));
        assert!(reload().unwrap_err().to_string().ends_with(CONTROL_SOCKET_HINT));

        let daemon = Arc::new(Fake::default());
        let _server = control::serve(UnixListener::bind(socket).unwrap(), daemon.clone()).unwrap();
        for (error, code) in [
            (None, 0),
            (Some(ReloadError::BadConfig(String::new())), 78),
            (Some(ReloadError::Failed("the port is taken".into())), 1),
        ] {
            *daemon.reload_error.lock().unwrap() = error;
            assert_eq!(crate::cli::failure::exit_code(reload()), ExitCode::from(code));
        }
    }
}
