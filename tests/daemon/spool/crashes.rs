//! SIGKILL at seeded moments, while the spool fills and drains.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::frames::numbered::numbers_in;
use crate::support::wait_until;

const KILLS: usize = 50;
const MOST_LINES: usize = 20_000;

/// Every other start has its server up, and drains what the earlier ones have left. The others take new
/// lines, and those that `status` had shown as spooled must arrive. A kill spares the page cache, so
/// that is all of them, and not only those older than `sync`.
fn kill_again_and_again(seed: u64, keys: &str) {
    let (state, mut collector, mut rng) = (State::new(), down(), Rng::with_seed(seed));
    let config =
        config([&collector], &format!("spool = {{ size = '64MiB', sync = '20ms' }}\n{keys}"));
    let (mut promised, mut next) = (Vec::new(), 0);
    for _ in 0..KILLS {
        let is_up = rng.bool();
        if is_up {
            collector.server.restart();
        }
        let daemon = state.start(&config);
        let (found, client) = (spool_of(&daemon).frames_recovered, daemon.connect("in"));
        let lines = numbered(next..next + rng.usize(1..MOST_LINES));
        thread::scope(|scope| {
            scope.spawn(|| drop((&client).write_all(&lines)));
            // The moment of the kill.
            thread::sleep(Duration::from_micros(rng.u64(..60_000)));
            if !is_up {
                promised.extend(next..next + (spool_of(&daemon).frames - found) as usize);
            }
            drop(daemon);
        });
        next += MOST_LINES;
        collector.server.stop_listening();
        wait_until("the server's last reads", || collector.server.open() == 0);
    }
    collector.server.restart();
    let mut daemon = state.start(&config);
    wait_for_spooled(&daemon, 0);
    assert_eq!(daemon.upstream("out").frames_dropped.values().sum::<u64>(), 0, "seed {seed}");
    daemon.stop();
    wait_until("the server's last reads", || collector.server.open() == 0);

    // This also fails for a line that is torn, unless a kill has cut its connection there.
    let streams: Vec<_> = collector.streams().iter().map(|it| numbers_in(it)).collect();
    assert!(streams.iter().all(|numbers| numbers.is_sorted()), "seed {seed}");
    let arrived: HashSet<_> = streams.into_iter().flatten().collect();
    assert_eq!(promised.iter().find(|number| !arrived.contains(number)), None, "seed {seed}");
    assert!(promised.len() > MOST_LINES, "seed {seed} promised only {}", promised.len());
}

#[test]
fn kills_lose_no_spooled_frame() {
    (1..=2).for_each(|seed| kill_again_and_again(seed, ""));
}

#[test]
fn kills_lose_no_frame_that_is_spooled_for_one_server() {
    kill_again_and_again(3, "balance = 'all'");
    kill_again_and_again(4, super::owners::SHARDED);
}

#[test]
#[ignore = "needs strace"]
fn a_spooled_frame_is_synced_with_its_name_and_no_client_need_prompt_it() {
    let (state, collector) = (State::new(), down());
    let trace = state.path().join("trace");
    let strace =
        ["strace", "-fye", "trace=writev,pwrite64,fdatasync,fsync", "-o", trace.to_str().unwrap()];
    let daemon = state.launch(&config([&collector], "")).prefix(&strace).start();
    send(&daemon, "only\n");
    wait_until("the syncs", || {
        let trace = fs::read_to_string(&trace).unwrap();
        let (_, after) = trace.rsplit_once("pwrite64(").unwrap_or_default();
        let has = |call, file| after.lines().any(|line| line.contains(call) && line.contains(file));
        !has("writev(", ".seg>") && has("fdatasync(", ".seg>") && has("fsync(", "/out>")
    });
}
