//! Which server gets which frame.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::collector::{Collector, wait_for_lines};
use super::numbered::{expect_each_once, numbered, numbers_at, numbers_in};
use super::traffic::{all_written, send_in_background, wait_until_paused};
use super::{assert_share, list, per_frame_config, start_with_collectors};
use crate::support::{Daemon, connect, connect_with, wait_until};

const BY_NUMBER: &str = "balance = 'hash'\nkey = { until = ':' }";

#[test]
fn one_senders_million_lines_split_evenly_and_in_order() {
    const LINES: usize = 1_000_000;
    let (daemon, collectors) = start_with_collectors::<3>("");
    daemon.connect("in").put(numbered(0..LINES));
    wait_for_lines(&collectors, LINES);
    let status = all_written(&daemon, LINES);
    let mut seen = vec![false; LINES];
    for (collector, server) in collectors.iter().zip(&status.servers) {
        let numbers = numbers_in(&collector.bytes());
        assert_share(numbers.len(), LINES, 1.0 / 3.0, 0.05);
        assert_eq!(server.frames_written, numbers.len() as u64);
        assert_eq!(collector.server.accepted(), 1);
        assert!(numbers.is_sorted());
        numbers.into_iter().for_each(|number| seen[number] = true);
    }
    assert!(!seen.contains(&false));
}

#[test]
fn frames_of_many_senders_are_never_mixed_and_share_persistent_connections() {
    const EACH: usize = 2000;
    let (daemon, collectors) = start_with_collectors::<2>("");
    let address = daemon.address("in");
    let senders: Vec<_> = (0..20)
        .map(|sender| (connect(&address), numbered(sender * EACH..(sender + 1) * EACH)))
        .collect();
    // Each write ends in the middle of a line, so all the senders have a partial line at once.
    for piece in 0..100 {
        for (client, lines) in &senders {
            client.put(lines.chunks(997).nth(piece).unwrap_or_default());
        }
    }
    expect_each_once(&collectors, 0..20 * EACH);
    for collector in &collectors {
        assert_eq!(collector.server.accepted(), 2, "one for each worker");
        for stream in collector.streams() {
            let mut numbers = numbers_in(&stream);
            numbers.sort_by_key(|number| number / EACH);
            assert!(numbers.is_sorted(), "a sender's lines changed order");
        }
    }
}

#[test]
fn shares_follow_the_weights() {
    for (settings, tolerance) in
        [("", 0.0), (BY_NUMBER, 0.1), ("balance = 'least_connections'", 0.1)]
    {
        let collectors = Collector::several::<3>();
        let [a, b, c] = collectors.each_ref().map(Collector::address);
        let servers = format!(
            "[{{ address = '{a}', name = 'a' }}, {{ address = '{b}', name = 'b', weight = 2 }},
              {{ address = '{c}', name = 'c', weight = 5 }}]"
        );
        let daemon = Daemon::start(&per_frame_config(&servers, settings));
        let client = daemon.connect("in");
        // The bursts are small enough that no server falls behind.
        for burst in 0..8 {
            client.put(numbered(burst * 1000..(burst + 1) * 1000));
            wait_for_lines(&collectors, (burst + 1) * 1000);
        }
        for (collector, weight) in collectors.iter().zip([1.0, 2.0, 5.0]) {
            assert_share(collector.line_count(), 8000, weight / 8.0, tolerance);
        }
    }
}

#[test]
fn a_frozen_server_is_skipped_and_loses_nothing() {
    const LINES: usize = 150_000;
    for balance in ["round_robin", "least_connections"] {
        let (daemon, collectors) =
            start_with_collectors::<2>(&format!("balance = '{balance}'\nqueue = '256KiB'"));
        collectors[0].freeze();
        daemon.connect("in").put(numbered(0..LINES));
        wait_until("the other server to take most", || collectors[1].line_count() > LINES * 3 / 4);
        collectors[0].thaw();
        expect_each_once(&collectors, 0..LINES);
        all_written(&daemon, LINES);
    }
}

#[test]
fn all_gives_every_server_every_frame_and_waits_for_a_slow_one() {
    const LINES: usize = 100_000;
    let (daemon, collectors) = start_with_collectors::<3>("balance = 'all'\nqueue = '128KiB'");
    collectors[1].freeze();
    let sender = send_in_background(daemon.connect("in"), numbered(0..LINES));
    wait_until_paused(&daemon, 1);
    assert!(collectors[0].line_count() < LINES / 2);
    collectors[1].thaw();
    assert!(sender.join().unwrap());
    let expected = numbered(0..LINES);
    collectors.iter().for_each(|collector| collector.expect(&expected));
    all_written(&daemon, 3 * LINES);
}

/// Maps each key to its server, and asserts that no key went to two servers.
fn owners(collectors: &[Collector], key_of: impl Fn(&str) -> &str) -> BTreeMap<String, usize> {
    let mut owners = BTreeMap::new();
    for (index, collector) in collectors.iter().enumerate() {
        for line in collector.lines() {
            let owner = *owners.entry(key_of(&line).to_owned()).or_insert(index);
            assert_eq!(owner, index, "{line} went elsewhere than others with its key");
        }
    }
    owners
}

#[test]
fn every_kind_of_payload_key_keeps_a_key_on_one_server_and_they_agree() {
    type Layout = fn(&str, usize) -> String;
    let layouts: [(&str, Layout); 5] = [
        ("{ until = ':' }", |key, round| format!("{key}:{round}\n")),
        ("{ until = '::' }", |key, round| format!("{key}::{round}\r\n")),
        ("{ offset = 2, length = 7 }", |key, round| format!("{round} {key}{round}\n")),
        (r"{ regex = 'id=(\w+)' }", |key, round| format!("{round} id={key} {round}\n")),
        // A frame without the key is hashed whole.
        ("{ until = '|' }", |key, _| format!("{key}\n")),
    ];
    let found = layouts.map(|(key, layout)| {
        let collectors = Collector::several::<3>();
        let daemon = Daemon::start(&per_frame_config(
            &named(&collectors, 0..3),
            &format!("balance = 'hash'\nkey = {key}"),
        ));
        for round in 0..4 {
            let lines: String = (0..300).map(|n| layout(&format!("key{n:04}"), round)).collect();
            daemon.connect("in").put(lines);
        }
        wait_for_lines(&collectors, 1200);
        owners(&collectors, |line| &line[line.find("key").unwrap()..][..7])
    });
    assert_eq!(BTreeSet::from_iter(found[0].values()).len(), 3);
    assert!(found.iter().all(|owners| *owners == found[0]));
}

#[test]
fn hashing_by_client_keeps_each_address_on_one_server() {
    let collectors = Collector::several::<3>();
    let daemon = Daemon::start(&per_frame_config(&named(&collectors, 0..3), "balance = 'hash'"));
    let address = daemon.address("in");
    for host in (1..=30).flat_map(|host| [host; 3]) {
        let source = SocketAddr::from(([127, 0, 0, host], 0));
        let client = connect_with(&address, |socket| socket.bind(&source.into()));
        client.put(format!("{host:02} a\n{host:02} b\n"));
    }
    wait_for_lines(&collectors, 180);
    let owners = owners(&collectors, |line| &line[..2]);
    assert_eq!((owners.len(), BTreeSet::from_iter(owners.values()).len()), (30, 3));
}

/// The value of `servers`, with names that do not depend on the ports.
pub fn named(collectors: &[Collector], order: impl IntoIterator<Item = usize>) -> String {
    let entry = |n: usize| format!("{{ name = 's{n}', address = '{}' }}", collectors[n].address());
    format!("[{}]", Vec::from_iter(order.into_iter().map(entry)).join(", "))
}

#[test]
fn two_daemons_agree_on_every_key_whatever_the_order_of_servers() {
    let collectors = Collector::several::<4>();
    for order in [[0, 1, 2, 3], [2, 0, 3, 1]] {
        let mut daemon =
            Daemon::start(&per_frame_config(&list(order.map(|n| &collectors[n])), BY_NUMBER));
        daemon.connect("in").put(numbered(0..10_000));
        all_written(&daemon, 10_000);
        daemon.stop();
    }
    wait_for_lines(&collectors, 20_000);
    for collector in &collectors {
        let [first, second] = &collector.streams()[..] else { panic!("not two connections") };
        assert!(first == second);
        assert_share(collector.line_count(), 20_000, 0.25, 0.15);
    }
}

#[test]
fn a_fifth_server_takes_about_a_fifth_and_no_other_key_moves() {
    const KEYS: usize = 10_000;
    let [before, after] = [4, 5].map(|servers| {
        let collectors = Collector::several::<5>();
        let daemon = Daemon::start(&per_frame_config(&named(&collectors, 0..servers), BY_NUMBER));
        daemon.connect("in").put(numbered(0..KEYS));
        wait_for_lines(&collectors, KEYS);
        collectors.each_ref().map(|collector| BTreeSet::from_iter(numbers_at([collector])))
    });
    assert_share(after[4].len(), KEYS, 0.2, 0.1);
    assert!((0..4).all(|server| after[server].is_subset(&before[server])));
}
