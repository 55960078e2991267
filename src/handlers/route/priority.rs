//! Syslog's facilities and severities: in a config, and in a message's `<PRI>`.

use std::borrow::Cow;
use std::fmt;
use std::ops::{BitOrAssign, Range};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer};

use crate::values::choose;

/// The names of each number. They are rsyslog's, with those of RFC 5424 and of the BSDs where these
/// do not conflict.
#[rustfmt::skip]
const FACILITIES: &[&[&str]] = &[
    &["kern", "kernel"], &["user"], &["mail"], &["daemon"], &["auth", "security"], &["syslog"],
    &["lpr"], &["news"], &["uucp"], &["cron"], &["authpriv"], &["ftp"], &["ntp"], &["audit"],
    &["alert", "console"], &["clock"], &["local0"], &["local1"], &["local2"], &["local3"],
    &["local4"], &["local5"], &["local6"], &["local7"],
];
#[rustfmt::skip]
const SEVERITIES: &[&[&str]] = &[
    &["emerg", "emergency", "panic"], &["alert"], &["crit", "critical"], &["err", "error"],
    &["warning", "warn"], &["notice"], &["info", "informational"], &["debug"],
];

/// Eight times the facility, plus the severity.
pub type Priority = u8;
pub const PRIORITIES: Range<Priority> = 0..(FACILITIES.len() * SEVERITIES.len()) as Priority;
/// What RFC 3164 has a relay assume for a message without a valid `<PRI>`.
const USER_NOTICE: Priority = 13;

#[inline]
pub fn priority_of(message: &[u8]) -> Priority {
    let digits = match message {
        [b'<', _, b'>', ..] => &message[1..2],
        [b'<', _, _, b'>', ..] => &message[1..3],
        [b'<', _, _, _, b'>', ..] => &message[1..4],
        _ => return USER_NOTICE,
    };
    let add = |sum: Priority, &digit: &u8| {
        sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)? as Priority)
    };
    digits.iter().try_fold(0, add).filter(|sum| PRIORITIES.contains(sum)).unwrap_or(USER_NOTICE)
}

/// A set of priorities: for each facility, a bit for each severity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Priorities([u8; FACILITIES.len()]);

impl Priorities {
    /// An empty list allows all.
    pub fn new(facilities: &[Facilities], severities: &[Severities]) -> Self {
        let bits = (0..8).filter(|&severity| allows(severities, severity));
        let bits = bits.fold(0, |bits, severity| bits | 1 << severity);
        Self(std::array::from_fn(|facility| if allows(facilities, facility) { bits } else { 0 }))
    }

    #[inline]
    pub fn contains(&self, priority: Priority) -> bool {
        self.0[usize::from(priority / 8)] >> (priority % 8) & 1 == 1
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).all(|(own, other)| own & !other == 0)
    }
}

impl BitOrAssign for Priorities {
    fn bitor_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own |= other);
    }
}

fn allows<const IS_FACILITY: bool>(list: &[Codes<IS_FACILITY>], code: usize) -> bool {
    list.is_empty() || list.iter().any(|item| item.codes.contains(&code))
}

pub type Facilities = Codes<true>;
pub type Severities = Codes<false>;

/// One facility or severity, or a range of them, which may be empty.
#[derive(Clone, Debug)]
pub struct Codes<const IS_FACILITY: bool> {
    codes: Range<usize>,
    written: String,
}

impl<const IS_FACILITY: bool> Codes<IS_FACILITY> {
    const NAMES: &[&[&str]] = if IS_FACILITY { FACILITIES } else { SEVERITIES };
    const NOUN: &str = if IS_FACILITY { "facility" } else { "severity" };

    fn parse(written: &str) -> Result<Self, String> {
        let (text, count) = (written.trim(), Self::NAMES.len());
        let (operator, name) = text.split_at(text.find(|c| !"<=>".contains(c)).unwrap_or(0));
        let ends =
            name.split_once("..").or_else(|| name.split_once('-').filter(|it| !it.0.is_empty()));
        let codes = match (operator, ends) {
            ("", Some((first, last))) => {
                let (first, last) = (Self::code(first)?, Self::code(last)?);
                first.min(last)..first.max(last) + 1
            }
            ("" | "=" | "==", _) => Self::code(name).map(|code| code..code + 1)?,
            ("<", _) => 0..Self::code(name)?,
            ("<=", _) => 0..Self::code(name)? + 1,
            (">", _) => Self::code(name)? + 1..count,
            (">=", _) => Self::code(name)?..count,
            _ => {
                return Err(format!("unknown comparison `{operator}`; use `<`, `<=`, `>` or `>=`"));
            }
        };
        Ok(Self { codes, written: text.into() })
    }

    fn code(name: &str) -> Result<usize, String> {
        let (noun, last) = (Self::NOUN, Self::NAMES.len() - 1);
        if let Ok(number) = name.trim().parse::<i64>() {
            let code = usize::try_from(number).ok().filter(|&code| code <= last);
            return code.ok_or_else(|| format!("a {noun} is a number from 0 to {last}, or a name"));
        }
        let named = |most| {
            let names = Self::NAMES.iter().zip(0..);
            let names = names
                .flat_map(|(names, code)| names.iter().take(most).map(move |name| (*name, code)));
            choose(noun, name.trim(), &names.collect::<Vec<_>>(), |named| named.0)
                .map(|named| named.1)
        };
        // The message lists only each number's usual name.
        named(usize::MAX).or_else(|_| named(1))
    }
}

impl<const IS_FACILITY: bool> fmt::Display for Codes<IS_FACILITY> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.written)
    }
}

impl<'de, const IS_FACILITY: bool> Deserialize<'de> for Codes<IS_FACILITY> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NameOrNumber<const IS_FACILITY: bool>;

        impl<const IS_FACILITY: bool> Visitor<'_> for NameOrNumber<IS_FACILITY> {
            type Value = Codes<IS_FACILITY>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "a {}'s name or number, or a range in quotes", Self::Value::NOUN)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Codes::parse(text).map_err(E::custom)
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
                self.visit_str(&number.to_string())
            }
        }

        deserializer.deserialize_any(NameOrNumber)
    }
}

impl<const IS_FACILITY: bool> JsonSchema for Codes<IS_FACILITY> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Self::NOUN.into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "title": Self::NOUN, "type": ["string", "integer"] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_without_a_valid_priority_is_user_notice() {
        let valid = ["<0>", "<34>1 x", "<191>x", "<007>"];
        assert_eq!(valid.map(|text| priority_of(text.as_bytes())), [0, 34, 191, 7]);
        for text in ["", "<", "<>", "<1", "<192>", "<999>", "<1000>", "<a>", "<+1>", " <1>", "<1>>"]
        {
            let expected = if text == "<1>>" { 1 } else { 13 };
            assert_eq!(priority_of(text.as_bytes()), expected, "{text}");
        }
    }

    #[test]
    fn ranges_count_as_syslog_does() {
        for (text, codes) in [
            ("<=warning", 0..5),
            ("< Err", 0..3),
            (">=INFO", 6..8),
            (">6", 7..8),
            ("=warn", 4..5),
            ("notice..crit", 2..6),
            ("1-3", 1..4),
            ("<emerg", 0..0),
        ] {
            assert_eq!(Severities::parse(text).unwrap().codes, codes, "{text}");
        }
        assert_eq!(Facilities::parse("local0..local7").unwrap().codes, 16..24);
        for text in ["8", "-1", "=<err", "<=", "", "..", "auth", "<1..2"] {
            assert!(Severities::parse(text).is_err(), "{text}");
        }
    }
}
