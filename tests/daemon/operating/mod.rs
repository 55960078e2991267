//! Operating a running daemon: reloading and inspecting it.

mod access_log;
mod commands;
mod compatibility;
mod endpoints;
mod failed_listen;
mod metrics;
mod pid_one;
mod reload;
mod reload_links;
mod reload_state;
pub mod tap;
pub mod tools;
mod watch;
