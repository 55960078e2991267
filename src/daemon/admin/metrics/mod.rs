//! The read-only HTTP endpoint: `/metrics` and `/healthz`.

mod exposition;
mod http;

pub use http::serve;
