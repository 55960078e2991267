//! Handlers that send the client's data somewhere, or end its pipeline.

mod connection_mirror;
mod datagram_limit;
pub mod discard;
pub mod dry_run;
pub mod echo;
pub mod forward;
pub mod frame_forward;
mod last_replies;
pub mod mirror;
pub mod one_way;
mod relay;
pub mod request_forward;
pub mod upstream_ref;
