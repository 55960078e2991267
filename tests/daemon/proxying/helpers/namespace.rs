//! A network and a hosts file of the test's own.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use nix::sys::stat::Mode;
use tempfile::TempDir;

use super::run;

const INSIDE: &str = "PIPEWRIGHT_TEST_IN_NAMESPACE";

/// Runs the calling test again in new user, network and mount namespaces, where the only interface
/// is loopback and every port is free.
pub fn in_namespace(test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        run("ip", &["link", "set", "lo", "up"]);
        return test();
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount"]).arg(env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output = command.env(INSIDE, "1").output().expect("cannot run unshare");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

/// Makes a file of the test's the only source of host names.
pub struct Hosts(TempDir);

impl Hosts {
    pub fn new(lines: &str) -> Self {
        assert!(env::var_os(INSIDE).is_some(), "only for use inside `in_namespace`");
        let hosts = Self(TempDir::new().unwrap());
        let files =
            [("hosts", lines), ("nsswitch.conf", "hosts: files\n"), ("host.conf", "multi on\n")];
        for (name, text) in files {
            fs::write(hosts.path(name), text).unwrap();
            hosts.mount(name, &format!("/etc/{name}"));
        }
        // The machine's cache daemon would answer first.
        if fs::exists("/run/nscd").unwrap() {
            run("mount", &["-t", "tmpfs", "none", "/run/nscd"]);
        }
        hosts
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn mount(&self, name: &str, over: &str) {
        run("mount", &["--bind", self.path(name).to_str().unwrap(), over]);
    }

    pub fn set(&self, lines: &str) {
        fs::write(self.path("hosts"), lines).unwrap();
    }

    /// Makes lookups hang until the result is dropped. Returns once a lookup is hanging.
    pub fn hang(&self) -> fs::File {
        use std::os::unix::fs::OpenOptionsExt;
        nix::unistd::mkfifo(&self.path("pipe"), Mode::S_IRWXU).unwrap();
        self.mount("pipe", "/etc/hosts");
        let mut options = fs::File::options();
        options.write(true).custom_flags(libc::O_NONBLOCK);
        crate::support::wait_for("a lookup", || options.open(self.path("pipe")).ok())
    }
}
