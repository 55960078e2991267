//! The keys of an upstream's `health`.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer};

use crate::tls::ClientSetting;
use crate::values::{
    Address, ByteString, Endpoint, Host, List, Period, Secret, choice, expand_variables, non_empty,
    parse_text, text_value, within,
};

const LONGEST_WORD: usize = 1024;

/// Checks that each server is up.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HealthOptions {
    /// The time between checks.
    pub interval: Period,
    /// How long one check may take.
    pub timeout: Period,
    /// How many good checks in a row bring a server back.
    #[serde(deserialize_with = "within::<1, 1000, _, _>")]
    pub rise: u32,
    /// How many failed checks or connects in a row eject a server.
    #[serde(deserialize_with = "within::<1, 1000, _, _>")]
    pub fall: u32,
    /// The port to check, if it is not the server's own.
    #[serde(deserialize_with = "within::<1, 65535, _, _>")]
    pub port: Option<u32>,
    /// The host to check, or a whole address, if it is not the server's own.
    pub address: Option<CheckAddress>,
    /// What a check speaks. If unset, it connects, and uses `send` and `expect`.
    pub protocol: Option<CheckProtocol>,
    /// Without a `protocol`: bytes to send once connected.
    #[serde(deserialize_with = "non_empty::<ByteString, _, _, _>")]
    pub send: Option<ByteString>,
    /// Bytes that the reply must contain, or with `http` its body.
    #[serde(deserialize_with = "non_empty::<ByteString, _, _, _>")]
    pub expect: Option<ByteString>,
    /// For `http`: the path to ask for.
    #[serde(deserialize_with = "path")]
    pub path: String,
    /// For `http`: the request's method.
    pub method: Method,
    /// For `http`: the Host header. If unset, it is the address that is checked.
    #[serde(deserialize_with = "header_value")]
    pub host: Option<String>,
    /// For `http`: the statuses that pass, such as `200`, `"2xx"` or `"200-399"`. If unset, 2xx.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub status: List<Statuses>,
    /// For `redis`, `postgres` and `mysql`: who logs in.
    #[serde(deserialize_with = "name")]
    pub user: Option<String>,
    /// For `redis`, `postgres` and `mysql`: the user's password.
    pub password: Option<Secret>,
    /// For `postgres`: the database to log in to. If unset, it is "postgres".
    #[serde(deserialize_with = "name")]
    pub database: Option<String>,
    /// For `redis` and `postgres`: the role that a server must have.
    pub role: Option<Role>,
    /// The TLS of the checks, if it is not the upstream's. `postgres` and `mysql` ask for it inside their
    /// own protocols.
    pub tls: Option<ClientSetting>,
}

impl Default for HealthOptions {
    fn default() -> Self {
        Self {
            interval: Period::seconds(2),
            timeout: Period::seconds(1),
            rise: 2,
            fall: 3,
            port: None,
            address: None,
            protocol: None,
            send: None,
            expect: None,
            path: "/".into(),
            method: Method::Get,
            host: None,
            status: List::default(),
            user: None,
            password: None,
            database: None,
            role: None,
            tls: None,
        }
    }
}

impl HealthOptions {
    /// The TLS that the check's protocol asks for, after it has begun without.
    pub fn negotiated_tls(&self) -> Option<&ClientSetting> {
        let negotiates =
            matches!(self.protocol, Some(CheckProtocol::Postgres | CheckProtocol::Mysql));
        self.tls.as_ref().filter(|tls| negotiates && tls.options.is_some())
    }

    /// Where a server is checked. `None` if that needs a host or a port, and there is none.
    pub fn address_for(&self, server: &Address, own_port: Option<u32>) -> Option<Address> {
        let (base, host) = match &self.address {
            Some(CheckAddress::Whole(address)) => (address, None),
            Some(CheckAddress::Host(host)) => (server, Some(host)),
            None => (server, None),
        };
        let port = own_port.or(self.port).and_then(|port| u16::try_from(port).ok());
        if base.endpoint().is_none() && host.is_none() && port.is_none() {
            return Some(base.clone());
        }
        let endpoint = Endpoint {
            host: host.or(base.endpoint().map(|it| &it.host))?.clone(),
            port: port.or(base.endpoint().map(|it| it.port))?,
        };
        let is_datagram = base.is_datagram() && self.protocol.is_none();
        Some(if is_datagram { Address::Udp(endpoint) } else { Address::Tcp(endpoint) })
    }
}

choice! {
    pub enum CheckProtocol {
        /// One HTTP/1.1 request.
        Http = "http",
        /// PING.
        Redis = "redis",
        /// A login to PostgreSQL.
        Postgres = "postgres",
        /// A login to MySQL or MariaDB.
        Mysql = "mysql",
    }
}

choice! {
    pub enum Method {
        Get = "get",
        Head = "head",
        Options = "options",
        Post = "post",
    }
}

choice! {
    pub enum Role {
        /// The server that takes writes.
        Primary = "primary",
        /// A server that follows another.
        Replica = "replica",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum CheckAddress {
    Host(Host),
    Whole(Address),
}

impl CheckAddress {
    fn parse(text: &str) -> Result<Self, String> {
        let text = expand_variables(text)?;
        if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Host(Host::Ip(ip)));
        }
        if !text.is_empty() && (!text.contains([':', '/']) || text.ends_with(']')) {
            return text.parse().map(Self::Host);
        }
        let address: Address = text.parse()?;
        address.endpoint().map(Endpoint::check_dialable).transpose()?;
        Ok(Self::Whole(address))
    }
}

impl fmt::Display for CheckAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host(host) => host.fmt(f),
            Self::Whole(address) => address.fmt(f),
        }
    }
}

text_value!(CheckAddress, "address", "a host, or an address with a port", CheckAddress::parse);

/// A range of HTTP statuses.
#[derive(Clone, Debug, PartialEq)]
pub struct Statuses(pub RangeInclusive<u16>);

impl Statuses {
    fn parse(text: &str) -> Option<Self> {
        let (low, high) = match text.to_ascii_lowercase().strip_suffix("xx") {
            Some(class) => (format!("{class}00"), format!("{class}99")),
            None => text
                .split_once('-')
                .map_or((text.into(), text.into()), |(low, high)| (low.into(), high.into())),
        };
        let (low, high) = (low.trim().parse().ok()?, high.trim().parse().ok()?);
        (200 <= low && low <= high && high <= 599).then_some(Self(low..=high))
    }
}

impl<'de> Deserialize<'de> for Statuses {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NumberOrText;

        impl Visitor<'_> for NumberOrText {
            type Value = Statuses;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a status from 200 to 599, or a range such as \"2xx\" or \"200-399\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Statuses, E> {
                Statuses::parse(text).ok_or(E::invalid_value(de::Unexpected::Str(text), &self))
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Statuses, E> {
                Statuses::parse(&number.to_string())
                    .ok_or(E::invalid_value(de::Unexpected::Signed(number), &self))
            }
        }

        deserializer.deserialize_any(NumberOrText)
    }
}

impl JsonSchema for Statuses {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Statuses".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "title": "status", "type": ["integer", "string"] })
    }
}

/// Text that cannot end its field in any of the protocols.
fn word(text: String, is_allowed: fn(char) -> bool, rule: &str) -> Result<String, String> {
    match (1..=LONGEST_WORD).contains(&text.len()) && text.chars().all(is_allowed) {
        true => Ok(text),
        false => Err(format!("this has 1 to {LONGEST_WORD} bytes, {rule}")),
    }
}

fn path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    parse_text(deserializer, "a path such as \"/health\"", |text| match text.starts_with('/') {
        true => word(text.into(), |it| it.is_ascii_graphic(), "all ASCII; write a space as `%20`"),
        false => Err("a path starts with `/`".into()),
    })
}

fn header_value<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    parse_text(deserializer, "a host such as \"example.com\"", |text| {
        word(expand_variables(text)?, |it| it.is_ascii_graphic(), "all ASCII, and no space")
            .map(Some)
    })
}

fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    parse_text(deserializer, "a name in quotes", |text| {
        word(text.into(), |it| !it.is_control(), "and no control character").map(Some)
    })
}
