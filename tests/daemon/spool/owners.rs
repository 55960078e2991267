//! Frames that wait for servers of their own.

use super::*;
use crate::frames::collector::wait_for_lines;
use crate::frames::numbered::{expect_each_once, numbers_in};
use crate::frames::traffic::all_written;
use crate::support::wait_until;

pub const SHARDED: &str =
    "balance = 'hash'\nkey = { until = ':' }\nunavailable = 'queue'\nqueue = '64KiB'";
const LINES: usize = 100_000;

/// What each collector gets with no spool and no outage. It leaves them as it found them.
pub fn placement(collectors: &[Collector], keys: &str, numbers: Range<usize>) -> Vec<Vec<u8>> {
    let stand_ins: Vec<_> = collectors.iter().map(|_| Collector::start()).collect();
    let named = |(real, stand_in): (&Collector, &Collector)| {
        format!("{{ name = '{}', address = '{}' }}", real.address(), stand_in.address())
    };
    let servers = collectors.iter().zip(&stand_ins).map(named).collect::<Vec<_>>().join(", ");
    let config = config([], &format!("# no spool\n{keys}")).replace("[]", &format!("[{servers}]"));
    let mut daemon = Daemon::start(&config);
    send(&daemon, numbered(numbers));
    daemon.stop();
    stand_ins.iter().inspect(|it| it.wait_until_closed()).map(Collector::bytes).collect()
}

#[test]
fn the_backlog_of_a_dead_or_stalled_server_holds_up_no_other() {
    let replicated = format!("{SHARDED}\nreplicas = 2");
    for keys in [SHARDED, &replicated, "balance = 'all'\nqueue = '64KiB'"] {
        let (state, mut collectors) =
            (State::new(), [Collector::start(), down(), Collector::start()]);
        let expected = placement(&collectors, keys, 0..LINES);
        collectors[2].freeze();
        let daemon = state.start(&config(&collectors, keys));
        send(&daemon, numbered(0..LINES));
        collectors[0].expect(&expected[0]);
        collectors[2].thaw();
        collectors[2].expect(&expected[2]);
        wait_for_spooled(&daemon, numbers_in(&expected[1]).len());
        collectors[1].server.restart();
        collectors[1].expect(&expected[1]);
        all_written(&daemon, expected.iter().map(|it| numbers_in(it).len()).sum());
    }
}

#[test]
fn after_a_restart_only_the_dead_servers_frames_wait() {
    for keys in [SHARDED, "balance = 'all'"] {
        let (state, mut collectors) = (State::new(), [down(), down()]);
        let expected = placement(&collectors, keys, 0..LINES);
        state.fill(&config(&collectors, keys), 0..LINES / 2);
        let daemon = state.start(&config(&collectors, keys));
        send(&daemon, numbered(LINES / 2..LINES));
        for (collector, expected) in collectors.iter_mut().zip(expected) {
            collector.server.restart();
            collector.expect(expected);
        }
    }
}

#[test]
fn frames_go_to_the_servers_that_own_their_keys_by_then() {
    for before in [SHARDED, ""] {
        let (state, old, new) = (State::new(), [down(), down()], Collector::several::<3>());
        state.fill(&config(&old, before), 0..LINES);
        let expected = placement(&new, SHARDED, 0..LINES);
        let _daemon = state.start(&config(&new, SHARDED));
        expect_each_once(&new, 0..LINES);
        for (collector, expected) in new.iter().zip(expected) {
            let mut numbers = numbers_in(&collector.bytes());
            numbers.sort();
            assert!(numbers == numbers_in(&expected));
        }
    }
}

#[test]
fn a_dead_shard_that_is_replaced_gets_its_backlog_before_new_frames() {
    let (state, dead, new) = (State::new(), down(), Collector::start());
    let daemon = state.start(&config([&dead], SHARDED));
    let client = daemon.connect("in");
    client.put(numbered(0..3 * LINES));
    wait_for_spooled(&daemon, 3 * LINES);
    daemon.reload(&config([&new], SHARDED)).unwrap();
    client.put(numbered(3 * LINES..4 * LINES));
    new.expect(numbered(0..4 * LINES));
}

#[test]
fn a_clients_slot_is_stored_with_its_frames() {
    let (state, mut collectors) = (State::new(), [down(), down(), down()]);
    let config = config(&collectors, "balance = 'hash'");
    let send_from = |daemon: &Daemon, host: u8| {
        let from = std::net::SocketAddr::from(([127, 0, 0, host], 0));
        let client =
            crate::support::connect_with(&daemon.address("in"), |it| it.bind(&from.into()));
        client.put(format!("{host}\n"));
        client.finish();
        client.rest();
    };
    let mut first = state.start(&config);
    (1..=20).for_each(|host| send_from(&first, host));
    first.stop();
    collectors.iter_mut().for_each(|collector| collector.server.restart());
    let second = state.start(&config);
    (1..=20).for_each(|host| send_from(&second, host));
    wait_for_lines(&collectors, 40);
    for mut hosts in collectors.iter().map(Collector::lines) {
        hosts.sort();
        assert!(hosts.len() < 40 && hosts.chunks(2).all(|pair| pair[0] == pair[1]), "{hosts:?}");
    }
}

#[test]
fn the_copies_for_a_removed_server_are_kept_for_its_return() {
    let (state, mut collectors) = (State::new(), [Collector::start(), down()]);
    let daemon = state.start(&config(&collectors, "balance = 'all'"));
    send(&daemon, numbered(0..1000));
    wait_for_spooled(&daemon, 1000);
    daemon.reload(&config(&collectors[..1], "balance = 'all'")).unwrap();
    daemon.wait_for_log(&["cannot be sent", collectors[1].address()]);
    send(&daemon, numbered(1000..2000));
    collectors[0].expect(numbered(0..2000));
    collectors[1].server.restart();
    daemon.reload(&config(&collectors, "balance = 'all'")).unwrap();
    collectors[1].expect(numbered(0..1000));
    all_written(&daemon, 3000);
}

#[test]
fn copies_that_cannot_be_sent_give_way_when_the_spool_is_full() {
    let (state, mut collectors) = (State::new(), [down(), down()]);
    let keys = "balance = 'all'\nspool.size = '2MiB'";
    state.fill(&config(&collectors[..1], keys), 0..40_000);
    let daemon = state.start(&config(&collectors[1..], keys));
    send(&daemon, numbered(0..40_000));
    wait_until("the drops", || daemon.upstream("out").frames_dropped["no_server"] > 0);
    collectors[1].server.restart();
    collectors[1].expect(numbered(0..40_000));
}
