//! Words from a fixed set, and suggestions for misspelt ones.

/// Longer lists of valid names are left out of messages.
const MAX_LISTED: usize = 24;

/// Declares an enum that is written as one word, in any letter case and with `-` for `_`.
///
/// Each variant is written `RoundRobin = "round_robin"`, and attributes such as `#[default]` pass
/// through. The enum gets `name()`, `Display`, `FromStr`, and the serde and schemars traits.
macro_rules! choice {
    (
        $(#[$meta:meta])*
        $visibility:vis enum $type:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $name:literal),+ $(,)?
        }
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, schemars::JsonSchema)]
        #[schemars(inline)]
        $(#[$meta])*
        $visibility enum $type {
            $($(#[$variant_meta])* #[serde(rename = $name)] $variant),+
        }

        impl $type {
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),+
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(word: &str) -> Result<Self, String> {
                $crate::values::choose("value", word, &[$(Self::$variant),+], |v| v.name()).copied()
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::values::parse_text(from, concat!("one of", $(" \"", $name, "\""),+), str::parse)
            }
        }
    };
}
pub(crate) use choice;

fn normalize(word: &str) -> String {
    word.to_ascii_lowercase().replace('-', "_")
}

/// Finds the item that `word` names, in any letter case and with `-` for `_`.
pub fn choose<'a, T>(
    noun: &str,
    word: &str,
    items: &'a [T],
    name: impl Fn(&T) -> &'static str,
) -> Result<&'a T, String> {
    let wanted = normalize(word);
    let found = items.iter().find(|item| name(item) == wanted);
    found.ok_or_else(|| unknown_name(noun, word, &items.iter().map(name).collect::<Vec<_>>()))
}

/// The name that `word` was most likely meant to be: one a few edits away, or else one that
/// contains it or is contained in it, as `logging` contains `log`.
pub fn nearest<'a>(word: &str, names: &[&'a str]) -> Option<&'a str> {
    /// Bounds the cost of comparing, which is quadratic.
    const LONGEST: usize = 128;

    if word.len() > LONGEST {
        return None;
    }
    let word = normalize(word);
    let score = |name: &str| {
        let name = normalize(name);
        let (shorter, longer) = (word.len().min(name.len()), word.len().max(name.len()));
        let edits = strsim::osa_distance(&word, &name);
        let is_close = edits <= (longer / 3).max(1) && edits < shorter;
        let is_part = shorter >= 3 && (name.contains(&word) || word.contains(&name));
        (is_close || is_part).then_some((!is_close, edits))
    };
    let names = names.iter().filter(|name| name.len() <= LONGEST);
    names.filter_map(|&name| Some((score(name)?, name))).min().map(|(_, name)| name)
}

/// Says that `word` is not among `names`, with the near match or else the valid names.
pub fn unknown_name(noun: &str, word: &str, names: &[&str]) -> String {
    let unknown = format!("unknown {noun} `{word}`");
    match nearest(word, names) {
        Some(name) => format!("{unknown}; did you mean `{name}`?"),
        None if names.is_empty() || names.len() > MAX_LISTED => unknown,
        None => format!("{unknown}; expected {}", alternatives(names)),
    }
}

/// Joins names as in "`a`, `b` or `c`".
pub fn alternatives(names: &[&str]) -> String {
    match names {
        [] => String::new(),
        [only] => format!("`{only}`"),
        [first @ .., last] => format!("`{}` or `{last}`", first.join("`, `")),
    }
}
