//! Installed programs, as real peers.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::thread;

use tempfile::NamedTempFile;

use crate::support::{try_connect, wait_for, wait_until};

/// Runs a program to its end, expects success, and returns what it printed.
#[track_caller]
pub fn run(name: &str, arguments: &[&str]) -> String {
    Program::start(name, arguments).finish()
}

/// Dropping it kills the process.
pub struct Program {
    name: String,
    child: Child,
    output: NamedTempFile,
}

impl Program {
    #[track_caller]
    pub fn start(name: &str, arguments: &[&str]) -> Self {
        Self::reading(Stdio::null(), name, arguments)
    }

    #[track_caller]
    pub fn reading(input: impl Into<Stdio>, name: &str, arguments: &[&str]) -> Self {
        let output = NamedTempFile::new().unwrap();
        let copy = || output.as_file().try_clone().unwrap();
        let mut command = Command::new(name);
        // Debian keeps servers in sbin. Nothing else is inherited, such as a proxy for curl.
        command
            .env_clear()
            .env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
        let child = command.args(arguments).stdin(input).stdout(copy()).stderr(copy());
        let child = child.spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        Self { name: name.into(), child, output }
    }

    /// Returns once `address` accepts connections.
    #[track_caller]
    pub fn serving(name: &str, arguments: &[&str], address: &str) -> Self {
        let mut program = Self::start(name, arguments);
        program.wait_until(|_| try_connect(address).is_ok());
        program
    }

    #[track_caller]
    pub fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) {
        wait_until(&self.name.clone(), || {
            assert_eq!(self.child.try_wait().unwrap(), None, "{} has exited", self.name);
            holds(self)
        });
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn pid(&self) -> nix::unistd::Pid {
        nix::unistd::Pid::from_raw(self.child.id() as i32)
    }

    /// Standard output and standard error so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn finish(mut self) -> String {
        let status = wait_for("a program to end", || self.child.try_wait().unwrap());
        assert!(status.success(), "{}: {status}", self.name);
        self.output()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- {}\n{}", self.name, self.output());
        }
    }
}
