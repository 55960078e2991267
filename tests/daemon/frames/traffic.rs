//! Senders, and functions that wait for the daemon's counters to account for their frames.

use std::io::Write;
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pipewright::daemon::admin::report::{ServerState, Stalled, UpstreamStatus};

use super::numbered::numbered;
use crate::support::{Daemon, Stream, TIMEOUT, wait_for, wait_until};

/// Sends `bytes` from another thread and then closes. The result says whether all were sent.
pub fn send_in_background(client: Stream, bytes: Vec<u8>) -> JoinHandle<bool> {
    thread::spawn(move || (&client).write_all(&bytes).is_ok())
}

/// One connection that sends numbered lines until it is told to stop.
pub struct Load {
    should_stop: Arc<AtomicBool>,
    sender: JoinHandle<usize>,
}

impl Load {
    pub fn start(client: Stream) -> Self {
        let should_stop = Arc::<AtomicBool>::default();
        let (told, began) = (should_stop.clone(), Instant::now());
        let sender = thread::spawn(move || {
            let mut sent = 0;
            while !told.load(SeqCst) && began.elapsed() < TIMEOUT {
                client.put(numbered(sent..sent + 100));
                sent += 100;
                thread::sleep(Duration::from_millis(1));
            }
            sent
        });
        Self { should_stop, sender }
    }

    /// Returns how many lines were sent.
    pub fn stop(self) -> usize {
        self.should_stop.store(true, SeqCst);
        self.sender.join().unwrap()
    }
}

pub fn udp_socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

#[track_caller]
pub fn next_datagram(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 16];
    let length = socket.recv(&mut buffer).unwrap();
    buffer[..length].to_vec()
}

/// Waits until this many clients are paused by a full queue, and no more is read from them.
#[track_caller]
pub fn wait_until_paused(daemon: &Daemon, clients: usize) {
    let (mut read, mut since) = (0, Instant::now());
    wait_until("the clients to be paused", || {
        let mut paused = daemon.connections();
        paused.retain(|client| client.stalled == Some(Stalled::Server));
        let now = paused.iter().map(|client| client.bytes_in).sum::<u64>();
        if std::mem::replace(&mut read, now) != now {
            since = Instant::now();
        }
        paused.len() == clients && since.elapsed() > Duration::from_millis(300)
    });
}

#[track_caller]
pub fn wait_for_state(daemon: &Daemon, server: usize, state: ServerState) {
    let is_there = || daemon.upstream("out").servers[server].state == state;
    wait_until(&format!("server {server} to be {state:?}"), is_there);
}

/// The frames that each route of the listener `in` has taken, as `NAME=COUNT NAME=COUNT`.
pub fn route_counts(daemon: &Daemon) -> String {
    let listener = serde_json::to_value(daemon.listener("in")).unwrap();
    let routes = listener["routes"].as_array().unwrap().iter();
    let counts =
        routes.map(|route| format!("{}={}", route["name"].as_str().unwrap(), route["frames"]));
    Vec::from_iter(counts).join(" ")
}

pub fn dropped(upstream: &UpstreamStatus) -> usize {
    upstream.frames_dropped.values().sum::<u64>() as usize
}

#[track_caller]
pub fn wait_for_received(daemon: &Daemon, upstream: &str, received: usize) -> UpstreamStatus {
    let status = wait_for(&format!("{received} frames to be received"), || {
        Some(daemon.upstream(upstream)).filter(|status| status.frames_received >= received as u64)
    });
    assert_eq!(status.frames_received, received as u64);
    status
}

/// Waits until exactly `received` frames have come, and each has been written or dropped.
#[track_caller]
pub fn wait_until_drained(daemon: &Daemon, upstream: &str, received: usize) -> UpstreamStatus {
    wait_for_received(daemon, upstream, received);
    wait_until("the queues to empty", || {
        let status = daemon.upstream(upstream);
        let in_servers: u64 = status.servers.iter().map(|server| server.frames_queued).sum();
        status.frames_queued + status.bytes_queued + in_servers == 0
    });
    // Counters are read one by one, so some of that status may have been older than the queues.
    let status = daemon.upstream(upstream);
    assert_eq!(status.frames_written as usize + dropped(&status), received);
    status
}

/// Like [`wait_until_drained`], and asserts that no frame was dropped.
#[track_caller]
pub fn all_written(daemon: &Daemon, frames: usize) -> UpstreamStatus {
    let status = wait_until_drained(daemon, "out", frames);
    assert_eq!(dropped(&status), 0, "{:?}", status.frames_dropped);
    status
}
