//! The indexes against trying each route in turn.

use std::net::IpAddr;

use fastrand::Rng;

use super::rules::Rules;
use super::unreachable;
use crate::handlers::route::keys::Route;
use crate::handlers::route::priority::{Priorities, priority_of};
use crate::values::Pattern;

const WORDS: [&str; 9] = ["a", "b", "ab", "AB", "abba", ".", " ", "\n", "<4>"];
const PARTS: [&str; 22] = [
    "a", "b", "ab", "abba", "AB", r"\.", " ", ".", ".*", "a*", "b+", "(ab)?", "(a|b)", "(ab|ba|)",
    "(?i:ab)", "[ab]", r"\w+", r"\b", "$", "^", "(?m:^)", "a{2}",
];
const NETWORKS: [&str; 4] = ["10.0.0.0/8", "10.1.0.0/16", "10.1.1.1", "::/0"];
const CLIENTS: [&str; 5] = ["10.1.1.1", "10.1.2.2", "10.2.0.1", "::1", "unix"];

fn some(rng: &mut Rng, pieces: &[&str], most: usize) -> String {
    (0..rng.usize(1..=most)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
}

/// `anchor` begins a third of the patterns, so that many can be alike.
fn random_route(rng: &mut Rng, anchor: &str, mostly_continues: bool) -> Route {
    let mut keys =
        vec![format!("continue = {}", rng.u8(..10) < if mostly_continues { 9 } else { 3 })];
    let mut add = |key: &str, chance: u8, value: &dyn Fn(&mut Rng) -> String| {
        if rng.u8(..10) < chance {
            let values: Vec<_> = (0..rng.usize(1..3)).map(|_| value(rng)).collect();
            keys.push(format!("{key} = {values:?}"));
        }
    };
    add("regex", 6, &|rng| {
        format!("{}{}", if rng.u8(..3) == 0 { anchor } else { "" }, some(rng, &PARTS, 4))
    });
    add("prefix", 3, &|rng| some(rng, &WORDS, 2));
    add("client", 3, &|rng| some(rng, &NETWORKS, 1));
    add("facility", 2, &|rng| some(rng, &["kern", "user", ">=mail"], 1));
    add("severity", 2, &|rng| some(rng, &["<=warning", "notice", "<0"], 1));
    toml::from_str(&keys.join("\n")).unwrap()
}

fn expected(
    routes: &[(&Route, Vec<Pattern>)],
    client: Option<IpAddr>,
    payload: &[u8],
) -> Vec<usize> {
    let mut taken = Vec::new();
    for (index, (route, regexes)) in routes.iter().enumerate() {
        let is_client =
            |network: &crate::values::Cidr| client.is_some_and(|ip| network.contains(ip));
        if (regexes.is_empty() || regexes.iter().any(|regex| regex.0.is_match(payload)))
            && (route.prefix.is_empty() || route.prefix.iter().any(|it| payload.starts_with(it)))
            && (route.client.is_empty() || route.client.iter().any(is_client))
            && Priorities::new(&route.facility, &route.severity).contains(priority_of(payload))
        {
            taken.push(index);
            if !route.continues {
                break;
            }
        }
    }
    taken
}

#[test]
fn a_frame_takes_the_routes_that_trying_each_would_give_and_none_that_is_called_unreachable() {
    let (mut taken, mut warned) = (0, 0);
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let is_large = seed % 30 == 0;
        let count = if is_large { 300 } else { rng.usize(1..8) };
        let routes: Vec<_> = (0..count)
            .map(|_| random_route(rng, if is_large { r"^\w" } else { "^" }, is_large))
            .collect();
        let compile =
            |route: &Route| route.regex.iter().map(|it| it.text.parse().unwrap()).collect();
        let compiled: Vec<_> = routes.iter().map(|route| (route, compile(route))).collect();
        let (rules, mut never) = (Rules::new(&routes).unwrap(), Vec::new());
        unreachable::find(&routes, &vec![String::new(); count], |index, _| never.push(index));
        warned += never.len();
        for client in CLIENTS.map(|client| client.parse().ok()) {
            let mut matcher = rules.matcher(client);
            for length in 0..30 {
                let payload = if length == 0 { String::new() } else { some(rng, &WORDS, 6) };
                let mut found = Vec::new();
                let is_matched =
                    matcher.for_each_route(payload.as_bytes(), |index| found.push(index));
                assert_eq!(
                    found,
                    expected(&compiled, client, payload.as_bytes()),
                    "seed {seed}, {payload:?}"
                );
                assert_eq!(is_matched, !found.is_empty());
                assert!(
                    !found.iter().any(|index| never.contains(index)),
                    "seed {seed}, {payload:?}"
                );
                taken += found.len();
            }
        }
    }
    assert!(taken > 10_000 && warned > 100, "{taken} {warned}");
}

#[test]
fn a_route_behind_wider_ones_is_found() {
    for (routes, is_found) in [
        (&["", "prefix = 'a'"][..], true),
        (&["continue = true", "prefix = 'a'"], false),
        (&["regex = '.*'", ""], true),
        (&["prefix = 'a.'", r"regex = '^a\.b\d'"], true),
        (&["regex = '^a.*'", "prefix = ['ab', 'ac']"], true),
        (&["prefix = 'ab'", "prefix = ['ab', 'ac']"], false),
        (&["regex = ['x', 'y+']", "regex = 'y+'\nseverity = 3"], true),
        (&["severity = '<=warning'", "severity = '>warning'", "regex = 'x'"], true),
        (&["severity = '<=warning'", "severity = '>notice'", "regex = 'x'"], false),
        (&["facility = 'auth'", "facility = 4\nseverity = 'err'"], true),
        (&["client = '10.0.0.0/8'", "client = '10.1.0.0/16'"], true),
        (&["client = '10.1.0.0/16'", "client = '10.0.0.0/8'"], false),
        (&["severity = '>debug'"], true),
        (&["prefix = 'a'\nregex = '^b'"], true),
    ] {
        let parsed: Vec<Route> = routes.iter().map(|keys| toml::from_str(keys).unwrap()).collect();
        let mut found = Vec::new();
        unreachable::find(&parsed, &vec![String::new(); routes.len()], |index, _| {
            found.push(index)
        });
        assert_eq!(found, Vec::from_iter(is_found.then(|| routes.len() - 1)), "{routes:?}");
    }
}
