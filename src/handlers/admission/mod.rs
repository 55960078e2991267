//! Handlers that admit or refuse a client, and establish its address.

pub mod ip_filter;
pub mod limit;
pub mod networks;
pub mod preamble;
pub mod proxy_protocol;
pub mod refusal;
