//! Keeps the search for every match linear in the frame.
//!
//! One search is linear, but it may read far past the match that it reports: `a.*z|a` reads to the
//! end for each `a`. On 1 MiB that is minutes of work, so searches have a budget of bytes.

use regex::bytes::Regex;
use regex_automata::Input;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;

use crate::handlers::frames::edit::Loss;

/// How many times over a frame may be read, after the searches that are not measured.
const PASSES: usize = 32;
/// Measuring repeats a search, and few frames have more matches than this.
const UNMEASURED_SEARCHES: usize = 16;
/// So that a short frame is never dropped.
const SMALLEST_BUDGET: usize = 32 << 10;

/// Measures how far a search reads, which `Regex` does not tell, on an automaton of the same pattern.
#[derive(Debug)]
pub struct Gauge(DFA);

impl Gauge {
    pub fn new(regex: &Regex) -> Result<Self, String> {
        let syntax = syntax::Config::new().unicode(false).utf8(false).dot_matches_new_line(true);
        let built = DFA::builder()
            .syntax(syntax)
            .thompson(thompson::Config::new().utf8(false))
            .configure(DFA::config().unicode_word_boundary(true).skip_cache_capacity_check(true))
            .build(regex.as_str());
        built.map(Self).map_err(|error| format!("`all` cannot be used with this `regex`: {error}"))
    }

    /// How many bytes a search from `start` reads. `None` means that it may be all of them.
    fn reach(&self, cache: &mut Option<Box<Cache>>, payload: &[u8], start: usize) -> Option<usize> {
        let cache = cache.get_or_insert_with(|| Box::new(self.0.create_cache()));
        let input = Input::new(payload).range(start..);
        let mut state = self.0.start_state_forward(cache, &input).ok()?;
        for (index, &byte) in payload[start..].iter().enumerate() {
            state = self.0.next_state(cache, state, byte).ok().filter(|next| !next.is_quit())?;
            if state.is_dead() {
                return Some(index + 1);
            }
        }
        None
    }
}

/// What the searches in one frame have left.
pub struct Budget {
    unmeasured: usize,
    bytes: usize,
}

impl Budget {
    pub fn new(payload: &[u8]) -> Self {
        let bytes = payload.len().saturating_mul(PASSES).max(SMALLEST_BUDGET);
        Self { unmeasured: UNMEASURED_SEARCHES, bytes }
    }

    /// Pays for a search from `start`.
    #[inline]
    pub fn spend(
        &mut self,
        gauge: &Gauge,
        cache: &mut Option<Box<Cache>>,
        payload: &[u8],
        start: usize,
    ) -> Result<(), Loss> {
        if self.unmeasured > 0 {
            self.unmeasured -= 1;
            return Ok(());
        }
        let reach = gauge.reach(cache, payload, start).unwrap_or(payload.len() - start);
        self.bytes = self.bytes.checked_sub(reach).ok_or(Loss::TooSlow)?;
        Ok(())
    }
}
