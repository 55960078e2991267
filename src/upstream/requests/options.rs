//! The keys of an upstream's `requests`.

use std::ops::Range;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::protocol::Login;
use crate::values::{ByteString, GIB, Period, Secret, Size, size_within, within};

/// How requests are carried to the servers, with `per = "request"`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestOptions {
    /// Where the id lies in the payloads of requests and replies. If unset, it is the protocol's.
    /// Without one, replies pair up with requests in order.
    pub id: Option<IdOptions>,
    /// The most shared connections to each server, across all workers. If unset, each worker has one.
    #[serde(deserialize_with = "within::<1, 1024, _, _>")]
    pub connections: Option<u32>,
    /// The most unanswered requests on one connection. If unset, it is 4096 for `redis`, for `dns` and
    /// with an `id`, and otherwise 1.
    #[serde(deserialize_with = "within::<1, 65536, _, _>")]
    pub in_flight: Option<u32>,
    /// How long a reply may take from when its request is written. A request waits at most twice as
    /// long for its turn to be written.
    pub timeout: Period,
    /// A pause after each reply, before the connection gets its next request.
    pub gap: Option<Period>,
    /// Further tries of a request that was written and got no reply. If unset, it is 2 for `dns`, and
    /// otherwise 0.
    #[serde(deserialize_with = "within::<0, 100, _, _>")]
    pub retries: Option<u32>,
    /// The payload that answers a failed request. If unset, it is the protocol's error reply, and
    /// without one a stream client is closed.
    pub on_failure: Option<ByteString>,
    /// Under heavy load, lets a worker wait about 0.1 ms to handle requests in groups, which saves CPU time.
    pub coalesce: bool,
    /// For `redis`: the user that `password` belongs to.
    pub user: Option<String>,
    /// For `redis`: logs the connections in. A client gets nothing until it has given the same.
    pub password: Option<Secret>,
}

impl Default for RequestOptions {
    fn default() -> Self {
        Self {
            id: None,
            connections: None,
            in_flight: None,
            timeout: Period::seconds(5),
            gap: None,
            retries: None,
            on_failure: None,
            coalesce: true,
            user: None,
            password: None,
        }
    }
}

impl RequestOptions {
    pub fn login(&self) -> Option<Login> {
        self.password.clone().map(|password| Login { user: self.user.clone(), password })
    }
}

/// The place of an id in a payload.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IdOptions {
    /// How many bytes come before the id.
    #[serde(default = "no_bytes", deserialize_with = "size_within::<0, GIB, _, _>")]
    pub offset: Size,
    /// The id's size in bytes.
    #[serde(deserialize_with = "size_within::<1, 64, _, _>")]
    pub length: Size,
}

fn no_bytes() -> Size {
    Size(0)
}

impl IdOptions {
    pub fn range(self) -> Range<usize> {
        self.offset.0..self.offset.0 + self.length.0
    }
}
