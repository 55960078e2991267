//! The inside of the pipewright daemon.
//!
//! This library exists for the project's tests and benchmarks. It is internal and changes without
//! notice: the promised interface is the daemon's commands, config and metrics.

mod byte_search;
pub mod cli;
pub mod config;
pub mod daemon;
pub mod document;
pub mod engine;
pub mod framing;
pub mod handlers;
pub mod protocol;
pub mod stats;
pub mod tls;
pub mod upstream;
pub mod values;
