//! Random runs of senders with a spool, through outages, reloads, stops and crashes. The files are real,
//! but the spool's thread runs only when a run lets it, so that its answers come at every moment.
//!
//! `PIPEWRIGHT_SEED=N cargo test --lib spooled_runs` runs one seed alone.

mod ledger;
mod process;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use self::world::World;

const STEPS: usize = 250;

/// Returns how many frames the starts found in the spool.
fn run(seed: u64) -> u64 {
    let outcome = catch_unwind(|| {
        let mut world = World::new(seed);
        (0..STEPS).for_each(|_| world.step());
        world.finish()
    });
    outcome.unwrap_or_else(|_| panic!("seed {seed} failed"))
}

fn run_all(seeds: Range<u64>) {
    if let Ok(seed) = std::env::var("PIPEWRIGHT_SEED") {
        run(seed.parse().unwrap());
        return;
    }
    let recovered: u64 = seeds.map(run).sum();
    assert!(recovered > 10_000, "only {recovered} frames outlived a process");
}

#[test]
fn spooled_runs_keep_every_promise() {
    run_all(0..150);
}

#[test]
fn more_spooled_runs_keep_every_promise() {
    run_all(150..300);
}

#[test]
fn a_stop_with_a_full_spool_may_repeat_frames_but_loses_none() {
    let mut world = World::new(2487);
    (0..STEPS).for_each(|_| world.step());
    assert!(world.surplus > 0, "this seed no longer fills the spool at a stop");
    world.finish();
}
