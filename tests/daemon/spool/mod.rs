//! The spool, with real files, outages and restarts.

mod changes;
mod commands;
mod crashes;
mod damage;
mod limits;
mod outages;
mod owners;
mod routes;
mod version_1;

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use pipewright::daemon::admin::report::SpoolStatus;
use tempfile::TempDir;

use crate::frames::collector::Collector;
use crate::frames::numbered::numbered;
use crate::support::{Daemon, Launch, wait_for};

/// A state directory, which outlives the daemons that use it.
struct State(TempDir);

impl State {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// The spool of the upstream `out`.
    fn folder(&self) -> PathBuf {
        self.path().join("out")
    }

    fn launch(&self, config: &str) -> Launch {
        Launch::new(config).env("STATE_DIRECTORY", self.path().to_str().unwrap())
    }

    #[track_caller]
    fn start(&self, config: &str) -> Daemon {
        self.launch(config).start()
    }

    /// Leaves these numbered lines in the spool. The config's servers must be down.
    #[track_caller]
    fn fill(&self, config: &str, numbers: Range<usize>) {
        let mut daemon = self.start(config);
        send(&daemon, numbered(numbers));
        daemon.stop();
    }

    /// In the order of their names.
    fn segments(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.folder()).unwrap().map(|entry| entry.unwrap().path());
        let mut segments: Vec<_> =
            paths.filter(|it| it.extension() == Some("seg".as_ref())).collect();
        segments.sort();
        segments
    }

    fn size(&self) -> u64 {
        self.segments().iter().filter_map(|path| path.metadata().ok()).map(|it| it.len()).sum()
    }
}

/// The listener `in` sends lines to the upstream `out`, which has `keys`, and a spool if they give none.
fn config<'a>(servers: impl IntoIterator<Item = &'a Collector>, keys: &str) -> String {
    let servers = Vec::from_iter(servers.into_iter().map(Collector::address));
    let spool = if keys.contains("spool") { "" } else { "spool.size = '1GiB'" };
    // A test fails if a stop waits for this timeout.
    format!(
        "[runtime]\nworker_threads = 2\nshutdown_timeout = '10m'
        [listener.in]\nbind = ['127.0.0.1:0', 'udp://127.0.0.1:0']
        pipeline = ['line', {{ type = 'forward', to = 'out', per = 'frame' }}]
        [upstream.out]\nservers = {servers:?}\nsocket.send_buffer = '64KiB'\n{spool}\n{keys}\n"
    )
}

/// A collector that refuses connections until it is restarted.
fn down() -> Collector {
    let mut collector = Collector::start();
    collector.server.stop();
    collector
}

/// Returns once the daemon has taken all, and has closed the connection.
#[track_caller]
fn send(daemon: &Daemon, bytes: impl AsRef<[u8]>) {
    let client = daemon.connect("in");
    client.put(bytes);
    client.finish();
    client.rest();
}

/// Lines of 100 bytes.
fn long_lines(numbers: Range<usize>) -> Vec<u8> {
    let mut lines = Vec::new();
    numbers.for_each(|number| writeln!(lines, "{number:099}").unwrap());
    lines
}

#[track_caller]
fn spool_of(daemon: &Daemon) -> SpoolStatus {
    daemon.upstream("out").spool.expect("no spool")
}

#[track_caller]
fn wait_for_spooled(daemon: &Daemon, frames: usize) -> SpoolStatus {
    wait_for(&format!("{frames} spooled frames"), || {
        Some(spool_of(daemon)).filter(|spool| spool.frames == frames as u64)
    })
}

/// The exit code, standard output and standard error of `pipewright spool`.
fn spool_command(words: &[&str], folder: &Path) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pipewright"));
    let output = command.arg("spool").args(words).arg(folder).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code().unwrap(), out, error)
}
