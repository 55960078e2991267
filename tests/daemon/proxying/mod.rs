//! The daemon as a layer-4 proxy: transports, servers, routing and admission.

mod admission;
mod balancing;
mod dns;
mod example_sni;
mod failover;
mod health;
pub mod helpers;
mod ip;
mod outages;
mod proxy_protocol;
mod routing;
mod single_writer;
mod udp;
mod udp_sessions;
mod unix;
mod via;
