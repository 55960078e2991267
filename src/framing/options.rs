//! The options that all framers share.

use std::sync::Arc;

use super::codec::Codec;
use super::rules::Rules;
use crate::engine::FramingId;
use crate::values::{GIB, MIB, Size, Timeout, choice};

/// Keeps every buffer within the 32 bits of a span.
const LARGEST_MAX_FRAME: usize = GIB;

pub trait FramerOptions {
    /// Each call creates a framer with a new `FramingId`. To inherit a framer, share the result.
    fn build(&self) -> Result<Arc<dyn Codec>, String>;
}

choice! {
    #[derive(Default)]
    pub enum OnOversize {
        #[default]
        Close = "close",
        Skip = "skip",
    }
}

choice! {
    #[derive(Default)]
    pub enum OnCorrupt {
        #[default]
        Close = "close",
        Skip = "skip",
    }
}

pub fn default_max_frame() -> Size {
    Size(MIB)
}

pub fn default_frame_timeout() -> Timeout {
    Timeout::seconds(60)
}

pub fn rules(max_frame: Size, on_oversize: OnOversize, timeout: Timeout) -> Result<Rules, String> {
    if !(1..=LARGEST_MAX_FRAME).contains(&max_frame.0) {
        return Err("`max_frame` must be between 1 byte and 1GiB".into());
    }
    Ok(Rules {
        id: FramingId::unique(),
        max_frame: max_frame.0,
        skip_oversize: on_oversize == OnOversize::Skip,
        skip_corrupt: false,
        frame_timeout: timeout.0,
        flush_partial: false,
    })
}

/// Declares a framer's options, followed by the shared ones. Serde's `flatten` would do the same,
/// but lose the positions that config errors point to.
macro_rules! framer_options {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($fields)*
            /// The longest payload that is read or written. At most 1GiB.
            #[serde(default = "super::options::default_max_frame")]
            pub max_frame: $crate::values::Size,
            /// What to do with a longer frame: `close` the connection, or `skip` the frame and
            /// resume after it.
            #[serde(default)]
            pub on_oversize: super::options::OnOversize,
            /// Closes a connection that sends nothing for this long in the middle of a frame. Time
            /// spent paused does not count.
            #[serde(default = "super::options::default_frame_timeout")]
            pub frame_timeout: $crate::values::Timeout,
        }

        impl $name {
            fn rules(&self) -> Result<super::rules::Rules, String> {
                super::options::rules(self.max_frame, self.on_oversize, self.frame_timeout)
            }
        }
    };
}

pub(super) use framer_options;
