//! Serde over a [`Node`].
//!
//! The `toml` crate has a deserializer too, but its errors are only text, in Rust's terms. The
//! errors here keep what a report needs: which value failed, and which keys would have been valid.

use std::collections::HashSet;
use std::fmt;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeSeed, Expected, IgnoredAny, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use toml::de::DeValue;

use super::node::{Node, NodeId, Span};

/// For `deserialize_with`: accepts anything and leaves the field at its default, for a key whose
/// [`Node`] the caller reads afterwards.
pub fn read_later<'de, D: Deserializer<'de>, T: Default>(deserializer: D) -> Result<T, D::Error> {
    IgnoredAny::deserialize(deserializer).map(|_| T::default())
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("{0}")]
    Invalid(String),
    #[error("unknown key `{key}`")]
    UnknownKey { key: String, valid: &'static [&'static str] },
    #[error("the key `{0}` is missing")]
    MissingKey(&'static str),
}

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub(super) struct Error {
    pub problem: Problem,
    /// Set when the error propagates out of the value that caused it.
    pub span: Option<Span>,
    /// The value that failed, then its ancestors, without the root.
    pub path: Vec<NodeId>,
}

impl Error {
    fn with_parent(mut self, node: Node, span: Span) -> Self {
        self.span.get_or_insert(span);
        self.path.push(node.id());
        self
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { problem, span: None, path: Vec::new() }
    }
}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Problem::Invalid(message.to_string()).into()
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(value) => format!("`{value}`"),
            Unexpected::Signed(number) => format!("the number {number}"),
            Unexpected::Unsigned(number) => format!("the number {number}"),
            Unexpected::Float(number) => format!("the number {number:?}"),
            Unexpected::Str(text) => format!("the string \"{text}\""),
            Unexpected::Seq => "a list".into(),
            Unexpected::Map => "a table".into(),
            other => other.to_string(),
        };
        Self::custom(format!("expected {expected}, found {found}"))
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_field(key: &str, valid: &'static [&'static str]) -> Self {
        Problem::UnknownKey { key: key.into(), valid }.into()
    }

    fn missing_field(key: &'static str) -> Self {
        Problem::MissingKey(key).into()
    }
}

/// Presents `node` as if the values in `hidden` had not been written.
#[derive(Clone, Copy)]
pub(super) struct NodeDeserializer<'a, 'h> {
    pub node: Node<'a>,
    pub hidden: &'h HashSet<NodeId>,
}

impl<'a> NodeDeserializer<'a, '_> {
    /// Visits the value if it `fits`, so that a mismatch is worded for TOML rather than Rust.
    fn only_if<V: Visitor<'a>>(
        self,
        fits: bool,
        what: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        struct Refuse<'w, T>(&'w str, std::marker::PhantomData<T>);

        impl<T> Visitor<'_> for Refuse<'_, T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.0)
            }
        }

        match fits {
            true => self.deserialize_any(visitor),
            false => self.deserialize_any(Refuse(what, std::marker::PhantomData)),
        }
    }

    fn child<S: DeserializeSeed<'a>>(self, node: Node<'a>, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(Self { node, ..self })
            .map_err(|error| error.with_parent(node, node.span()))
    }
}

macro_rules! whole_numbers {
    ($($method:ident: $type:ty),+) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
            let Some(number) = self.node.value().as_integer() else {
                return self.only_if(false, "a whole number", visitor);
            };
            let (min, max) = (<$type>::MIN, <$type>::MAX);
            let fits = <$type>::from_str_radix(number.as_str(), number.radix()).is_ok();
            self.only_if(fits, &format!("a number from {min} to {max}"), visitor)
        }
    )+};
}

impl<'a> Deserializer<'a> for NodeDeserializer<'a, '_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let out_of_range = || <Error as de::Error>::custom("this number is out of range");
        let is_shown = |node: &Node| !self.hidden.contains(&node.id());
        match self.node.value() {
            DeValue::String(text) => visitor.visit_borrowed_str(text),
            DeValue::Boolean(value) => visitor.visit_bool(*value),
            DeValue::Integer(number) => {
                let number = i64::from_str_radix(number.as_str(), number.radix());
                visitor.visit_i64(number.map_err(|_| out_of_range())?)
            }
            DeValue::Float(number) => {
                visitor.visit_f64(number.as_str().parse().map_err(|_| out_of_range())?)
            }
            DeValue::Datetime(_) => {
                Err(de::Error::invalid_type(Unexpected::Other("a date or time"), &visitor))
            }
            DeValue::Array(_) => {
                let rest = self.node.items().into_iter().filter(is_shown);
                visitor.visit_seq(Items { array: self, rest })
            }
            DeValue::Table(_) => {
                let rest = self.node.entries().into_iter().filter(|(_, node)| is_shown(node));
                visitor.visit_map(Entries { table: self, rest, value: self.node })
            }
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.only_if(self.node.is_table(), "a table", visitor)
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.only_if(self.node.value().is_bool(), "`true` or `false`, without quotes", visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    whole_numbers! {
        deserialize_u8: u8, deserialize_u16: u16, deserialize_u32: u32, deserialize_u64: u64,
        deserialize_i8: i8, deserialize_i16: i16, deserialize_i32: i32, deserialize_i64: i64
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>>
        f32 f64 char str string bytes byte_buf unit unit_struct seq tuple tuple_struct enum identifier
    }
}

struct Items<'a, 'h, I> {
    array: NodeDeserializer<'a, 'h>,
    rest: I,
}

impl<'a, I: Iterator<Item = Node<'a>>> de::SeqAccess<'a> for Items<'a, '_, I> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.rest.next().map(|item| self.array.child(item, seed)).transpose()
    }
}

struct Entries<'a, 'h, I> {
    table: NodeDeserializer<'a, 'h>,
    rest: I,
    /// The value of the key that was returned last.
    value: Node<'a>,
}

impl<'a, I: Iterator<Item = (&'a str, Node<'a>)>> de::MapAccess<'a> for Entries<'a, '_, I> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.value = value;
        let key = seed.deserialize(BorrowedStrDeserializer::<Error>::new(key));
        key.map(Some).map_err(|error| error.with_parent(value, value.key_span()))
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.table.child(self.value, seed)
    }
}
