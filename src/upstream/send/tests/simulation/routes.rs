//! Clients that route frames to several upstreams, each of which has a random run of its own.

use fastrand::Rng;

use super::STEPS;
use super::world::{LARGEST_SEND, WORKERS, World};
use crate::upstream::send::tests::Lines;
use crate::upstream::send::{Producers, SenderKey};

const DESTINATIONS: usize = 3;

struct Client {
    worker: usize,
    /// Its number on that worker, in each world.
    numbers: [usize; DESTINATIONS],
    producers: Producers,
}

struct Run {
    worlds: [World; DESTINATIONS],
    clients: Vec<Client>,
    is_routed_to: [bool; DESTINATIONS],
    rng: Rng,
    /// How often a client was blocked by several destinations at once.
    double_blocks: usize,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut worlds = [0, 1, 2].map(|at| World::new(seed * 3 + at));
        let client = |number: usize| {
            let worker = number % WORKERS;
            let numbers = worlds.each_mut().map(|world| world.workers[worker].add_routing_client());
            Client { worker, numbers, producers: Producers::default() }
        };
        let clients = (0..3).map(client).collect();
        let (is_routed_to, rng) = ([true; DESTINATIONS], Rng::with_seed(seed));
        Self { worlds, clients, is_routed_to, rng, double_blocks: 0 }
    }

    fn step(&mut self) -> Result<(), String> {
        let at = self.rng.usize(..DESTINATIONS);
        match self.rng.u8(..100) {
            0..70 => self.worlds[at].step()?,
            70..97 => self.send(),
            _ => {
                self.is_routed_to[at] ^= true;
                (0..self.clients.len()).for_each(|client| self.release(client, at));
            }
        }
        self.wake_clients();
        self.check()
    }

    fn send(&mut self) {
        let client = self.rng.usize(..self.clients.len());
        let Client { worker, numbers, producers } = &mut self.clients[client];
        if producers.is_blocked() {
            return;
        }
        for at in (0..DESTINATIONS).filter(|&at| self.is_routed_to[at]) {
            let World { workers, oracle, .. } = &mut self.worlds[at];
            let count = self.rng.usize(1..=LARGEST_SEND);
            let lines = Lines::new((0..count).map(|_| oracle.new_frame((*worker, numbers[at]))));
            workers[*worker].route(producers, numbers[at], &lines);
        }
    }

    fn release(&mut self, client: usize, at: usize) {
        let Client { worker, producers, .. } = &mut self.clients[client];
        let worker = &mut self.worlds[at].workers[*worker];
        let released = worker.shared.sender.borrow().key();
        producers.retain(&mut worker.io, |sender| sender != released);
    }

    fn wake_clients(&mut self) {
        for Client { worker, numbers, producers } in &mut self.clients {
            for (world, number) in self.worlds.iter_mut().zip(*numbers) {
                let worker = &mut world.workers[*worker];
                let sender: SenderKey = worker.shared.sender.borrow().key();
                for _ in worker.woken_routing.extract_if(.., |woken| *woken == number) {
                    producers.retry(&mut worker.io, sender);
                }
            }
        }
    }

    fn check(&mut self) -> Result<(), String> {
        for Client { producers, .. } in &self.clients {
            let blocked = producers.each().filter(|producer| producer.is_blocked()).count();
            let held: usize = producers.each().map(|producer| producer.held()).sum();
            if (producers.is_blocked(), producers.held()) != (blocked > 0, held) {
                return Err(format!("a client's pause is wrong, with {blocked} blocked producers"));
            }
            self.double_blocks += usize::from(blocked > 1);
        }
        self.worlds.iter_mut().try_for_each(World::check)
    }

    /// The destinations recover one at a time. Until the last has, a client may stay paused.
    fn stop(&mut self) -> Result<(), String> {
        for at in 0..DESTINATIONS {
            self.worlds[at].recover();
            for _ in 0..60 {
                self.worlds[at].work_off()?;
                self.wake_clients();
                self.check()?;
            }
        }
        if self.clients.iter().any(|client| client.producers.is_blocked()) {
            return Err("a client is still paused, though every server works".into());
        }
        for at in 0..DESTINATIONS {
            (0..self.clients.len()).for_each(|client| self.release(client, at));
        }
        self.worlds.iter_mut().try_for_each(World::stop)
    }
}

#[test]
fn routing_clients_keep_every_promise_to_each_destination() {
    let mut double_blocks = 0;
    for seed in 0..200 {
        let mut run = Run::new(seed);
        let outcome = (0..3 * STEPS).try_for_each(|_| run.step()).and_then(|()| run.stop());
        assert_eq!(outcome, Ok(()), "seed {seed}");
        double_blocks += run.double_blocks;
    }
    assert!(double_blocks > 1000, "{double_blocks}");
}
