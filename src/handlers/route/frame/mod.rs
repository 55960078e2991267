//! `route` with `per = "frame"`.

mod counts;
mod dispatch;
mod dry_run;
mod handler;
mod literals;
mod patterns;
mod rules;
mod spec;
#[cfg(test)]
mod tests;
mod unreachable;

pub use counts::RouteCounts;
pub(super) use spec::read;
