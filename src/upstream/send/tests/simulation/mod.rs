//! Random runs of senders, links and health on several workers, checked after every step.
//!
//! A failure prints its seed. `PIPEWRIGHT_SEED=N cargo test --lib random_runs` runs that seed alone.

mod config;
mod oracle;
mod routes;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::world::World;
use super::fake_io::SocketState;
use crate::stats::{Dropped, Stat};

const STEPS: usize = 60;

/// `tamper` is called after each step, until it says that it has planted a fault.
fn run(seed: u64, mut tamper: impl FnMut(&mut World) -> bool) -> Result<World, String> {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let (mut world, mut is_planted) = (World::new(seed), false);
        for _ in 0..STEPS {
            world.step()?;
            is_planted = is_planted || tamper(&mut world);
            world.check()?;
        }
        world.stop()?;
        Ok(world)
    }));
    outcome.unwrap_or(Err("a panic".to_owned())).map_err(|error| format!("seed {seed}: {error}"))
}

fn run_all(seeds: Range<u64>) {
    if let Ok(seed) = std::env::var("PIPEWRIGHT_SEED") {
        return drop(run(seed.parse().unwrap(), |_| false).unwrap());
    }
    let (mut written, mut dropped, mut requeued) = (0, 0, 0);
    let (mut unacknowledged, mut evicted) = (0, 0);
    let mut reloads = std::collections::HashSet::new();
    for seed in seeds {
        let world = run(seed, |_| false).unwrap();
        let counts = super::counts(&world.pool);
        (written, dropped) = (written + counts.1, dropped + counts.2);
        unacknowledged += world.pool.counters.get(Dropped::Unacknowledged);
        evicted += world.pool.counters.get(Dropped::Evicted);
        requeued += world.oracle.requeued();
        reloads.extend(world.reloads.iter().map(|&(from, to)| (from as u8, to as u8)));
    }
    // Runs that never reach the hard cases would pass too.
    assert!(
        written > 10_000 && dropped > 1000 && requeued > 1000,
        "{written} {dropped} {requeued}"
    );
    assert!(unacknowledged > 1000 && evicted > 1000, "{unacknowledged} {evicted}");
    assert_eq!(reloads.len(), 25, "a pair of `balance` values was never reloaded between");
}

#[test]
fn random_runs_keep_every_promise() {
    run_all(0..1500);
}

#[test]
fn more_random_runs_keep_every_promise() {
    run_all(1500..3000);
}

/// Requires that every run in which `plant` finds its chance fails with `message`.
fn assert_caught(message: &str, plant: impl Fn(&mut World) -> bool) {
    let mut planted = 0;
    for seed in 0..40 {
        let mut is_planted = false;
        let outcome = run(seed, |world| {
            is_planted = plant(world);
            is_planted
        });
        if is_planted {
            let error = outcome.err().unwrap_or_else(|| panic!("seed {seed} passed"));
            assert!(
                error.starts_with(&format!("seed {seed}: ")) && error.contains(message),
                "{error}"
            );
            planted += 1;
        }
    }
    assert!(planted >= 10, "only {planted} faults were planted");
}

#[test]
fn a_lost_frame_is_caught() {
    assert_caught("frames are unaccounted for", |world| {
        let mut lost = 0;
        world.workers[0].with_sender(|sender, io| lost = sender.lose_queued_frames(io));
        lost > 0
    });
}

#[test]
fn a_repeated_frame_is_caught() {
    assert_caught("was sent twice", |world| {
        let sockets = world.workers[0].io.sockets.iter_mut();
        let mut whole = sockets.filter(|socket| socket.state == SocketState::Open);
        let socket = whole.find(|socket| socket.written.ends_with(b"\n"));
        socket
            .map(|socket| {
                socket.written.extend_from_within(..);
                (socket.delivered, socket.acknowledged) =
                    (socket.written.len(), socket.written.len());
            })
            .is_some()
    });
}

#[test]
fn a_miscounted_frame_is_caught() {
    // The equation still holds, so only a comparison with what the servers got can show this.
    assert_caught("frames count as written", |world| {
        let (received, written, dropped) = super::counts(&world.pool);
        let is_idle = received == written + dropped;
        if is_idle {
            world.pool.counters.add(Stat::FramesReceived, 1);
            world.pool.counters.add(Stat::FramesWritten, 1);
        }
        is_idle
    });
}
