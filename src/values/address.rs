//! Where to listen, and where to connect.

use std::env::{self, VarError};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use socket2::SockAddr;

use super::text::text_value;

/// `sun_path` holds 108 bytes, one of which is a NUL.
const MAX_UNIX_NAME: usize = 107;
const MAX_HOST_NAME: usize = 253;

/// An address of any transport.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(Endpoint),
    Udp(Endpoint),
    Unix(UnixAddress),
    /// A listener inside this process.
    Local(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    /// Every interface, IPv4 and IPv6.
    Any,
    Ip(IpAddr),
    /// A name to resolve, in lower case.
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum UnixAddress {
    Path(PathBuf),
    /// A name in Linux's abstract namespace, without its `@`.
    Abstract(String),
}

impl Address {
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Local(_))
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self, Self::Tcp(_))
    }

    pub fn is_datagram(&self) -> bool {
        matches!(self, Self::Udp(_))
    }

    /// The host and port of a TCP or UDP address.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        match self {
            Self::Tcp(endpoint) | Self::Udp(endpoint) => Some(endpoint),
            Self::Unix(_) | Self::Local(_) => None,
        }
    }
}

impl Endpoint {
    /// Refuses the forms that only a listener can use.
    pub fn check_dialable(&self) -> Result<(), String> {
        match self {
            Self { host: Host::Any, port } => {
                Err(format!("a server's address needs a host, as in \"127.0.0.1:{port}\""))
            }
            Self { port: 0, .. } => Err("a server's port cannot be 0".into()),
            _ => Ok(()),
        }
    }
}

impl UnixAddress {
    pub fn to_socket_address(&self) -> std::io::Result<SockAddr> {
        match self {
            Self::Path(path) => SockAddr::unix(path),
            Self::Abstract(name) => SockAddr::unix(format!("\0{name}")),
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip()), port: address.port() }
    }
}

/// Replaces `${VAR}` and `${VAR:-default}` from the environment.
///
/// An empty variable counts as unset, because an empty host would silently bind every interface.
pub fn expand_variables(text: &str) -> Result<String, String> {
    let lookup = |name: &str| match env::var(name)? {
        value if value.is_empty() => Err(VarError::NotPresent),
        value => Ok(Some(value)),
    };
    shellexpand::env_with_context(text, lookup).map(String::from).map_err(|error| {
        let name = error.var_name;
        match error.cause {
            VarError::NotPresent => format!(
                "the environment variable `{name}` is unset or empty; \
                 set it, or give a default with `${{{name}:-default}}`"
            ),
            VarError::NotUnicode(_) => format!("the environment variable `{name}` is not UTF-8"),
        }
    })
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once(':').unwrap_or(("", text));
        match (scheme.to_ascii_lowercase().as_str(), rest.strip_prefix("//")) {
            ("unix", _) => rest.parse().map(Self::Unix),
            ("local", None) if !rest.is_empty() => Ok(Self::Local(rest.into())),
            ("local", _) => Err("a local address is written `local:NAME`".into()),
            ("tcp", Some(rest)) => rest.parse().map(Self::Tcp),
            ("udp", Some(rest)) => rest.parse().map(Self::Udp),
            ("tcp" | "udp", None) if rest.contains(':') => {
                Err(format!("write `{scheme}://{}`", rest.trim_start_matches('/')))
            }
            (_, Some(_)) => Err(format!(
                "unknown scheme `{scheme}://`; an address is `host:port`, `tcp://host:port`, \
                 `udp://host:port`, `unix:/path` or `local:NAME`"
            )),
            _ if text.starts_with('/') => Err(format!("a Unix socket is written `unix:{text}`")),
            _ => text.parse().map(Self::Tcp),
        }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((host, port)) = text.rsplit_once(':').filter(|_| !text.ends_with(']')) else {
            return Err(match text.parse::<u16>() {
                Ok(port) => format!(
                    "a port alone is not an address; write \"127.0.0.1:{port}\", \
                     or \":{port}\" to bind every interface"
                ),
                Err(_) => format!("`{text}` has no port; an address is written `host:port`"),
            });
        };
        let host = host.parse()?;
        let port = port.parse().map_err(|_| format!("`{port}` is not a port from 0 to 65535"))?;
        Ok(Self { host, port })
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self::Any);
        }
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            return match inner.parse::<Ipv6Addr>() {
                Ok(ip) => Ok(Self::Ip(ip.into())),
                Err(_) if inner.contains('%') => Err("IPv6 zones (`%`) are not supported".into()),
                Err(_) => Err(format!("`{inner}` is not an IPv6 address")),
            };
        }
        if text.contains(':') {
            return Err("too many colons; an IPv6 address goes in brackets: `[::1]:8080`".into());
        }
        if text == "*" {
            return Err("leave the host empty to bind every interface, as in \":8080\"".into());
        }
        // The resolver would read "127.1" or "010.0.0.1" as some other address.
        if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
            let ip = text.parse().map_err(|_| format!("`{text}` is not an IPv4 address"))?;
            return Ok(Self::Ip(ip));
        }
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let labels = text.strip_suffix('.').unwrap_or(text);
        if labels.len() > MAX_HOST_NAME || !labels.split('.').all(is_label) {
            return Err(format!("`{text}` is not a host name or an IP address"));
        }
        Ok(Self::Name(text.to_ascii_lowercase()))
    }
}

impl FromStr for UnixAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Other programs spell the same socket `unix:///path`.
        let text = text.strip_prefix("//").filter(|rest| rest.starts_with('/')).unwrap_or(text);
        let abstract_name = text.strip_prefix('@');
        let name = abstract_name.unwrap_or(text);
        if name.is_empty() || name.contains('\0') || text.starts_with("//") {
            return Err("a Unix socket is written `unix:/path` or `unix:@name`".into());
        }
        if name.len() > MAX_UNIX_NAME {
            return Err(format!(
                "a Unix socket's name has at most {MAX_UNIX_NAME} bytes, and this one has {}",
                name.len()
            ));
        }
        Ok(abstract_name
            .map_or_else(|| Self::Path(text.into()), |name| Self::Abstract(name.into())))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(endpoint) => endpoint.fmt(f),
            Self::Udp(endpoint) => write!(f, "udp://{endpoint}"),
            Self::Unix(address) => write!(f, "unix:{address}"),
            Self::Local(name) => write!(f, "local:{name}"),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.host {
            Host::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Any => Ok(()),
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for UnixAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Abstract(name) => write!(f, "@{name}"),
        }
    }
}

text_value!(Address, "address", "an address such as \"127.0.0.1:8080\"", |text| {
    expand_variables(text)?.parse()
});
