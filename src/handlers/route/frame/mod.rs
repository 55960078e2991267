//! `route` with `per = "frame"` or `per = "request"`.

mod counts;
mod dispatch;
mod dry_run;
mod handler;
mod literals;
mod patterns;
mod requests;
mod rules;
mod spec;
#[cfg(test)]
mod tests;
mod unreachable;

pub use counts::RouteCounts;
pub(super) use spec::read;
