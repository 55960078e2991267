//! Health checks: what is said to a server, and what its answer means.

mod dialogue;
mod exchange;
mod expect;
mod http;
mod mysql;
mod options;
mod postgres;
pub mod probe;
mod redis;
#[cfg(test)]
mod tests;

pub use dialogue::{Outcome, is_wrong_role};
pub use options::{CheckAddress, CheckProtocol, HealthOptions};
