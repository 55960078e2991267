//! Tries all the routes' patterns on a payload at once.
//!
//! One lazy DFA for all would do, but each of its states lists every pattern that could still match.
//! With thousands of unanchored patterns the states outgrow any cache, and each byte costs time for
//! each pattern. So only patterns that soon part ways run in that DFA. The others are found by a
//! literal that they require, all in one Aho-Corasick search, and are then tried singly.

use std::cell::RefCell;
use std::collections::HashMap;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::{Anchored, Input, PatternID};
use regex_syntax::hir::{Dot, Hir, Look, Repetition};
use thread_local::ThreadLocal;

use super::literals::{required_prefix, required_sets};

/// The most memory that the compiled patterns may take.
const COMPILED_LIMIT: usize = 128 << 20;
/// Anchored patterns with the same first literal stay alive together. This many may run in the DFA.
const MOST_ALIKE: usize = 64;
/// Up to this many bytes of literals get the fastest search, which takes up to 1 KiB for each.
const DENSE_LITERALS: usize = 16 << 10;

/// A pattern that matches a payload, or that may.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hit {
    pub route: u32,
    /// `None` if it is certain.
    unconfirmed: Option<PatternID>,
}

impl Hit {
    pub fn certain(route: u32) -> Self {
        Self { route, unconfirmed: None }
    }
}

pub struct Patterns {
    direct: DFA,
    /// For each pattern of `direct`, its route.
    routes: Vec<u32>,
    literals: AhoCorasick,
    /// For each literal, the patterns that require it.
    requirers: Vec<Vec<Hit>>,
    /// Has a start of its own for each pattern that a literal stands for.
    singles: DFA,
    searches: ThreadLocal<RefCell<Search>>,
}

/// What one thread needs to search.
pub struct Search {
    direct: Cache,
    singles: Cache,
    /// Counts payloads.
    serial: u64,
    /// For each pattern of `direct` and then each literal, the last payload that it was found in.
    last_seen: Vec<u64>,
}

impl Patterns {
    /// Takes each pattern with its route. An error says why they cannot be compiled.
    pub fn new(patterns: &[(u32, Hir)]) -> Result<Self, String> {
        let (mut direct, mut routes, mut singles) = (Vec::new(), Vec::new(), Vec::new());
        let (mut positions, mut requirers) = (HashMap::new(), Vec::<Vec<Hit>>::new());
        for ((route, pattern), literals) in patterns.iter().zip(choose_literals(patterns)) {
            let Some(literals) = literals else {
                direct.push(pattern.clone());
                routes.push(*route);
                continue;
            };
            let id = PatternID::new(singles.len()).map_err(|error| error.to_string())?;
            singles.push(anywhere(pattern));
            for literal in literals {
                let next = positions.len();
                let at = *positions.entry(literal).or_insert(next);
                requirers.resize_with(positions.len(), Vec::new);
                requirers[at].push(Hit { route: *route, unconfirmed: Some(id) });
            }
        }
        let mut literals: Vec<_> = positions.iter().collect();
        literals.sort_unstable_by_key(|(_, at)| **at);
        let is_dense = positions.keys().map(Vec::len).sum::<usize>() <= DENSE_LITERALS;
        let literals = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .kind(Some(if is_dense {
                AhoCorasickKind::DFA
            } else {
                AhoCorasickKind::ContiguousNFA
            }))
            .build(literals.into_iter().map(|(literal, _)| literal))
            .map_err(|error| error.to_string())?;
        let (direct, singles) = (compile(&direct, false)?, compile(&singles, true)?);
        Ok(Self { direct, routes, literals, requirers, singles, searches: ThreadLocal::new() })
    }

    pub fn search(&self) -> &RefCell<Search> {
        self.searches.get_or(|| {
            RefCell::new(Search {
                direct: self.direct.create_cache(),
                singles: self.singles.create_cache(),
                serial: 0,
                last_seen: vec![0; self.routes.len() + self.requirers.len()],
            })
        })
    }

    /// Adds to `hits`, in no order.
    #[inline]
    pub fn find(&self, search: &mut Search, payload: &[u8], hits: &mut Vec<Hit>) {
        search.serial += 1;
        let Search { direct, serial, last_seen, .. } = search;
        let mut is_new = |at: usize| std::mem::replace(&mut last_seen[at], *serial) != *serial;
        if !self.routes.is_empty() {
            self.run_direct(direct, payload, |pattern| {
                hits.extend(is_new(pattern).then(|| Hit::certain(self.routes[pattern])));
            });
        }
        if !self.requirers.is_empty() {
            for found in self.literals.find_overlapping_iter(payload) {
                if is_new(self.routes.len() + found.pattern().as_usize()) {
                    hits.extend_from_slice(&self.requirers[found.pattern()]);
                }
            }
        }
    }

    #[inline]
    pub fn confirm(&self, search: &mut Search, payload: &[u8], hit: Hit) -> bool {
        hit.unconfirmed.is_none_or(|pattern| {
            let input = Input::new(payload).anchored(Anchored::Pattern(pattern)).earliest(true);
            matches!(self.singles.try_search_fwd(&mut search.singles, &input), Ok(Some(_)))
        })
    }

    /// The library's search would return at each byte of a match, for each of its patterns. No step
    /// can fail, since the DFA has no bytes to quit on and never gives up.
    #[inline]
    fn run_direct(
        &self,
        cache: &mut Cache,
        payload: &[u8],
        mut found: impl FnMut(usize),
    ) -> Option<()> {
        let dfa = &self.direct;
        let mut state = dfa.start_state_forward(cache, &Input::new(payload)).ok()?;
        let mut report = |cache: &Cache, state| {
            (0..dfa.match_len(cache, state))
                .for_each(|at| found(dfa.match_pattern(cache, state, at).as_usize()));
        };
        for &byte in payload {
            state = dfa.next_state(cache, state, byte).ok()?;
            if state.is_tagged() {
                if state.is_dead() {
                    return None;
                } else if state.is_match() {
                    report(cache, state);
                }
            }
        }
        state = dfa.next_eoi_state(cache, state).ok()?;
        state.is_match().then(|| report(cache, state))
    }
}

/// For each pattern, the literals to find it by, or `None` if it runs in the DFA.
fn choose_literals(patterns: &[(u32, Hir)]) -> Vec<Option<Vec<Vec<u8>>>> {
    let is_anchored = |pattern: &Hir| pattern.properties().look_set_prefix().contains(Look::Start);
    let mut alike: HashMap<&[u8], usize> = HashMap::new();
    for (_, pattern) in patterns.iter().filter(|(_, pattern)| is_anchored(pattern)) {
        *alike.entry(required_prefix(pattern).0).or_default() += 1;
    }
    let choices = patterns.iter().map(|(_, pattern)| {
        match is_anchored(pattern) && alike[required_prefix(pattern).0] <= MOST_ALIKE {
            true => Vec::new(),
            false => required_sets(pattern),
        }
    });
    let choices: Vec<_> = choices.collect();
    let mut users: HashMap<&[u8], usize> = HashMap::new();
    choices.iter().flatten().flatten().for_each(|literal| *users.entry(literal).or_default() += 1);
    // A literal costs a try of each pattern that has it, and short ones are found more often.
    let cost = |set: &&Vec<Vec<u8>>| -> usize {
        set.iter()
            .map(|literal| users[&literal[..]] << (2 * 8usize.saturating_sub(literal.len())))
            .sum()
    };
    choices.iter().map(|sets| sets.iter().min_by_key(cost).cloned()).collect()
}

/// The start of a single pattern is always anchored, so the pattern itself has to skip ahead.
fn anywhere(pattern: &Hir) -> Hir {
    let sub = Box::new(Hir::dot(Dot::AnyByte));
    let skip = Hir::repetition(Repetition { min: 0, max: None, greedy: false, sub });
    Hir::concat(vec![skip, pattern.clone()])
}

fn compile(patterns: &[Hir], has_own_starts: bool) -> Result<DFA, String> {
    let config = thompson::Config::new()
        .utf8(false)
        .which_captures(WhichCaptures::None)
        .nfa_size_limit(Some(COMPILED_LIMIT));
    let nfa = thompson::Compiler::new().configure(config).build_many_from_hir(patterns);
    let config = DFA::config()
        .match_kind(regex_automata::MatchKind::All)
        .starts_for_each_pattern(has_own_starts)
        .cache_capacity((2 << 20) + patterns.len().min(16 << 10) * (2 << 10))
        .skip_cache_capacity_check(true);
    let nfa = nfa.map_err(|error| error.to_string())?;
    DFA::builder().configure(config).build_from_nfa(nfa).map_err(|error| error.to_string())
}
