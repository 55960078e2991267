//! `per = "request"`: pairing, failures, flow, changes under traffic, and each protocol.

mod changes;
mod dns;
mod failures;
mod flow;
mod observing;
mod pairing;
mod protocols;
mod redis;
mod routes;

use std::io::{BufRead, BufReader, Write};

use pipewright::daemon::admin::report::ServerRequests;

use crate::proxying::helpers::server_status;
use crate::support::*;

const FORWARD: &str = "{ type = 'forward', to = 'pool', per = 'request' }";

/// A listener `in` on one worker, whose requests are lines. `keys` are those of the upstream `pool`.
fn lines(servers: &[&str], keys: &str) -> String {
    config("127.0.0.1:0", "'line'", servers, keys)
}

pub fn config(bind: &str, handlers: &str, servers: &[&str], keys: &str) -> String {
    format!(
        "[runtime]\nworker_threads = 1\nshutdown_timeout = '10m'\n\
         [listener.in]\nbind = '{bind}'\npipeline = [{handlers}, {FORWARD}]\n\
         [upstream.pool]\nservers = {servers:?}\n{keys}\n"
    )
}

fn on_four_workers(config: String) -> String {
    config.replace("worker_threads = 1", "worker_threads = 4")
}

/// Answers each line with what `answer` makes of it.
fn line_server(answer: impl Fn(&str) -> String + Send + Sync + 'static) -> Server {
    Server::start(move |mut stream| {
        for line in BufReader::new(stream).lines().map_while(Result::ok) {
            let _ = stream.write_all(answer(&line).as_bytes());
        }
    })
}

/// Puts its name before each line.
fn named(name: &'static str) -> Server {
    line_server(move |line| format!("{name} {line}\n"))
}

/// Reads one line, with its ending, and no byte more.
#[track_caller]
pub fn line_from(stream: &Stream) -> String {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        line.extend(stream.get(1));
    }
    String::from_utf8(line).unwrap()
}

#[track_caller]
fn ask(client: &Stream, line: &str) -> String {
    client.put(format!("{line}\n"));
    line_from(client).trim_end().into()
}

#[track_caller]
fn requests_at(daemon: &Daemon, server: usize) -> ServerRequests {
    server_status(daemon, server).requests.unwrap()
}

#[track_caller]
fn failed(daemon: &Daemon, reason: &str) -> u64 {
    count(&daemon.upstream("pool").requests.unwrap().failed, reason)
}

/// Waits until the first server has this many requests in flight, and this many waiting.
#[track_caller]
fn wait_for_load(daemon: &Daemon, expected: (u64, u64)) {
    wait_until(&format!("a load of {expected:?}"), || {
        let requests = requests_at(daemon, 0);
        (requests.in_flight, requests.waiting) == expected
    });
}
