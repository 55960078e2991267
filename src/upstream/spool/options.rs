//! The keys of an upstream's `spool`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::values::{GIB, MIB, Period, Size, folder_path, size_within};

const LARGEST: usize = GIB.saturating_mul(1024);

/// A queue on disk, for the frames that no server takes in time.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SpoolOptions {
    /// The limit on the size of its files together.
    #[serde(deserialize_with = "size_within::<MIB, LARGEST, _, _>")]
    pub size: Size,
    /// Its folder. If unset, that has the upstream's name, and lies in `[runtime] state_dir`.
    #[serde(default, deserialize_with = "folder_path")]
    pub dir: Option<PathBuf>,
    /// How soon a spooled frame is safe from a crash or a power cut.
    #[serde(default = "default_sync")]
    pub sync: Period,
}

impl SpoolOptions {
    /// Roughly the largest frame that it can take.
    pub fn largest_frame(&self) -> usize {
        self.size.0 / 5 * 4
    }
}

fn default_sync() -> Period {
    Period::seconds(1)
}
