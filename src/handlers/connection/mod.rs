//! Handlers that watch or slow a whole connection.

pub mod idle;
pub mod logging;
pub mod throttle;
