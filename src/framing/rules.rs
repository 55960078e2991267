//! The settings that every framer has.

use std::time::Duration;

use crate::engine::FramingId;

pub struct Rules {
    pub id: FramingId,
    /// In bytes of payload, inclusive.
    pub max_frame: usize,
    pub skip_oversize: bool,
    /// Whether decoding resumes at the next frame after stray bytes.
    pub skip_corrupt: bool,
    pub frame_timeout: Option<Duration>,
    /// Whether a frame that is unfinished at the end of a stream is passed on.
    pub flush_partial: bool,
}
