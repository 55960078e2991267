//! Connecting to servers: name resolution, dialling, tunnels and PROXY headers.

mod choice;
pub mod dial;
pub mod proxy_header;
pub mod resolve;
pub mod search;
mod tunnel;
mod waiting;
