//! How a daemon is started.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;

use super::Daemon;

pub(super) const CONFIG: &str = "pipewright.toml";
pub(super) const CONTROL: &str = "control.sock";
pub(super) const LOG: &str = "stderr.log";

/// The daemon runs in a directory of its own, which addresses in its config can name as `${DIR}`.
pub struct Launch {
    dir: TempDir,
    /// Whether there is a config file to pass.
    configured: bool,
    prefix: Vec<String>,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    stdin: Stdio,
    stderr: Option<Stdio>,
}

impl Launch {
    /// `config` gets `[admin] control` added.
    pub fn new(config: &str) -> Self {
        let launch = Self { configured: true, ..Self::without_config() };
        write_config(launch.dir(), config);
        launch
    }

    /// The control socket then comes from `RUNTIME_DIRECTORY`, if the test sets that.
    pub fn without_config() -> Self {
        Self {
            dir: TempDir::new().unwrap(),
            configured: false,
            prefix: Vec::new(),
            arguments: Vec::new(),
            environment: Vec::new(),
            stdin: Stdio::null(),
            stderr: None,
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// An argument after `run -c FILE`.
    pub fn arg(mut self, argument: &str) -> Self {
        self.arguments.push(argument.into());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// A command that runs the daemon, such as `unshare -Urn`. A later prefix runs inside an
    /// earlier one.
    pub fn prefix(mut self, words: &[&str]) -> Self {
        self.prefix.extend(words.iter().map(|&word| word.into()));
        self
    }

    pub fn descriptor_limit(self, soft: u64, hard: u64) -> Self {
        let script = format!("ulimit -Sn {soft} && ulimit -Hn {hard} && exec \"$@\"");
        self.prefix(&["sh", "-c", &script, "sh"])
    }

    pub fn stdin(self, stdin: impl Into<Stdio>) -> Self {
        Self { stdin: stdin.into(), ..self }
    }

    /// In place of the file that [`Daemon::log`] reads.
    pub fn stderr(mut self, stderr: impl Into<Stdio>) -> Self {
        self.stderr = Some(stderr.into());
        self
    }

    /// Returns once the daemon serves.
    #[track_caller]
    pub fn start(self) -> Daemon {
        let mut daemon = self.spawn();
        daemon.wait_until_ready();
        daemon
    }

    /// Returns at once, for a daemon that is expected to fail.
    pub fn spawn(mut self) -> Daemon {
        // The tests together hold thousands of sockets.
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();

        let dir = self.dir.path();
        let log = File::create(dir.join(LOG)).unwrap();
        self.prefix.push(env!("CARGO_BIN_EXE_pipewright").into());
        let mut command = Command::new(&self.prefix[0]);
        command.args(&self.prefix[1..]).arg("run");
        if self.configured {
            command.arg("-c").arg(dir.join(CONFIG));
        }
        for inherited in [
            "RUST_LOG",
            "PIPEWRIGHT_CONFIG",
            "RUNTIME_DIRECTORY",
            "STATE_DIRECTORY",
            "NOTIFY_SOCKET",
        ] {
            command.env_remove(inherited);
        }
        command.args(self.arguments).env("DIR", dir).envs(self.environment).current_dir(dir);
        command.stdin(self.stdin).stdout(Stdio::null());
        let child = command.stderr(self.stderr.unwrap_or(log.into())).spawn().unwrap();
        Daemon::new(child, self.dir)
    }
}

/// Replaces the file in one step. Lines keep their numbers, unless `config` has its own `[admin]`.
pub(super) fn write_config(dir: &Path, config: &str) {
    let admin = format!("[admin]\ncontrol = {:?}", dir.join(CONTROL));
    let text = if config.contains("[admin]") {
        config.replacen("[admin]", &admin, 1)
    } else {
        format!("{config}\n{admin}\n")
    };
    let draft = dir.join("draft.toml");
    fs::write(&draft, text).unwrap();
    fs::rename(draft, dir.join(CONFIG)).unwrap();
}
