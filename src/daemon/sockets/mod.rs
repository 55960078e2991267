//! Listening sockets: binding them, keeping them across reloads, and taking them from systemd.

pub mod binding;
mod open;
mod reuse;
pub mod systemd;
pub mod wanted;

pub use open::Sockets;
