//! Handlers that admit or refuse a client, establish its address, and terminate its TLS.

pub mod ip_filter;
pub mod limit;
pub mod networks;
pub mod preamble;
pub mod proxy_protocol;
pub mod refusal;
pub mod tls;
