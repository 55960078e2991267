//! The control socket, through which the commands talk to a running daemon.

mod client;
mod location;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

pub use client::{Client, Error, Tap};
pub use location::{locate, runtime_socket};
pub use protocol::{Request, TapEvent, parse_request};
pub use server::serve;
