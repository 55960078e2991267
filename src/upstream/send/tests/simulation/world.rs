//! The workers, servers and clients of one run, and the random things that happen to them.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::config::{SERVERS, random_options};
use super::oracle::{Oracle, number_of};
use crate::stats::Dropped;
use crate::upstream::disconnect::to_close;
use crate::upstream::pool_state::Mode;
use crate::upstream::send::Source;
use crate::upstream::send::reconnect::Loss;
use crate::upstream::send::tests::worker::Worker;
use crate::upstream::send::tests::{Lines, new_pool, protocol};
use crate::upstream::snapshot::HealthSnapshot;
use crate::upstream::{Balance, Pool, ServerProtocol};

pub const WORKERS: usize = 2;
pub const LARGEST_SEND: usize = 8;

pub struct World {
    pub pool: Arc<Pool>,
    pub workers: Vec<Worker>,
    pub oracle: Oracle,
    /// The values of `balance` before and after each reload.
    pub reloads: Vec<(Balance, Balance)>,
    rng: Rng,
    is_refusing: [bool; SERVERS],
    is_stalled: [bool; SERVERS],
    is_dark: [bool; SERVERS],
    /// `None` if each reload chooses anew.
    resend: Option<bool>,
    /// In half of the runs a full queue always pauses, so that drops cannot hide a loss.
    may_drop: bool,
    protocol: Option<ServerProtocol>,
    /// The last one that the workers were told of.
    snapshot: Arc<HealthSnapshot>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        thread_local! {
            static LINE: ServerProtocol = protocol("line");
        }
        let mut rng = Rng::with_seed(seed);
        let resend = [None, Some(false), Some(true)][rng.usize(..3)];
        let may_drop = rng.bool();
        let options = random_options(&mut rng, resend, may_drop);
        let pool = new_pool(&options);
        let mut world = Self {
            workers: (0..WORKERS).map(|_| LINE.with(|line| Worker::new(&pool, line))).collect(),
            oracle: Oracle::new(&pool, resend != Some(false)),
            reloads: Vec::new(),
            is_refusing: [false; SERVERS],
            is_stalled: [false; SERVERS],
            is_dark: [false; SERVERS],
            resend,
            may_drop,
            protocol: None,
            snapshot: pool.snapshot(),
            pool,
            rng,
        };
        for worker in 0..WORKERS {
            if world.rng.u8(..4) == 0 {
                world.workers[worker].io.budget = world.rng.usize(100..1000);
            }
            world.workers[worker].io.acknowledges_at_once = false;
            world.workers[worker].add_client(Source::Stream);
            world.workers[worker].turn();
            world.finish_connects(worker);
        }
        world
    }

    pub fn step(&mut self) -> Result<(), String> {
        let (worker, server) = (self.rng.usize(..WORKERS), self.rng.usize(..SERVERS));
        match self.rng.u8(..100) {
            0..30 => self.send(worker),
            30..50 => self.turn(worker)?,
            50..58 => self.finish_connects(worker),
            58..66 => self.read(worker),
            66..74 => {
                let longest = if self.rng.u8(..4) == 0 { 50_000 } else { 300 };
                let elapsed = Duration::from_millis(self.rng.u64(..longest));
                self.workers.iter_mut().for_each(|worker| worker.io.advance(elapsed));
            }
            74..77 => {
                let loss = if self.rng.bool() { Loss::ServerReset } else { Loss::Local };
                self.reset(loss, |number| number == server)
            }
            77..80 => self.set_dark(server, !self.is_dark[server]),
            80..82 => {
                self.is_refusing[server] ^= true;
                self.reset(Loss::ServerClosed, |number| number == server);
            }
            82..85 => self.is_stalled[server] ^= true,
            85..88 => self.check_health(),
            88 => {
                self.set_mode(server, [Mode::Enabled, Mode::Draining, Mode::Disabled][worker % 3])
            }
            89..93 => self.reload(),
            93..97 => {
                let sources = [Source::Stream, Source::Datagram, Source::Mirror];
                let source = sources[if self.may_drop { self.rng.usize(..3) } else { 0 }];
                self.workers[worker].add_client(source);
            }
            _ => {
                if let Some(client) = self.random_client(worker) {
                    self.workers[worker].close_client(client);
                }
            }
        }
        self.broadcast();
        Ok(())
    }

    pub fn check(&mut self) -> Result<(), String> {
        self.oracle.check(&self.pool, &self.workers)
    }

    /// Stops as the daemon does. In most runs the servers recover, and then everything must flush.
    pub fn stop(&mut self) -> Result<(), String> {
        let recovers = self.rng.u8(..4) > 0;
        if recovers {
            self.recover();
        }
        for worker in &mut self.workers {
            worker.with_sender(|sender, io| sender.set_retiring(io, true));
        }
        for _ in 0..if recovers { 200 } else { 2 } {
            if self.workers.iter().all(Worker::is_closed) {
                break;
            }
            self.work_off()?;
        }
        for worker in &mut self.workers {
            if recovers && !worker.is_closed() {
                return Err("a sender never finished, though every server works".into());
            }
            (0..worker.producers.len()).for_each(|client| {
                if worker.producers[client].is_some() {
                    worker.close_client(client);
                }
            });
            worker.with_sender(|sender, io| sender.close(io, Dropped::Shutdown));
        }
        self.check()?;
        let unacknowledged = self.pool.counters.get(Dropped::Unacknowledged);
        if recovers && self.resend == Some(true) && unacknowledged > 0 {
            return Err(format!("{unacknowledged} frames were dropped in spite of `resend`"));
        }
        self.oracle.check_end(&self.pool)
    }

    pub fn recover(&mut self) {
        (self.is_refusing, self.is_stalled) = Default::default();
        (0..SERVERS).for_each(|server| self.set_dark(server, false));
        (0..SERVERS).for_each(|server| self.set_mode(server, Mode::Enabled));
    }

    /// Half a second in which the servers read all that they can.
    pub fn work_off(&mut self) -> Result<(), String> {
        self.check_health();
        (0..WORKERS).try_for_each(|worker| {
            self.flush(worker);
            self.turn(worker)?;
            self.check()
        })
    }

    fn flush(&mut self, index: usize) {
        self.finish_connects(index);
        let worker = &mut self.workers[index];
        for socket in 0..worker.io.sockets.len() {
            if !self.is_stalled[number_of(&worker.io.sockets[socket].server)] {
                worker.io.widen(socket, 1 << 20);
                worker.io.sockets[socket].transmit(usize::MAX, 0);
            }
        }
        // A client that is not paused has been read to its end, and goes without being told to.
        worker.producers.iter_mut().for_each(|client| drop(client.take_if(|it| !it.is_blocked())));
        worker.io.advance(Duration::from_millis(500));
        self.broadcast();
    }

    /// Checked halfway, since a frame may be given to a link and be requeued within one turn.
    fn turn(&mut self, worker: usize) -> Result<(), String> {
        self.workers[worker].deliver_events();
        self.check()?;
        self.workers[worker].end_turn();
        Ok(())
    }

    fn random_client(&mut self, worker: usize) -> Option<usize> {
        let producers = self.workers[worker].producers.iter().enumerate();
        let open: Vec<_> =
            producers.filter_map(|(at, client)| client.as_ref().map(|_| at)).collect();
        self.rng.choice(open)
    }

    fn send(&mut self, worker: usize) {
        let Some(client) = self.random_client(worker) else { return };
        // A paused client's framer may still pass on what it had already read.
        if self.workers[worker].producers[client].as_ref().is_some_and(|it| it.held() > 500) {
            return;
        }
        let count = self.rng.usize(1..=LARGEST_SEND);
        let lines = Lines::new((0..count).map(|_| self.oracle.new_frame((worker, client))));
        self.workers[worker].send(client, &lines);
    }

    fn finish_connects(&mut self, worker: usize) {
        while let Some(connect) = self.workers[worker].io.connects.last() {
            let (last, server) =
                (self.workers[worker].io.connects.len() - 1, number_of(&connect.server));
            let window = if self.is_stalled[server] { 0 } else { self.rng.usize(..300) };
            self.workers[worker].finish_connect(
                last,
                (!self.is_refusing[server] && !self.is_dark[server]).then_some(window),
            );
        }
    }

    fn read(&mut self, worker: usize) {
        let io = &mut self.workers[worker].io;
        for socket in 0..io.sockets.len() {
            if !self.is_stalled[number_of(&io.sockets[socket].server)] {
                io.widen(socket, self.rng.usize(..200));
                io.sockets[socket].transmit(self.rng.usize(..300), self.rng.usize(..2) * 30);
            }
        }
    }

    fn set_dark(&mut self, server: usize, is_dark: bool) {
        let was_dark = std::mem::replace(&mut self.is_dark[server], is_dark);
        for worker in &mut self.workers {
            let now = worker.io.now;
            let sockets = worker.io.sockets.iter_mut().filter(|it| number_of(&it.server) == server);
            sockets.for_each(|socket| socket.dark_since = is_dark.then_some(now));
        }
        // A host that has rebooted has forgotten its connections. One behind a partition has not.
        if was_dark && !is_dark && self.rng.bool() {
            self.reset(Loss::ServerReset, |number| number == server);
        }
    }

    fn reset(&mut self, loss: Loss<'static>, is_chosen: impl Fn(usize) -> bool) {
        for worker in &mut self.workers {
            for socket in 0..worker.io.sockets.len() {
                if is_chosen(number_of(&worker.io.sockets[socket].server)) {
                    worker.reset(socket, loss);
                }
            }
        }
    }

    fn set_mode(&mut self, server: usize, mode: Mode) {
        self.pool.set_mode(&[server.to_string()], mode);
    }

    /// What the pool's timers do: a check of every server, or else a retry of the ejected ones.
    fn check_health(&mut self) {
        let has_checks = self.pool.server_list().options.health.is_some();
        for server in self.pool.members().iter().map(|member| &member.server) {
            let is_refusing =
                self.is_refusing[number_of(server)] || self.is_dark[number_of(server)];
            if has_checks {
                let outcome = if is_refusing {
                    Err(ErrorKind::ConnectionRefused.into())
                } else {
                    Ok(String::new())
                };
                self.pool.note_check(server, &outcome);
            } else if !is_refusing && !server.is_up() {
                self.pool.readmit(server);
            }
        }
    }

    fn reload(&mut self) {
        let options = random_options(&mut self.rng, self.resend, self.may_drop);
        match self.rng.u8(..6) {
            0 => self.protocol = Some(protocol("line ending = 'crlf'")),
            1 => self.protocol = None,
            2 => self.pool.renew_connections(),
            _ => {}
        }
        self.reloads.push((self.pool.server_list().options.balance, options.balance));
        self.pool.configure(&options, self.protocol.clone());
        self.oracle.follow(&self.pool);
    }

    /// What the pool does on every loop when its snapshot changes.
    fn broadcast(&mut self) {
        let before = std::mem::replace(&mut self.snapshot, self.pool.snapshot());
        if !Arc::ptr_eq(&before, &self.snapshot) {
            let closing = to_close(&before, &self.snapshot);
            let is_closed =
                |number| closing.iter().any(|(it, _)| number_of(it) == number && !it.is_up());
            self.reset(Loss::Local, is_closed);
            self.workers.iter_mut().for_each(|worker| worker.io.is_wake_due = true);
        }
    }
}
