//! Connecting to servers: name resolution, dialling, tunnels, PROXY headers and TLS.

mod choice;
pub mod dial;
pub mod handshake;
pub mod proxy_header;
pub mod resolve;
pub mod search;
mod tunnel;
pub mod verdict;
mod waiting;
