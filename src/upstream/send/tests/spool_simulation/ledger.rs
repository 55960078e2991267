//! What was sent, and what the servers have acknowledged of it.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::upstream::send::tests::fake_io::Socket;

#[derive(Default)]
pub struct Ledger {
    /// The client of each frame.
    clients: Vec<usize>,
    /// The frames that a crash may have lost.
    excused: HashSet<usize>,
    /// The first frame of the running process.
    first_of_process: usize,
    first_after_crash: usize,
    /// For each frame, the servers that have acknowledged it, once for each time.
    arrivals: HashMap<usize, Vec<String>>,
    /// For each server and client, the last frame that arrived.
    latest: HashMap<(String, usize), usize>,
    /// How much of each socket of the running process has been entered.
    entered: HashMap<(usize, usize), usize>,
    pub checks_order: bool,
}

impl Ledger {
    pub fn new_frame(&mut self, client: usize, padding: usize) -> String {
        self.clients.push(client);
        format!("{} {}", self.clients.len() - 1, "x".repeat(padding))
    }

    pub fn enter(&mut self, id: (usize, usize), socket: &Socket) {
        let (entered, server) = (self.entered.entry(id).or_default(), socket.server.identity());
        let lines =
            socket.written[*entered..socket.acknowledged].split_inclusive(|&it| it == b'\n');
        for line in lines.filter(|line| line.ends_with(b"\n")) {
            *entered += line.len();
            let (number, padding) = str::from_utf8(line).unwrap().split_once(' ').unwrap();
            assert!(padding.trim_end().bytes().all(|it| it == b'x'), "frames ran together");
            let frame: usize = number.parse().unwrap();
            let servers = self.arrivals.entry(frame).or_default();
            let is_repeat = servers.iter().any(|known| known == server);
            assert!(!is_repeat || frame < self.first_after_crash, "{server} got {frame} twice");
            servers.push(server.into());
            // A crash repeats a whole read, of which some frames may have overtaken others.
            if self.checks_order && frame >= self.first_after_crash {
                let before = self.latest.insert((server.into(), self.clients[frame]), frame);
                assert!(before < Some(frame), "{server} got {frame} after {before:?}");
            }
        }
    }

    pub fn note_exit(&mut self, is_crash: bool) {
        if is_crash {
            self.excused.extend(self.first_of_process..self.clients.len());
            self.first_after_crash = self.clients.len();
        }
        self.first_of_process = self.clients.len();
        self.entered.clear();
    }

    /// Each frame must have reached so many servers, or any number if that is not known.
    pub fn check_end(&self, copies: Option<usize>) {
        for frame in (0..self.clients.len()).filter(|frame| !self.excused.contains(frame)) {
            let servers = BTreeSet::from_iter(self.arrivals.get(&frame).into_iter().flatten());
            let least = copies.unwrap_or(1);
            let is_right = servers.len() == least
                || (servers.len() > least && (copies.is_none() || frame < self.first_after_crash));
            assert!(is_right, "frame {frame} reached {servers:?}");
        }
    }
}
