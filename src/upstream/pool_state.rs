//! What an operator's commands and a failover leave behind in an upstream. The state file stores these
//! types, so a change to them needs a new version of that file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Whether the operator lets a server have traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Enabled,
    Draining,
    Disabled,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Enabled => "enabled",
            Self::Draining => "draining",
            Self::Disabled => "disabled",
        }
    }
}

/// The tier that has the traffic, in terms that outlast a change of the list of servers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ActiveTier {
    pub tier: usize,
    /// Those of its servers. They count for more than `tier`, since a reload may reorder the servers.
    pub addresses: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolState {
    /// By identity, for the servers that are not enabled.
    pub servers: BTreeMap<String, Mode>,
    /// Only with `failback = "never"`.
    pub failed_over_to: Option<ActiveTier>,
}
