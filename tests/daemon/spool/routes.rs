//! Per-frame routes whose destinations have spools.

use super::*;
use crate::frames::routed_config;
use crate::frames::traffic::{dropped, wait_until_drained};
use crate::support::wait_until;

const LINES: usize = 200_000;
const SPOOLED: &str = "queue = '64KiB'\nspool.size = '1GiB'";
/// Even lines go to both upstreams, and the others only to `b`.
const ROUTES: &str = "{ regex = '^[0-9]*[02468]:', to = ['a', 'b'] }, { to = 'b' }";

fn even(numbers: Range<usize>) -> Vec<u8> {
    numbers.step_by(2).flat_map(|number| numbered(number..number + 1)).collect()
}

#[test]
fn a_dead_destination_spools_its_own_frames_and_holds_up_no_other() {
    let (state, mut a, b) = (State::new(), down(), Collector::start());
    let config = routed_config(ROUTES, [&a, &b], SPOOLED);
    let mut first = state.start(&config);
    send(&first, numbered(0..LINES));
    b.expect(numbered(0..LINES));
    assert_eq!(dropped(&wait_until_drained(&first, "b", LINES)), 0);
    first.stop();

    let second = state.start(&config);
    let recovered = ["a", "b"].map(|name| second.upstream(name).spool.unwrap().frames_recovered);
    assert_eq!(recovered, [LINES as u64 / 2, 0]);
    send(&second, numbered(LINES..2 * LINES));
    b.expect(numbered(0..2 * LINES));
    a.server.restart();
    a.expect(even(0..2 * LINES));
    assert_eq!(dropped(&wait_until_drained(&second, "a", LINES)), 0);
}

#[test]
fn spooled_frames_keep_their_destination_when_a_reload_changes_the_routes() {
    let (state, mut a, b) = (State::new(), down(), Collector::start());
    let daemon = state.start(&routed_config("{ to = 'a' }", [&a, &b], SPOOLED));
    let client = daemon.connect("in");
    client.put(numbered(0..LINES));
    wait_until("the spool", || daemon.upstream("a").spool.unwrap().frames == LINES as u64);
    daemon.reload(&routed_config("{ to = 'b' }", [&a, &b], SPOOLED)).unwrap();
    client.put(numbered(LINES..2 * LINES));
    b.expect(numbered(LINES..2 * LINES));
    a.server.restart();
    a.expect(numbered(0..LINES));
}

#[test]
fn a_routes_rewrite_is_spooled_and_not_made_twice() {
    let (state, mut a) = (State::new(), down());
    let routes = "{ to = 'a', pipeline = [{ type = 'replace', regex = '^', with = 'x' }] }";
    let config = routed_config(routes, [&a], SPOOLED);
    let mut first = state.start(&config);
    send(&first, "1\n2\n");
    first.stop();
    a.server.restart();
    let _second = state.start(&config);
    a.expect("x1\nx2\n");
}
