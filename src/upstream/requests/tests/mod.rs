//! Sessions and dispatchers with a fake clock and no sockets, under seeded random faults.
//!
//! A failure prints its seed. `PIPEWRIGHT_SEED=N cargo test --lib request_runs` runs that seed alone.

mod client;
mod network;
mod parts;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use self::world::World;
use crate::stats::Failure;

const STEPS: usize = 1500;

fn run(seed: u64, tamper: impl Fn(&mut World)) -> Result<World, String> {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut world = World::new(seed);
        tamper(&mut world);
        (0..STEPS).try_for_each(|_| world.step())?;
        world.finish()?;
        Ok(world)
    }));
    outcome.unwrap_or(Err("a panic".to_owned())).map_err(|error| format!("seed {seed}: {error}"))
}

#[test]
fn request_runs_cross_repeat_and_miss_no_reply() {
    if let Ok(seed) = std::env::var("PIPEWRIGHT_SEED") {
        return drop(run(seed.parse().unwrap(), |_| ()).unwrap());
    }
    let seeds = std::env::var("PIPEWRIGHT_SEEDS").map_or(200, |count| count.parse().unwrap());
    let failures =
        [Failure::NoServer, Failure::Busy, Failure::Timeout, Failure::Lost, Failure::Abandoned];
    let mut totals = [0; 8];
    for seed in 0..seeds {
        let world = run(seed, |_| ()).unwrap();
        let counts =
            Vec::from_iter(world.pool.members().iter().map(|it| it.server.requests.read()));
        let failed = failures.map(|failure| world.pool.counters.get(failure));
        let others = counts.iter().fold([0; 3], |sum, it| {
            [sum[0] + it.replies, sum[1] + it.retries, sum[2] + it.unasked]
        });
        totals
            .iter_mut()
            .zip(failed.into_iter().chain(others))
            .for_each(|(total, count)| *total += count);
    }
    // Runs that never reach the hard cases would pass too.
    assert!(totals.iter().all(|&total| total > 100), "{totals:?}");
}

#[test]
fn the_simulation_notices_a_crossed_reply() {
    let outcomes = (0..20).map(|seed| run(seed, |world| world.network.swaps_replies = true));
    let errors = Vec::from_iter(outcomes.filter_map(Result::err));
    assert!(
        errors.iter().any(|error| error.contains("the reply to another request")),
        "{errors:?}"
    );
}
