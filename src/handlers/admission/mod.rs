//! Handlers that decide whether a client gets in, and who it is.

pub mod ip_filter;
pub mod limit;
pub mod networks;
pub mod preamble;
pub mod proxy_protocol;
pub mod refusal;
