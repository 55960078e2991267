//! The keys of the `tls` handler, and of an upstream's `tls`.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::loader::Loaded;
use super::session::Connector;
use crate::values::{
    Host, List, Timeout, choice, expand_variables, file_path, non_empty, parse_text, text_value,
};

/// The keys whose values are paths.
pub const FILE_KEYS: [&str; 4] = ["cert", "key", "ca", "client_ca"];

/// Terminates TLS, so that the handlers after it see plaintext.
///
/// Those handlers start once the handshake has finished. It works on streams only, before any handler
/// that reads bytes. It may follow `proxy_protocol`, and may stand in a route's `pipeline`. Files
/// are in PEM, and their paths are relative to the main config file.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerOptions {
    /// The file with the certificate, followed by its intermediates.
    #[serde(default, deserialize_with = "file_path")]
    pub cert: Option<PathBuf>,
    /// The file with the private key. If unset, it is `cert`.
    #[serde(default, deserialize_with = "file_path")]
    pub key: Option<PathBuf>,
    /// More certificates. A client gets the one that has the name that it asks for, or else the first.
    #[serde(default, deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub certs: List<Pair>,
    /// If set, each client must have a certificate that one in this file has issued.
    #[serde(default, deserialize_with = "file_path")]
    pub client_ca: Option<PathBuf>,
    /// The protocols to agree on, the preferred one first. A client that offers only others is refused.
    #[serde(default, deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub alpn: List<Protocol>,
    /// The oldest version of TLS to accept.
    #[serde(default, deserialize_with = "version")]
    pub min_version: Version,
    /// How long the handshake may take.
    #[serde(default = "default_timeout")]
    pub timeout: Timeout,
}

fn default_timeout() -> Timeout {
    Timeout::seconds(10)
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct Pair {
    /// The file with the certificate, followed by its intermediates.
    #[serde(deserialize_with = "file_path")]
    pub cert: PathBuf,
    /// The file with the private key. If unset, it is `cert`.
    #[serde(default, deserialize_with = "file_path")]
    pub key: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(inline)]
pub struct ClientOptions {
    /// The file with the certificates to trust. If unset, they are the system's.
    #[serde(deserialize_with = "file_path")]
    pub ca: Option<PathBuf>,
    /// The name to ask for and to verify. If unset, it is each server's host.
    #[serde(deserialize_with = "server_name")]
    #[schemars(with = "Option<String>")]
    pub server_name: Option<Host>,
    /// The file with the client certificate, followed by its intermediates.
    #[serde(deserialize_with = "file_path")]
    pub cert: Option<PathBuf>,
    /// The file with its private key. If unset, it is `cert`.
    #[serde(deserialize_with = "file_path")]
    pub key: Option<PathBuf>,
    /// The protocols to offer.
    #[serde(deserialize_with = "non_empty::<List<_>, _, _, _>")]
    pub alpn: List<Protocol>,
    /// Accepts any certificate, so that anyone on the path can read and change the traffic.
    pub insecure: bool,
    /// The handshake finishes whatever the certificate, and `Details::distrust` gives the verdict.
    #[serde(skip)]
    pub defers_distrust: bool,
}

/// An upstream's `tls`, or a health check's: a table, `true` for the defaults, or `false`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientSetting {
    /// `None` is no TLS.
    pub options: Option<ClientOptions>,
    /// In a valid config it is set whenever `options` is.
    pub loaded: Option<Arc<Loaded<dyn Connector>>>,
}

impl<'de> Deserialize<'de> for ClientSetting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SwitchOrTable;

        impl<'de> Visitor<'de> for SwitchOrTable {
            type Value = Option<ClientOptions>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("true, false, or a table such as { ca = \"ca.pem\" }")
            }

            fn visit_bool<E: de::Error>(self, is_on: bool) -> Result<Self::Value, E> {
                Ok(is_on.then(ClientOptions::default))
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
                ClientOptions::deserialize(MapAccessDeserializer::new(table)).map(Some)
            }
        }

        Ok(Self { options: deserializer.deserialize_any(SwitchOrTable)?, loaded: None })
    }
}

impl JsonSchema for ClientSetting {
    fn schema_name() -> Cow<'static, str> {
        "Tls".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [bool::json_schema(generator), ClientOptions::json_schema(generator)] })
    }
}

fn server_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Host>, D::Error> {
    parse_text(deserializer, "a name such as \"example.com\"", |text| {
        let text = expand_variables(text)?;
        match text.parse().map(Host::Ip).or_else(|_| text.parse()) {
            Ok(Host::Any) | Err(_) => Err(format!("`{text}` is not a host name or an IP address")),
            Ok(host) => Ok(Some(host)),
        }
    })
}

/// A protocol's name in ALPN.
#[derive(Clone, Debug, PartialEq)]
pub struct Protocol(pub String);

text_value!(Protocol, "name", "a protocol such as \"h2\"", |text| {
    let is_name = |byte: u8| byte.is_ascii_graphic() && byte != b',';
    match (1..=255).contains(&text.len()) && text.bytes().all(is_name) {
        true => Ok(Protocol(text.into())),
        false => Err("a protocol is 1 to 255 bytes of ASCII; write several as a list".into()),
    }
});

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

choice! {
    #[derive(Default)]
    pub enum Version {
        /// TLS 1.2.
        #[default]
        V1_2 = "1.2",
        /// TLS 1.3.
        V1_3 = "1.3",
    }
}

/// It may also be written as a number, or as OpenSSL spells it.
fn version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Version, D::Error> {
    struct NumberOrText;

    impl Visitor<'_> for NumberOrText {
        type Value = Version;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("\"1.2\" or \"1.3\"")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Version, E> {
            let number = text.trim_start_matches(|letter| "TLSVtlsv ".contains(letter));
            number.parse().map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
        }

        fn visit_f64<E: de::Error>(self, number: f64) -> Result<Version, E> {
            self.visit_str(&format!("{number:?}"))
        }
    }

    deserializer.deserialize_any(NumberOrText)
}
