//! Finds the routes that a frame takes, without looking at the others.

use std::cell::RefMut;
use std::net::IpAddr;

use regex_syntax::hir::{Hir, Look};

use super::literals::trimmed;
use super::patterns::{Hit, Patterns, Search};
use crate::engine::buffer_pool;
use crate::handlers::admission::networks::Networks;
use crate::handlers::route::keys::Route;
use crate::handlers::route::priority::{PRIORITIES, Priorities, priority_of};
use crate::values::ByteString;

/// Each route is in one index: that of its patterns, or else of its clients, or else of its priorities.
pub struct Rules {
    conditions: Vec<Conditions>,
    patterns: Patterns,
    by_client: Networks<Vec<u32>>,
    /// For each priority, up to the first route that does not continue.
    by_priority: Vec<Vec<u32>>,
}

/// What is left to check of a route that an index has found.
struct Conditions {
    priorities: Priorities,
    clients: Option<Networks<()>>,
    prefixes: Vec<ByteString>,
    continues: bool,
}

impl Rules {
    /// An error says why the patterns cannot be compiled.
    pub fn new(routes: &[Route]) -> Result<Self, String> {
        let (mut patterns, mut conditions) = (Vec::new(), Vec::<Conditions>::new());
        let mut by_client = Networks::<Vec<u32>>::default();
        let mut by_priority = vec![Vec::<u32>::new(); PRIORITIES.len()];
        for (route, index) in routes.iter().zip(0..) {
            let priorities = Priorities::new(&route.facility, &route.severity);
            let has_patterns = !(route.regex.is_empty() && route.prefix.is_empty());
            let mut prefixes = route.prefix.to_vec();
            if !route.regex.is_empty() {
                patterns.extend(route.regex.iter().map(|regex| (index, trimmed(&regex.syntax))));
            } else if has_patterns {
                let anchored =
                    |it: ByteString| Hir::concat(vec![Hir::look(Look::Start), Hir::literal(&*it)]);
                patterns.extend(prefixes.drain(..).map(|prefix| (index, anchored(prefix))));
            } else if !route.client.is_empty() {
                route.client.iter().for_each(|&network| by_client.entry(network).push(index));
            } else {
                for priority in PRIORITIES.filter(|&priority| priorities.contains(priority)) {
                    let list = &mut by_priority[usize::from(priority)];
                    if list.last().is_none_or(|&last| conditions[last as usize].continues) {
                        list.push(index);
                    }
                }
            }
            let clients =
                (has_patterns && !route.client.is_empty()).then(|| Networks::of(&route.client));
            conditions.push(Conditions {
                priorities,
                clients,
                prefixes,
                continues: route.continues,
            });
        }
        Ok(Self { conditions, patterns: Patterns::new(&patterns)?, by_client, by_priority })
    }

    /// A thread can have one at a time.
    pub fn matcher(&self, client: Option<IpAddr>) -> Matcher<'_> {
        let mut of_client: Vec<Hit> = buffer_pool::take();
        of_client
            .extend(self.by_client.containing(client).flatten().map(|&route| Hit::certain(route)));
        let search = self.patterns.search().borrow_mut();
        Matcher { rules: self, search, client, of_client, hits: buffer_pool::take() }
    }
}

/// For one batch of one client's frames.
pub struct Matcher<'a> {
    rules: &'a Rules,
    search: RefMut<'a, Search>,
    client: Option<IpAddr>,
    of_client: Vec<Hit>,
    hits: Vec<Hit>,
}

impl Matcher<'_> {
    /// Calls `take` with each route that the frame takes, in order. False if there is none.
    #[inline]
    pub fn for_each_route(&mut self, payload: &[u8], mut take: impl FnMut(usize)) -> bool {
        let (rules, priority) = (self.rules, priority_of(payload));
        self.hits.clear();
        rules.patterns.find(&mut self.search, payload, &mut self.hits);
        self.hits.extend(self.of_client.iter().copied());
        self.hits.extend(
            rules.by_priority[usize::from(priority)].iter().map(|&route| Hit::certain(route)),
        );
        self.hits.sort_unstable();
        let mut last_taken = None;
        for &hit in &self.hits {
            let Conditions { priorities, clients, prefixes, continues } =
                &rules.conditions[hit.route as usize];
            if last_taken != Some(hit.route)
                && priorities.contains(priority)
                && (prefixes.is_empty()
                    || prefixes.iter().any(|prefix| payload.starts_with(prefix)))
                && clients.as_ref().is_none_or(|clients| clients.contains(self.client))
                && rules.patterns.confirm(&mut self.search, payload, hit)
            {
                last_taken = Some(hit.route);
                take(hit.route as usize);
                if !continues {
                    break;
                }
            }
        }
        last_taken.is_some()
    }
}

impl Drop for Matcher<'_> {
    fn drop(&mut self) {
        buffer_pool::give(std::mem::take(&mut self.hits));
        buffer_pool::give(std::mem::take(&mut self.of_client));
    }
}
