//! A proxy in front of a database: checks, standbys, maintenance, and the real servers.

mod checks;
mod includes;
mod maintenance;
mod mariadb;
mod postgres;
mod redis;
mod standbys;
mod state;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::proxying::helpers::*;
use crate::support::*;

/// A server with a one-letter name, and beside it an HTTP port that answers as the test says.
struct Node {
    name: char,
    server: Server,
    agent: Server,
    /// With `None` a check waits for its answer.
    status: Arc<Mutex<Option<u16>>>,
    answered: Arc<AtomicUsize>,
}

/// Checks that are quick, and that never run out of time.
const CHECKS: &str = "health = { protocol = 'http', interval = '10ms', timeout = '1m', fall = 2 }\nconnect_timeout = '1m'";

impl Node {
    fn new(name: char, status: Option<u16>) -> Self {
        Self::beside(named_server(name), name, status)
    }

    fn beside(server: Server, name: char, status: Option<u16>) -> Self {
        let (status, answered) = (Arc::new(Mutex::new(status)), Arc::<AtomicUsize>::default());
        let (wanted, count) = (status.clone(), answered.clone());
        let agent = Server::start(move |stream| {
            BufReader::new(stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .count();
            let status = wait_for("a status", || *wanted.lock().unwrap());
            let _ = stream.send(format!("HTTP/1.1 {status} X\r\n\r\n").as_bytes());
            count.fetch_add(1, SeqCst);
        });
        Self { name, server, agent, status, answered }
    }

    fn set(&self, status: u16) {
        *self.status.lock().unwrap() = Some(status);
    }

    fn entry(&self, more: &str) -> String {
        let (name, address, port) =
            (self.name, self.server.address(), port_of(self.agent.address()));
        format!("{{ name = '{name}', address = '{address}', health_port = {port}{more} }}")
    }

    /// Checks do not overlap, so all but the last have been counted by then.
    fn wait_for_checks(&self, more: usize) {
        let wanted = self.answered.load(SeqCst) + more;
        wait_until("more checks", || self.answered.load(SeqCst) >= wanted);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.status.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).get_or_insert(503);
    }
}

fn servers<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> String {
    format!(
        "servers = [{}]\n",
        Vec::from_iter(nodes.into_iter().map(|node| node.entry(""))).join(", ")
    )
}

/// Waits until the servers of `pool` are as `expected` spells them: Up, Down, or `?` for checking.
#[track_caller]
fn wait_for_states(daemon: &Daemon, expected: &str) {
    use pipewright::daemon::admin::report::{ServerState, ServerStatus};
    let letter = |server: &ServerStatus| match server.state {
        ServerState::Up => 'U',
        ServerState::Down if server.checking => '?',
        ServerState::Down => 'D',
    };
    wait_until(expected, || {
        String::from_iter(daemon.upstream("pool").servers.iter().map(letter)) == expected
    });
}

/// Connects a client, and returns once the daemon has it.
fn waiting_client(daemon: &Daemon) -> Stream {
    let (before, client) = (daemon.listener("in").connections_total, daemon.connect("in"));
    wait_until("the client to be accepted", || daemon.listener("in").connections_total > before);
    client
}

fn command(daemon: &Daemon, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pipewright"));
    command.args(words.split(' ')).arg("--control").arg(daemon.control_path());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The exit code, and all that the command printed.
fn outcome(daemon: &Daemon, words: &str) -> (i32, String) {
    let output = command(daemon, words).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
fn operate(daemon: &Daemon, words: &str) -> String {
    let (code, text) = outcome(daemon, words);
    assert_eq!(code, 0, "{text}");
    text
}

/// Repeats `work` on another thread while `story` runs. That is given a way to wait until `work` has
/// returned true a few more times.
fn meanwhile(mut work: impl FnMut() -> bool + Send, story: impl FnOnce(&dyn Fn())) {
    struct Stop<'a>(&'a AtomicBool);

    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    let (has_ended, done) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            while !has_ended.load(SeqCst) {
                done.fetch_add(work().into(), SeqCst);
            }
        });
        let _stop = Stop(&has_ended);
        story(&|| {
            let wanted = done.load(SeqCst) + 5;
            wait_until("more work to be done", || {
                worker.is_finished() || done.load(SeqCst) >= wanted
            });
        });
    });
}
