//! Files that are cut or altered at seeded places.

use fastrand::Rng;

use super::*;
use crate::frames::numbered::numbers_in;
use crate::frames::traffic::dropped;
use crate::support::{KIB, MIB, wait_until};

const LINES: usize = 150_000;

/// Returns whether it has cut the file.
fn damage(path: &Path, rng: &mut Rng) -> bool {
    let mut bytes = fs::read(path).unwrap();
    let at = match rng.u8(..4) {
        0 => rng.usize(..600),
        1 => bytes.len() - 1 - rng.usize(..600),
        _ => rng.usize(..bytes.len()),
    };
    let (end, kind) = ((at + 4 * KIB).min(bytes.len()), rng.u8(..5));
    match kind {
        0 => bytes.truncate(at),
        1 => bytes[at] ^= 1 << rng.u8(..8),
        2 => bytes[at..end].fill(0),
        3 => rng.fill(&mut bytes[at..end]),
        _ => drop(bytes.drain(at..end)),
    }
    fs::write(path, bytes).unwrap();
    kind == 0
}

#[test]
fn damage_costs_only_the_records_that_it_touches_and_is_counted() {
    let (whole, mut costly) = (State::new(), 0);
    whole.fill(&config([&down()], "spool.size = '64MiB'"), 0..LINES);
    for seed in 0..30 {
        let (state, collector, mut rng) = (State::new(), Collector::start(), Rng::with_seed(seed));
        assert!(
            Command::new("cp")
                .arg("-r")
                .arg(whole.folder())
                .arg(state.path())
                .status()
                .unwrap()
                .success()
        );
        let segments: Vec<_> = state
            .segments()
            .into_iter()
            .filter(|it| it.metadata().unwrap().len() > MIB as u64)
            .collect();
        let is_cut = damage(rng.choice(&segments).unwrap(), &mut rng);

        let daemon = state.start(&config([&collector], ""));
        let status = wait_for("the drain", || {
            Some(daemon.upstream("out")).filter(|it| it.frames_queued == 0)
        });
        wait_until("the lines", || collector.line_count() == status.frames_written as usize);
        let numbers = numbers_in(&collector.bytes());
        assert!(numbers.is_sorted_by(|a, b| a < b), "seed {seed}");
        let lost = LINES - numbers.len();
        assert!(is_cut || numbered(0..LINES).len() - collector.bytes().len() <= MIB, "seed {seed}");
        // A file that is cut within its first sector no longer says how many frames it had.
        let is_unknown = is_cut && status.frames_received < LINES as u64;
        assert!(
            is_unknown
                || (status.frames_dropped["corrupt"] as usize, dropped(&status)) == (lost, lost),
            "seed {seed}: {lost} {status:?}"
        );
        if lost > 0 {
            daemon.wait_for_log(&["spool", "file="]);
            costly += 1;
        }
        wait_until("the files to go", || state.segments().is_empty());
    }
    assert!(costly > 15, "{costly}");
}

#[test]
fn a_torn_tail_is_cut_off() {
    let (state, mut collector) = (State::new(), down());
    state.fill(&config([&collector], ""), 0..1000);
    let path = state.segments().pop().unwrap();
    let whole = fs::read(&path).unwrap();
    fs::write(&path, [&whole[..], &whole[512..600]].concat()).unwrap();
    let daemon = state.start(&config([&collector], ""));
    daemon.wait_for_log(&["torn tail", "bytes=88"]);
    assert!(fs::read(&path).unwrap() == whole && spool_of(&daemon).bytes_damaged == 88);
    collector.server.restart();
    collector.expect(numbered(0..1000));
}
