//! The `socket` table of listeners and upstreams.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::address::{Address, Host, UnixAddress};
use super::duration::Timeout;
use super::number::within;
use super::size::{GIB, KIB, Size, size_within};
use super::text::text_value;

/// The range of `TCP_KEEPIDLE` on Linux.
const KEEPALIVE_SECONDS: std::ops::RangeInclusive<u64> = 1..=32_767;

/// Options of the sockets of a listener or an upstream.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SocketOptions {
    /// Sends small writes at once (`TCP_NODELAY`).
    pub nodelay: bool,
    /// How long a TCP connection is idle before the kernel probes its peer.
    #[serde(deserialize_with = "keepalive")]
    pub keepalive: Timeout,
    /// A TCP peer that has acknowledged nothing for this long, with data in flight, is dead. Unset,
    /// it is 30s on per-frame connections and off elsewhere.
    pub ack_timeout: Option<Timeout>,
    /// The kernel's receive buffer (`SO_RCVBUF`). If unset, the kernel chooses, except that a UDP
    /// listener asks for 4MiB.
    #[serde(deserialize_with = "size_within::<1, GIB, _, _>")]
    pub recv_buffer: Option<Size>,
    /// The kernel's send buffer (`SO_SNDBUF`). If unset, the kernel tunes it.
    #[serde(deserialize_with = "size_within::<1, GIB, _, _>")]
    pub send_buffer: Option<Size>,
    /// A paused sender resumes once the bytes that wait to be written fall to this.
    #[serde(deserialize_with = "size_within::<0, GIB, _, _>")]
    pub low_water: Size,
    /// The sender is paused once more bytes than this wait to be written.
    #[serde(deserialize_with = "size_within::<1, GIB, _, _>")]
    pub high_water: Size,
    /// Listeners only: how many connections may wait to be accepted.
    #[serde(deserialize_with = "within::<1, { i32::MAX as u32 }, _, _>")]
    pub backlog: u32,
    /// Listeners only: lets other processes bind the same port (`SO_REUSEPORT`).
    pub reuse_port: bool,
    /// Listeners only: a wildcard IPv6 socket accepts no IPv4 clients (`IPV6_V6ONLY`).
    pub v6_only: bool,
    /// Listeners only: the permissions of a Unix socket's file, such as "0660".
    pub mode: Option<FileMode>,
    /// Listeners only: the group, by name or number, that owns a Unix socket's file.
    pub group: Option<String>,
}

impl Default for SocketOptions {
    fn default() -> Self {
        Self {
            nodelay: true,
            keepalive: Timeout::seconds(60),
            ack_timeout: None,
            recv_buffer: None,
            send_buffer: None,
            low_water: Size(32 * KIB),
            high_water: Size(64 * KIB),
            backlog: 4096,
            reuse_port: false,
            v6_only: false,
            mode: None,
            group: None,
        }
    }
}

impl SocketOptions {
    pub const LISTENER_KEYS: [&str; 5] = ["backlog", "reuse_port", "v6_only", "mode", "group"];

    /// If `key` would have no effect on any of `addresses`, the kind of address that it needs.
    pub fn unmet_need(key: &str, addresses: &[&Address]) -> Option<&'static str> {
        let (need, meets): (_, fn(&Address) -> bool) = match key {
            "nodelay" | "keepalive" | "ack_timeout" => {
                ("a TCP address", |a| matches!(a, Address::Tcp(_)))
            }
            "recv_buffer" | "send_buffer" => {
                ("a TCP, UDP or Unix address", |a| !matches!(a, Address::Local(_)))
            }
            "low_water" | "high_water" => ("a stream address", |a| !a.is_datagram()),
            "backlog" => {
                ("a TCP or Unix address", |a| matches!(a, Address::Tcp(_) | Address::Unix(_)))
            }
            "reuse_port" => ("a TCP or UDP address", |a| a.endpoint().is_some()),
            "v6_only" => ("an address that can be IPv6", |a| {
                a.endpoint().is_some_and(|at| !matches!(at.host, Host::Ip(ip) if ip.is_ipv4()))
            }),
            "mode" | "group" => {
                ("a `unix:/path` address", |a| matches!(a, Address::Unix(UnixAddress::Path(_))))
            }
            _ => return None,
        };
        (!addresses.iter().any(|address| meets(address))).then_some(need)
    }
}

fn keepalive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timeout, D::Error> {
    match Timeout::deserialize(deserializer)? {
        Timeout(Some(idle)) if !KEEPALIVE_SECONDS.contains(&idle.as_secs()) => {
            Err(de::Error::custom("the kernel takes a keepalive from 1s to 9h 6m 7s, or \"off\""))
        }
        timeout => Ok(timeout),
    }
}

/// Permission bits, written in octal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileMode(pub u32);

impl FromStr for FileMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok();
        mode.filter(|&mode| mode <= 0o777)
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not an octal mode such as \"0660\""))
    }
}

impl fmt::Display for FileMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:04o}", self.0)
    }
}

// A bare number is refused: TOML would read 660 as decimal.
text_value!(FileMode, "mode", "an octal mode in quotes, such as \"0660\"", str::parse);
