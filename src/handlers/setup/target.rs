//! The `to` and `per` options.

use std::fmt;

use crate::upstream::ServerOptions;
use crate::values::{choice, expand_variables, text_value};

/// Where `forward`, `mirror` or a route sends to.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// One server, with the defaults of an upstream.
    Address(ServerOptions),
    /// The name of an upstream, which a plan is known to have.
    Upstream(String),
}

impl Target {
    fn parse(text: &str) -> Result<Self, String> {
        // Variables expand only in addresses, so text with a `$` is an address.
        match text.contains([':', '$']) {
            true => ServerOptions::parse(&expand_variables(text)?).map(Self::Address),
            false => Ok(Self::Upstream(text.into())),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(server) => f.write_str(server.identity()),
            Self::Upstream(name) => f.write_str(name),
        }
    }
}

text_value!(Target, "address or upstream", "an address or an upstream's name", Target::parse);

choice! {
    #[derive(Default)]
    pub enum Per {
        /// Each client gets a connection of its own.
        #[default]
        Connection = "connection",
        /// Whole frames are balanced over persistent connections, and replies are dropped.
        Frame = "frame",
        /// Each frame is a request. It is balanced over shared connections, and its reply comes back.
        Request = "request",
    }
}
