//! An operator's tools: the real command line, an HTTP client, and peers that are easy to tell apart.

use std::io::{ErrorKind, Write};
use std::net::UdpSocket;
use std::process::Command;
use std::thread;
use std::time::Duration;

use pipewright::daemon::admin::report::Stalled;
use serde_json::Value;

use crate::support::*;

pub const ECHO: &str = "[listener.echo]\nbind = '127.0.0.1:0'\npipeline = ['line', 'echo']\n";
pub const METRICS: &str = "[admin]\nmetrics = '127.0.0.1:0'\n";

/// `pipeline` is the inside of the list.
pub fn listener(name: &str, bind: &str, pipeline: &str) -> String {
    format!("[listener.{name}]\nbind = '{bind}'\npipeline = [{pipeline}]\n")
}

pub fn forward(to: &str) -> String {
    format!("{{ type = 'forward', to = '{to}' }}")
}

/// A pipeline that echoes each line with `mark` appended, to show which pipeline served it.
pub fn marking(mark: &str) -> String {
    format!("'line', {{ type = 'insert', text = '{mark}' }}, 'echo'")
}

#[track_caller]
pub fn expect_mark(client: &Stream, mark: &str) {
    client.put("?\n");
    client.expect(format!("?{mark}\n"));
}

pub fn program() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pipewright"));
    command.env_remove("PIPEWRIGHT_CONFIG").env_remove("RUNTIME_DIRECTORY");
    command
}

/// A command that finds the daemon through its config.
pub fn command(daemon: &Daemon, words: &[&str]) -> Command {
    let mut command = program();
    command.args(words).arg("-c").arg(daemon.config_path());
    command
}

#[derive(Debug)]
pub struct CommandOutput {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl CommandOutput {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|raw| String::from_utf8(raw).unwrap());
        Self { code: output.status.code().unwrap(), out, err }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }

    /// The table row that starts with `start`, with each run of spaces as one.
    #[track_caller]
    pub fn row(&self, start: &str) -> String {
        let mut rows =
            self.out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        rows.find(|row| row.starts_with(start))
            .unwrap_or_else(|| panic!("no row starts with `{start}` in\n{}{}", self.out, self.err))
    }
}

pub fn run(daemon: &Daemon, words: &[&str]) -> CommandOutput {
    CommandOutput::of(&mut command(daemon, words))
}

/// Where the log says that the metrics endpoint is.
pub fn metrics_address(daemon: &Daemon) -> String {
    let line = daemon.wait_for_log(&["serving the metrics endpoint"]);
    line.rsplit_once("address=").unwrap().1.into()
}

/// The status code and the body.
pub fn http_get(address: &str, path: &str) -> (u16, String) {
    let client = connect(address);
    client.put(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    let response = String::from_utf8(client.rest()).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
}

pub fn udp_socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

pub fn udp_client(daemon: &Daemon, listener: &str) -> UdpSocket {
    let socket = udp_socket();
    socket.connect(daemon.socket_address(listener)).unwrap();
    socket
}

#[track_caller]
pub fn ask_udp(socket: &UdpSocket, question: &str) -> String {
    socket.send(question.as_bytes()).unwrap();
    let mut answer = [0; 100];
    let length = socket.recv(&mut answer).unwrap();
    String::from_utf8_lossy(&answer[..length]).into()
}

/// Writes lines until the daemon's only connection shows `side` as stalled.
pub fn write_until_stalled(daemon: &Daemon, writer: &Stream, side: Stalled) {
    let lines = random_lines(1, 256 * KIB);
    writer.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
    wait_until("the stall to show", || {
        let error = (0..).find_map(|_| { writer }.write_all(&lines).err()).unwrap();
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        daemon.connections()[0].stalled == Some(side)
    });
}

/// Sends `bytes` to something that echoes, and expects them back.
pub fn bulk_round_trip(client: &Stream, bytes: &[u8]) {
    thread::scope(|scope| {
        scope.spawn(|| client.put(bytes));
        client.expect(bytes);
    });
}
