//! The Graphite rings, against the test mode of a real carbon-c-relay. Neither program connects
//! anywhere, and the only host name is `localhost`.

use std::collections::HashSet;
use std::fs;

use fastrand::Rng;
use tempfile::TempDir;

use crate::proxying::helpers::Program;

pub const RINGS: [&str; 3] = ["carbon_ch", "fnv1a_ch", "jump_fnv1a_ch"];
const KEYS: usize = 4000;

/// The same servers and ring, as each program spells them.
pub struct Cluster<'a> {
    pub ring: &'a str,
    pub replicas: usize,
    /// Each is `ADDRESS` or `ADDRESS=INSTANCE`.
    pub servers: &'a [String],
}

impl Cluster<'_> {
    pub fn for_carbon(&self, bind: &str) -> String {
        let Self { ring, replicas, servers } = self;
        format!(
            "listen type linemode {bind} proto tcp;\n\
             cluster ring {ring} replication {replicas} {};\nmatch * send to ring stop;\n",
            servers.join(" ")
        )
    }

    pub fn for_pipewright(&self) -> String {
        let Self { ring, replicas, servers } = self;
        let table = |server: &String| match server.split_once('=') {
            Some((address, instance)) => {
                format!("{{ address = '{address}', instance = '{instance}' }},\n")
            }
            None => format!("'{server}',\n"),
        };
        format!(
            "[listener.in]\nbind = '127.0.0.1:0'\n\
             pipeline = ['line', {{ type = 'forward', to = 'ring', per = 'frame' }}]\n\
             [upstream.ring]\nbalance = 'hash'\nring = '{ring}'\nreplicas = {replicas}\n\
             servers = [\n{}]\n",
            servers.iter().map(table).collect::<String>()
        )
    }
}

/// Different names that need no cleaning. Their lengths span several of MD5's blocks.
pub fn metric_names(count: usize) -> Vec<String> {
    let mut rng = Rng::with_seed(1);
    let name = |number| {
        let mut name = format!("m{number}");
        for _ in 0..rng.usize(..12) {
            name.push('.');
            name.extend((0..rng.usize(1..20)).map(|_| rng.alphanumeric()));
        }
        name
    };
    (0..count).map(name).collect()
}

/// Runs a program whose last argument is a config file, on a line for each name.
fn ask(program: &str, arguments: &[&str], config: &str, names: &[String]) -> String {
    let dir = TempDir::new().unwrap();
    let [config_file, input] = ["config", "input"].map(|name| dir.path().join(name));
    fs::write(&config_file, config).unwrap();
    let lines: String = names.iter().map(|name| format!("{name} 1 1700000000\n")).collect();
    fs::write(&input, lines).unwrap();
    let arguments = [arguments, &[config_file.to_str().unwrap()]].concat();
    Program::reading(fs::File::open(input).unwrap(), program, &arguments).finish()
}

/// Expects each name on the same servers, in the same order, and returns all that carbon-c-relay
/// printed.
#[track_caller]
fn compare(cluster: &Cluster, names: &[String]) -> String {
    let config = cluster.for_carbon("127.0.0.1:2003");
    let printed = ask("carbon-c-relay", &["-t", "-d", "-f"], &config, names);
    // Each answer has the name's position, and then a line for each server.
    let answers = printed.split("hash_pos(").skip(1);
    let theirs: Vec<_> = answers
        .map(|answer| Vec::from_iter(answer.split_whitespace().skip(1).take(cluster.replicas)))
        .collect();

    let arguments = ["pipe", "in", "--dry-run", "-c"];
    let config = cluster.for_pipewright();
    let dry_run = ask(env!("CARGO_BIN_EXE_pipewright"), &arguments, &config, names);
    let ours: Vec<_> = dry_run.lines().filter_map(|line| line.split_once('\t')).collect();

    assert_eq!((theirs.len(), ours.len()), (names.len(), names.len()), "{config}");
    for ((name, theirs), (ours, _)) in names.iter().zip(theirs).zip(ours) {
        assert_eq!(ours, theirs.join(","), "the servers of {name}, with\n{config}");
    }
    printed
}

#[track_caller]
fn compare_replicas(rings: &[&str], servers: &[String]) {
    let names = metric_names(KEYS);
    for ring in rings {
        for replicas in 1..=3 {
            compare(&Cluster { ring, replicas, servers }, &names);
        }
    }
}

fn words(servers: &str) -> Vec<String> {
    servers.split_whitespace().map(Into::into).collect()
}

/// A host for each instance, or for `-` a host with none. The hosts are in no order, as numbers or
/// as text.
fn hosts_with(instances: &str) -> Vec<String> {
    let server = |(index, instance): (usize, &str)| {
        let address = format!("127.0.0.{}:2003", 1 + (index * 37 + 8) % 101);
        if instance == "-" { address } else { format!("{address}={instance}") }
    };
    instances.split_whitespace().enumerate().map(server).collect()
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn servers_with_and_without_instances() {
    for instances in ["- - - - -", "c a e b d", "b - a - - c", "- - -"] {
        compare_replicas(&RINGS, &hosts_with(instances));
    }
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn instances_that_repeat_across_hosts() {
    let servers = ["127.0.0.9", "127.0.0.10", "127.0.0.2"]
        .map(|host| words(&format!("{host}:2103=b {host}:2003=a {host}:2203=c")));
    compare_replicas(&RINGS, &servers.concat());
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn servers_that_differ_only_in_their_ports() {
    for twins in ["127.0.0.7:10003 127.0.0.7:2003", "127.0.0.7:10003=x 127.0.0.7:2003=x"] {
        compare_replicas(&RINGS, &[words(twins), hosts_with("- a")].concat());
    }
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn jump_orders_numeric_and_mixed_instances() {
    for instances in ["10 9 2 1 100 0", "7 007 3 03 20", "b 10 - 9 a - 2 B"] {
        compare_replicas(&["jump_fnv1a_ch"], &hosts_with(instances));
    }
}

/// 9 is before 10 as a number, but as text 10 is before 1a, and 1a is before 9.
#[test]
#[ignore = "needs carbon-c-relay"]
fn jump_orders_instances_that_compare_in_a_circle() {
    // The result depends on the sorting algorithm, and some change theirs for longer lists.
    let many: String = (1..20).map(|n| format!("{} {}a ", n * 7 % 23, n * 5 % 23)).collect();
    for instances in ["9 10 1a", "1a 10 9", "10 2b 9 - 1a 100 3 20x", &many] {
        compare_replicas(&["jump_fnv1a_ch"], &hosts_with(instances));
    }
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn host_names_and_ipv6_addresses() {
    for servers in [
        "localhost:2003 [::1]:2103 127.0.0.1:2203 [::ffff:127.0.0.2]:2003",
        "localhost:2003=a localhost:2103=b [::1]:2203=a [::1]:2303=c",
    ] {
        compare_replicas(&RINGS, &words(servers));
    }
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn hosts_are_hashed_as_they_are_written() {
    compare_replicas(&RINGS, &words("[0:0:0:0:0:0:0:1]:2003 [::FFFF:7f00:2]:2003 LocalHost:2103"));
}

#[test]
#[ignore = "needs carbon-c-relay"]
fn sixty_servers_whose_positions_collide() {
    let numbered: String = (0..30).map(|number| format!("cache{number} - ")).collect();
    let (servers, names) = (hosts_with(&numbered), metric_names(KEYS));
    compare_replicas(&RINGS, &servers);
    for ring in ["carbon_ch", "fnv1a_ch"] {
        let printed = compare(&Cluster { ring, replicas: 1, servers: &servers }, &names);
        // The ring is printed in order, as `POSITION@SERVER`.
        let positions: Vec<u16> = printed
            .split_whitespace()
            .filter_map(|word| word.split_once('@')?.0.parse().ok())
            .collect();
        assert_eq!(positions.len(), 100 * servers.len());
        let keys = printed.split("hash_pos(").skip(1);
        let contested: HashSet<_> = keys
            .map(|answer| answer.split_once(')').unwrap().0.parse::<u16>().unwrap())
            .map(|key| positions.partition_point(|&position| position < key))
            .filter(|&at| matches!(positions[at..], [first, second, ..] if first == second))
            .collect();
        assert!(contested.len() > 20, "{ring}: keys met {} shared positions", contested.len());
    }
}

/// carbon-c-relay lets these bytes into a name with `-c`.
#[test]
#[ignore = "needs carbon-c-relay"]
fn names_with_bytes_beyond_ascii() {
    let names = Vec::from_iter(metric_names(500).iter().map(|name| format!("zürich.{name}")));
    for ring in RINGS {
        compare(&Cluster { ring, replicas: 2, servers: &hosts_with("a b c d e") }, &names);
    }
}
