//! Finds routes that can never match. It misses some, and names none that can.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;
use regex_syntax::hir::Hir;

use super::literals::{required_prefix, trimmed};
use crate::handlers::route::keys::Route;
use crate::handlers::route::priority::Priorities;

/// A route with more combinations of its patterns and clients is not examined, to bound the time.
const MOST_CASES: usize = 64;

/// The payloads that one value of a route's `prefix`, with one of its `regex`, matches.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Payloads<'a> {
    /// Empty for any.
    prefix: &'a [u8],
    regex: Option<&'a str>,
}

/// What the earlier routes leave no frame of.
#[derive(Default)]
struct Taken<'a> {
    /// The priorities, and the last route that added to them.
    cases: HashMap<(Payloads<'a>, Option<IpNet>), (Priorities, usize)>,
    prefix_lengths: BTreeSet<usize>,
    network_lengths: BTreeSet<u8>,
}

/// Calls `report` with the index of each such route, and the reason.
pub fn find(routes: &[Route], names: &[String], mut report: impl FnMut(usize, String)) {
    let trim = |route: &Route| route.regex.iter().map(|regex| trimmed(&regex.syntax)).collect();
    let patterns: Vec<Vec<Hir>> = routes.iter().map(trim).collect();
    let mut taken = Taken::default();
    for (index, route) in routes.iter().enumerate() {
        let priorities = Priorities::new(&route.facility, &route.severity);
        let Some(cases) = cases(route, &patterns[index]) else { continue };
        let takers = cases.iter().map(|&case| taken.taker(case, priorities));
        if priorities == Priorities::default() {
            report(index, "its `facility` or `severity` is an empty range".into());
        } else if cases.is_empty() {
            report(index, "no payload has its `regex` and `prefix`".into());
        } else if let Some(&last) = takers.collect::<Option<Vec<_>>>().iter().flatten().max() {
            report(index, format!("no frame for it gets past route `{}`", names[last]));
        } else if !route.continues {
            cases.into_iter().for_each(|case| taken.add(case, priorities, index));
        }
    }
}

/// The route matches a frame if one of these does.
fn cases<'a>(route: &'a Route, patterns: &'a [Hir]) -> Option<Vec<(Payloads<'a>, Option<IpNet>)>> {
    fn or_any<T>(values: impl ExactSizeIterator<Item = T>, any: T) -> Vec<T> {
        if values.len() == 0 { vec![any] } else { values.collect() }
    }
    let regexes = route.regex.iter().zip(patterns).map(|(regex, pattern)| {
        let (prefix, is_enough) = required_prefix(pattern);
        let regex = (!is_enough).then_some(&*regex.text);
        pattern.properties().minimum_len().map(|_| Payloads { prefix, regex })
    });
    let regexes = or_any(regexes, Some(Payloads { prefix: &[], regex: None }));
    let prefixes = or_any(route.prefix.iter().map(|prefix| &**prefix), &[]);
    let clients = or_any(route.client.iter().map(|&client| Some(client.into())), None);
    if regexes.len().saturating_mul(prefixes.len()).saturating_mul(clients.len()) > MOST_CASES {
        return None;
    }
    let mut cases = Vec::new();
    for payloads in regexes.into_iter().flatten() {
        for &other in &prefixes {
            let prefix = if other.len() > payloads.prefix.len() { other } else { payloads.prefix };
            if prefix.starts_with(other) && prefix.starts_with(payloads.prefix) {
                cases.extend(
                    clients.iter().map(|&client| (Payloads { prefix, ..payloads }, client)),
                );
            }
        }
    }
    Some(cases)
}

impl<'a> Taken<'a> {
    fn add(&mut self, case: (Payloads<'a>, Option<IpNet>), priorities: Priorities, route: usize) {
        self.prefix_lengths.insert(case.0.prefix.len());
        self.network_lengths.extend(case.1.map(|network| network.prefix_len()));
        let taken = self.cases.entry(case).or_default();
        taken.0 |= priorities;
        taken.1 = route;
    }

    /// A route after which no frame of this case is left.
    fn taker(
        &self,
        (payloads, client): (Payloads<'a>, Option<IpNet>),
        priorities: Priorities,
    ) -> Option<usize> {
        let wider = |client: IpNet| {
            let lengths = self.network_lengths.range(..=client.prefix_len());
            lengths.filter_map(move |&length| Some(IpNet::new(client.addr(), length).ok()?.trunc()))
        };
        let clients: Vec<_> = client.into_iter().flat_map(wider).map(Some).chain([None]).collect();
        let (mut all, mut last) = (Priorities::default(), 0);
        for &length in self.prefix_lengths.range(..=payloads.prefix.len()) {
            for regex in payloads.regex.map(Some).into_iter().chain([None]) {
                let wider = Payloads { prefix: &payloads.prefix[..length], regex };
                for &(taken, route) in clients.iter().filter_map(|&it| self.cases.get(&(wider, it)))
                {
                    all |= taken;
                    last = last.max(route);
                }
            }
        }
        priorities.is_within(&all).then_some(last)
    }
}
