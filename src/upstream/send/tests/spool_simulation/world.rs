//! The random things that happen to a daemon with a spool.

use std::time::Duration;

use fastrand::Rng;
use tempfile::TempDir;

use super::ledger::Ledger;
use super::process::Process;
use crate::stats::Stat;
use crate::upstream::send::Source;
use crate::upstream::send::reconnect::Loss;
use crate::upstream::send::sender::Sender;
use crate::upstream::send::tests::worker::Worker;
use crate::upstream::send::tests::{Lines, counts, options};
use crate::upstream::{Server, UpstreamOptions, spool};

const SHARDED: &str = "balance = 'hash'\nkey = { until = ' ' }\nunavailable = 'queue'";
/// The servers, the keys, how many servers get a frame, and whether a client's order holds on each.
const CONFIGS: [(&str, &str, usize, bool); 9] = [
    ("a", "", 1, true),
    ("a", "balance = 'least_connections'", 1, true),
    ("abc", SHARDED, 1, true),
    ("abc", "balance = 'hash'\nunavailable = 'queue'", 1, true),
    (
        "abc",
        "balance = 'hash'\nkey = { until = ' ' }\nunavailable = 'queue'\nreplicas = 2",
        2,
        true,
    ),
    ("abc", "balance = 'all'", 3, true),
    ("abc", "", 1, false),
    ("bc", "balance = 'hash'", 1, false),
    ("bc", SHARDED, 1, true),
];

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Works,
    Refuses,
    Stalls,
}

pub struct World {
    rng: Rng,
    folder: TempDir,
    size: u64,
    /// `None` if each reload and each start chooses anew.
    config: Option<usize>,
    /// `None` only during a restart.
    process: Option<Process>,
    conditions: [Condition; 3],
    ledger: Ledger,
    clients_before: usize,
    recovered: u64,
    /// The frames that stops have left on disk beyond those that were queued.
    pub surplus: u64,
}

fn number_of(server: &Server) -> usize {
    usize::from(server.identity().as_bytes()[0] - b'a')
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let config = (rng.u8(..4) > 0).then(|| rng.usize(..CONFIGS.len()));
        // A full spool costs copies under `all`.
        let may_fill = config.is_some_and(|it| CONFIGS[it].2 < 3) && rng.bool();
        let mut ledger = Ledger::default();
        ledger.checks_order = config.is_some_and(|it| CONFIGS[it].3);
        let mut world = Self {
            rng,
            folder: TempDir::new().unwrap(),
            size: if may_fill { 64 << 10 } else { 8 << 20 },
            config,
            process: None,
            conditions: [Condition::Works; 3],
            ledger,
            clients_before: 0,
            recovered: 0,
            surplus: 0,
        };
        world.start();
        world
    }

    pub fn step(&mut self) {
        let worker = self.rng.usize(..self.process.as_ref().unwrap().workers.len());
        let (server, number) = (self.rng.usize(..3), self.rng.u64(..200));
        match self.rng.u8(..100) {
            0..25 => self.send(worker),
            25..48 => drop(self.process().workers[worker].turn()),
            48..60 => self.process().run_disk(),
            60..68 => self.finish_connects(worker),
            68..80 => self.read(worker, number as usize * 20),
            80..90 => self.process().advance(Duration::from_millis(number)),
            90..96 => {
                let conditions = [Condition::Works, Condition::Refuses, Condition::Stalls];
                self.set_condition(server, conditions[number as usize % 3]);
            }
            96..98 => {
                let options = self.options();
                self.process().pool.configure(&options, None);
            }
            _ if number < 160 => self.restart(),
            _ => self.crash(),
        }
        self.check();
    }

    /// Lets every server work until all has drained. Returns how many frames the starts found.
    pub fn finish(mut self) -> u64 {
        self.conditions = [Condition::Works; 3];
        if self.config.is_none() {
            self.process().pool.configure(&options("abc", ""), None);
        }
        self.work_until("the spool never drained", |process| {
            let is_blocked =
                |it: &Worker| (0..it.producers.len()).any(|client| it.is_blocked(client));
            let is_known = !process.pool.spool().unwrap().leftovers().is_recovering;
            is_known && process.queued() == 0 && !process.workers.iter().any(is_blocked)
        });
        self.stop();
        assert!(!spool::holds_frames(self.folder.path()), "files are left");
        self.ledger.check_end(self.config.map(|it| CONFIGS[it].2));
        self.recovered
    }

    fn process(&mut self) -> &mut Process {
        self.process.as_mut().unwrap()
    }

    fn options(&mut self) -> UpstreamOptions {
        let (servers, keys, ..) = CONFIGS[self.config.unwrap_or(self.rng.usize(..CONFIGS.len()))];
        options(servers, &format!("{keys}\nresend = true\nqueue = {}", self.rng.usize(1..3000)))
    }

    fn start(&mut self) {
        let (options, workers) = (self.options(), self.rng.usize(1..=3));
        let mut process = Process::start(self.folder.path(), self.size, &options, workers);
        for worker in &mut process.workers {
            (0..2).for_each(|_| _ = worker.add_client(Source::Stream));
        }
        self.process = Some(process);
        self.clients_before += 6;
    }

    fn restart(&mut self) {
        self.stop();
        self.start();
    }

    fn stop(&mut self) {
        for worker in &mut self.process().workers {
            worker.with_sender(|sender, io| {
                Sender::note_stopping(sender);
                sender.set_retiring(io, true);
            });
        }
        let has_closed = |process: &mut Process| {
            let clients = process.workers.iter_mut().flat_map(|worker| &mut worker.producers);
            clients.for_each(|client| drop(client.take_if(|it| !it.is_blocked())));
            process.workers.iter().all(Worker::is_closed)
        };
        // Only a spool that is full makes a stop wait for the servers.
        if !(0..10).any(|_| self.work_off(has_closed)) {
            assert!(self.size < 1 << 20, "the stop waits for a server");
            self.conditions = [Condition::Works; 3];
            self.work_until("the stop never ended", has_closed);
        }
        let process = self.process.take().unwrap();
        let (pool, queued) = (process.pool.clone(), process.queued());
        process.exit();
        assert_eq!(counts(&pool).2, 0, "frames were dropped");
        let (stats, queued) = (pool.spool().unwrap().stats(), queued as u64);
        // A full spool cannot write the unsent part of a read again, and keeps the whole read instead.
        let surplus = stats.frames.checked_sub(queued).expect("frames are missing");
        assert!(surplus == 0 || stats.is_full, "{surplus} frames more than were queued");
        self.surplus += surplus;
        self.recovered += pool.counters.get(Stat::FramesRecovered);
        self.ledger.note_exit(false);
    }

    fn crash(&mut self) {
        self.process = None;
        self.ledger.note_exit(true);
        self.start();
    }

    fn work_until(&mut self, failure: &str, is_done: impl Fn(&mut Process) -> bool + Copy) {
        assert!((0..2000).any(|_| self.work_off(is_done)), "{failure}");
    }

    /// A quarter of a second in which everybody does all that they can.
    fn work_off(&mut self, is_done: impl Fn(&mut Process) -> bool) -> bool {
        for member in self.process().pool.members() {
            if self.conditions[number_of(&member.server)] != Condition::Refuses
                && !member.server.is_up()
            {
                self.process().pool.readmit(&member.server);
            }
        }
        for worker in 0..self.process().workers.len() {
            self.process().run_disk();
            self.finish_connects(worker);
            self.read(worker, 1 << 20);
            self.process().workers[worker].settle();
            self.check();
        }
        self.process().advance(Duration::from_millis(250));
        is_done(self.process())
    }

    fn check(&mut self) {
        let process = self.process.as_mut().unwrap();
        process.broadcast();
        process.queued();
        assert!(
            process.pool.spool().unwrap().stats().bytes <= self.size,
            "the files outgrew `size`"
        );
        for (index, worker) in process.workers.iter().enumerate() {
            let sockets = worker.io.sockets.iter().enumerate();
            sockets.for_each(|(number, socket)| self.ledger.enter((index, number), socket));
        }
    }

    fn send(&mut self, worker: usize) {
        let (client, count) = (self.rng.usize(..2), self.rng.usize(1..12));
        if !self.process().workers[worker].is_blocked(client) {
            let name = self.clients_before + 2 * worker + client;
            let lines =
                Lines::new((0..count).map(|_| self.ledger.new_frame(name, self.rng.usize(..600))));
            self.process().workers[worker].send(client, &lines);
        }
    }

    fn finish_connects(&mut self, worker: usize) {
        let worker = &mut self.process.as_mut().unwrap().workers[worker];
        while let Some(connect) = worker.io.connects.first() {
            let refuses = self.conditions[number_of(&connect.server)] == Condition::Refuses;
            worker.finish_connect(0, (!refuses).then(|| self.rng.usize(..2000)));
        }
    }

    fn read(&mut self, worker: usize, bytes: usize) {
        let io = &mut self.process.as_mut().unwrap().workers[worker].io;
        for socket in 0..io.sockets.len() {
            if self.conditions[number_of(&io.sockets[socket].server)] == Condition::Works {
                io.widen(socket, bytes);
                io.sockets[socket].transmit(bytes, 0);
            }
        }
    }

    fn set_condition(&mut self, server: usize, condition: Condition) {
        self.conditions[server] = condition;
        for worker in self.process().workers.iter_mut().filter(|_| condition == Condition::Refuses)
        {
            for socket in 0..worker.io.sockets.len() {
                if number_of(&worker.io.sockets[socket].server) == server {
                    worker.reset(socket, Loss::Local);
                }
            }
        }
    }
}
