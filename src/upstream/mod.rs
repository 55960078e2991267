//! Groups of servers: balancing, health, name resolution, dialling, and sending frames and requests.

mod balancer;
mod carbon_ring;
mod connect;
mod disconnect;
mod dry_run;
mod frame_encoder;
mod gauge;
mod hashing;
mod health;
mod ketama;
mod key;
mod leftovers;
mod md5_lanes;
pub mod monitor;
mod network;
mod options;
mod pool;
mod probe;
pub mod requests;
mod ring;
mod schedule;
pub mod send;
mod server;
mod server_list;
pub mod spool;

pub use connect::dial::ConnectHandle;
pub use connect::search::{Connection, connect};
pub use dry_run::DryRun;
pub use key::{HashTag, Key};
pub use network::Network;
pub use options::{
    Balance, Failback, HealthOptions, OnDown, ProxyVersion, QueuePolicy, Ring, ServerOptions,
    Unavailable, UpstreamOptions,
};
pub use pool::Pool;
pub use server::Server;
pub use server_list::{Member, ServerProtocol};
