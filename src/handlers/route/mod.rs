//! The `route` handler.

mod frame;
mod hello;
mod keys;
mod matching;
mod options;
mod priority;
mod switch;

pub use frame::RouteCounts;
pub use matching::{Choice, Client, Matchers, ServerName, Table};
pub(super) use options::KIND;
