//! Passwords, which are never printed.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use subtle::ConstantTimeEq;

use super::origin::Origin;

const LONGEST: usize = 4096;
const FORMS: &str = "a string, { env = \"NAME\" } or { file = \"path\" }";

/// Written as a string, or read from the environment or a file each time the config is.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    pub fn new(bytes: &[u8]) -> Result<Self, String> {
        match bytes.len() {
            0 => Err("this password is empty".into()),
            1..=LONGEST => Ok(Self(bytes.into())),
            _ => Err(format!("a password has at most {LONGEST} bytes")),
        }
    }

    pub fn reveal(&self) -> &[u8] {
        &self.0
    }

    /// Its time does not tell how much of `guess` is right.
    pub fn matches(&self, guess: &[u8]) -> bool {
        self.0.ct_eq(guess).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    env: Option<String>,
    file: Option<String>,
}

impl Table {
    fn read(self) -> Result<Secret, String> {
        match Origin::one_of(self.env, self.file).ok_or(format!("a password is {FORMS}"))? {
            origin @ Origin::Env(_) => Secret::new(&origin.read()?),
            origin @ Origin::File(_) => Secret::new(without_editing_marks(&origin.read()?)),
        }
    }
}

/// Editors and `echo` add a byte order mark or a line ending.
fn without_editing_marks(bytes: &[u8]) -> &[u8] {
    let mut bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    while let [rest @ .., b'\r' | b'\n'] = bytes {
        bytes = rest;
    }
    bytes
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrOrigin;

        impl<'de> Visitor<'de> for TextOrOrigin {
            type Value = Secret;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(FORMS)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Secret, E> {
                Secret::new(text.as_bytes()).map_err(E::custom)
            }

            // The default messages would quote the number.
            fn visit_i64<E: de::Error>(self, _: i64) -> Result<Secret, E> {
                Err(E::custom("a password goes in quotes"))
            }

            fn visit_f64<E: de::Error>(self, _: f64) -> Result<Secret, E> {
                self.visit_i64(0)
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Secret, A::Error> {
                Table::deserialize(MapAccessDeserializer::new(table))?
                    .read()
                    .map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_any(TextOrOrigin)
    }
}

impl JsonSchema for Secret {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Secret".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "title": "secret",
            "type": ["string", "object"],
            "properties": { "env": { "type": "string" }, "file": { "type": "string" } },
            "minProperties": 1,
            "maxProperties": 1,
            "additionalProperties": false,
        })
    }
}
