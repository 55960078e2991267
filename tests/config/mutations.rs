//! No file panics the loader, and none is refused without a reason.

use fastrand::Rng;
use pipewright::config::Source;
use regex::Regex;

use crate::shipped::shipped_configs;

const ROUNDS: usize = 4000;

#[rustfmt::skip]
const VALUES: &[&str] = &[
    "0", "-1", "9223372036854775807", "-9223372036854775808", "99999999999999999999", "1e999", "nan",
    "true", "1979-05-27", "''", "'é'", "\"\\u0000\"", "'${'", "'$'", "':'", "'[]:'", "'unix:'", "'off'",
    "'18446744073709551615s 999999999999ms'", "'999999999999999999999EiB'", "'udp://a:1'", "'local:a'",
    "'line'", "'route'", "'frame'", "[]", "[[]]", "{}", "[{}]", "{ hex = '' }", "{ type = 'echo' }",
];
const SYNTAX_FRAGMENTS: &[&str] = &[
    "[", "]", "{", "}", "\"", "'''", "=", ",", ".", "\n", "\r", "\t", "#", "\\", "é", "\u{feff}",
    "\u{202e}",
];

fn mutate(text: &mut String, other: &str, values: &Regex, rng: &mut Rng) {
    let at = text.floor_char_boundary(rng.usize(..=text.len()));
    let mut lines: Vec<_> = text.lines().collect();
    let line = rng.usize(..=lines.len());
    match rng.u8(..8) {
        0 => text.insert_str(at, SYNTAX_FRAGMENTS[rng.usize(..SYNTAX_FRAGMENTS.len())]),
        1 => text.truncate(at),
        2 | 3 => {
            let borrowed = rng.choice(other.lines().collect::<Vec<_>>());
            lines.splice(line..lines.len().min(line + rng.usize(..2)), borrowed);
            *text = lines.join("\n");
        }
        _ => {
            let found: Vec<_> = values.find_iter(text).map(|value| value.range()).collect();
            if let Some(range) = rng.choice(found) {
                text.replace_range(range, VALUES[rng.usize(..VALUES.len())]);
            }
        }
    }
}

#[test]
fn mutated_configs_load_or_are_refused_with_a_position() {
    let configs = shipped_configs();
    let values = Regex::new(r#""[^"\n]*"|\b[0-9]+\b|true|\{[^{}\n]*\}"#).unwrap();
    let mut rng = Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..ROUNDS {
        let mut text = configs[rng.usize(..configs.len())].1.clone();
        for _ in 0..rng.usize(1..4) {
            mutate(&mut text, &configs[rng.usize(..configs.len())].1, &values, &mut rng);
        }
        let outcome = std::panic::catch_unwind(|| Source::Embedded.parse(&text).map(drop));
        if let Err(error) = outcome.unwrap_or_else(|_| panic!("this config panics:\n{text}")) {
            assert!(error.to_string().contains("--> "), "{text}\n{error}");
            refused += 1;
        }
    }
    assert!((ROUNDS / 2..ROUNDS).contains(&refused), "{refused}");
}
