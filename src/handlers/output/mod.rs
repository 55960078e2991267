//! Handlers that send the client's data somewhere, or end its pipeline.

mod connection_mirror;
mod datagram_limit;
pub mod discard;
mod dry_run;
pub mod echo;
pub mod forward;
pub mod frame_forward;
mod last_replies;
pub mod mirror;
mod relay;
mod upstream_ref;
