//! The same traffic through a running carbon-c-relay and through pipewright, to the same servers.

use std::fs;

use tempfile::NamedTempFile;

use crate::frames::collector::{Collector, line_total, wait_for_lines};
use crate::peers_carbon_rings::{Cluster, RINGS, metric_names};
use crate::proxying::helpers::{Program, launch_example, recipe_config};
use crate::support::{Daemon, Port, connect, wait_until};

/// Sends `input`, waits for `copies` more lines, and returns each collector's, sorted.
fn deliver(to: &str, input: &str, collectors: &[Collector], copies: usize) -> Vec<Vec<String>> {
    let earlier = Vec::from_iter(collectors.iter().map(Collector::line_count));
    let total = line_total(collectors) + copies;
    let client = connect(to);
    client.put(input);
    wait_for_lines(collectors, total);
    let sorted = |(collector, earlier): (&Collector, usize)| {
        let mut lines = collector.lines().split_off(earlier);
        lines.sort();
        lines
    };
    collectors.iter().zip(earlier).map(sorted).collect()
}

/// Expects each collector to get the same lines from both programs, and returns them.
/// `carbon_config` gets the address to listen on.
fn compare(
    carbon_config: impl Fn(&str) -> String,
    mut daemon: Daemon,
    input: &str,
    collectors: &[Collector],
    copies: usize,
) -> Vec<Vec<String>> {
    let (port, file) = (Port::reserve(), NamedTempFile::new().unwrap());
    fs::write(&file, carbon_config(&port.address())).unwrap();
    // `-s` keeps its own statistics out of the traffic.
    let arguments = ["-s", "-w", "1", "-f", file.path().to_str().unwrap()];
    let carbon = Program::serving("carbon-c-relay", &arguments, &port.address());
    let theirs = deliver(&port.address(), input, collectors, copies);
    drop(carbon);

    let address = daemon.status().listeners.remove(0).addresses.remove(0);
    let ours = deliver(&address, input, collectors, copies);
    daemon.stop();
    wait_until("the connections to end", || collectors.iter().all(|each| each.server.open() == 0));
    assert_eq!(line_total(collectors), 2 * copies);
    for (index, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
        let difference = ours.iter().zip(theirs).find(|(ours, theirs)| ours != theirs);
        assert_eq!((difference, ours.len()), (None, theirs.len()), "at collector {index}");
        assert!(!ours.is_empty(), "collector {index} got nothing");
    }
    ours
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn plain_and_tagged_metrics_reach_the_same_servers() {
    let names = metric_names(1000);
    let series = |name: &String| {
        ["", ";dc=fra", ";dc=ams;path=/var/log"].map(|tags| format!("{name}{tags} 1 1700000000\n"))
    };
    let input: String = names.iter().flat_map(series).collect();
    for ring in RINGS {
        let collectors = Collector::several::<5>();
        let instances = collectors.iter().zip(["north", "east", "south", "west", "middle"]);
        let servers: Vec<_> =
            instances.map(|(each, instance)| format!("{}={instance}", each.address())).collect();
        let cluster = Cluster { ring, replicas: 2, servers: &servers };
        let daemon = Daemon::start(&cluster.for_pipewright());
        compare(|bind| cluster.for_carbon(bind), daemon, &input, &collectors, 6 * names.len());
    }
}

/// A line with `N` for a number, what it becomes, and how many servers get it.
const RECIPE_LINES: [(&str, &str, usize); 17] = [
    ("app.mN.count 1 17", "app.mN.count 1 17", 2),
    ("servers.webN.load 0.5 17", "hosts.webN.load 0.5 17", 2),
    ("servers.web-N.load 0.5 17", "servers.web-N.load 0.5 17", 2),
    ("my.servers.webN.load 2 17", "my.servers.webN.load 2 17", 2),
    ("billing.mN 1e+5 17", "billing.mN 1e+5 17", 3),
    ("test.mN 1 17", "", 0),
    ("..tmp..mN 1 17", "", 0),
    ("no_value_N", "", 0),
    ("testing.mN -1 17", "testing.mN -1 17", 2),
    (" .dots...mN. 1 17", "dots.mN 1 17", 2),
    ("blanks.mN \t 1\t17", "blanks.mN 1 17", 2),
    ("crlf.mN 1 17\r", "crlf.mN 1 17", 2),
    ("_kept:#-.mN 1 17", "_kept:#-.mN 1 17", 2),
    ("/odd/(mN)=ü+ 1e+5 17", "_odd__mN_____ 1e+5 17", 2),
    ("disk.mN;path=/var/log 1 17", "disk.mN;path=/var/log 1 17", 2),
    ("disk%.mN;path=/var/log 1 17", "disk_.mN;path=/var/log 1 17", 2),
    ("servers..db/N.load;dc=fra 1 17", "hosts.db_N.load;dc=fra 1 17", 2),
];

#[test]
#[ignore = "needs carbon-c-relay"]
fn the_graphite_example_delivers_what_its_recipe_for_carbon_c_relay_does() {
    let (mut input, mut expected) = (String::new(), Vec::new());
    for number in (0..100).map(|number| number.to_string()) {
        for (sent, cleaned, copies) in RECIPE_LINES {
            input += &(sent.replace('N', &number) + "\n");
            expected.extend(vec![cleaned.replace('N', &number); copies]);
        }
    }
    let collectors = Collector::several::<4>();
    let [first, second, third, archive] = collectors.each_ref().map(Collector::address);
    let daemon = launch_example(
        include_str!("../../config/examples/graphite-relay.toml"),
        &[
            ("GRAPHITE_BIND", "127.0.0.1:0"),
            ("GRAPHITE_CACHE_1", first),
            ("GRAPHITE_CACHE_2", second),
            ("GRAPHITE_CACHE_3", third),
            ("GRAPHITE_ARCHIVE", archive),
        ],
    );
    let recipe = |bind: &str| {
        let addresses = [
            ("0.0.0.0:2003", bind),
            ("cache1.internal:2003", first),
            ("cache1.internal:2103", second),
            ("cache2.internal:2003", third),
            ("archive.internal:2003", archive),
        ];
        recipe_config(include_str!("../../docs/graphite-relay.md"), &addresses)
    };
    let mut arrived = compare(recipe, daemon, &input, &collectors, expected.len()).concat();
    arrived.sort();
    expected.sort();
    assert_eq!(arrived.iter().zip(&expected).find(|(got, wanted)| got != wanted), None);
}
