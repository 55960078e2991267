//! Event loops, channels and pipelines: Netty's model on mio.
//!
//! Handlers run only from the top of a loop's stack. Whatever one of them causes for another
//! (a change of writability, a promise's result, a pipeline edit, a close) waits in the loop's
//! deferred queue until the stack has unwound.

mod addresses;
mod attributes;
mod backlog;
mod bootstrap;
mod budget;
pub mod buffer_pool;
mod buffers;
mod channel;
mod channel_group;
mod channel_table;
mod closing;
mod context;
mod dispatch;
mod driver;
mod embedded;
mod event_loop;
mod executor;
mod flow;
mod group;
mod message;
mod pacing;
mod pipeline;
mod promise;
mod server_bootstrap;
mod supervision;
#[cfg(test)]
mod tests;
mod timers;
mod transport;

pub use addresses::{Addresses, Peer};
pub use attributes::Attributes;
pub use backlog::Backlog;
pub use bootstrap::{Bootstrap, Remote, StreamOptions};
pub use budget::Budget;
pub use channel::{Channel, ChannelId, Role, Totals};
pub use channel_group::{ChannelGroup, Profile};
pub use closing::CloseMode;
pub use context::{Context, OutboundContext};
pub use driver::LoopDriver;
pub use embedded::EmbeddedChannel;
pub use event_loop::{EventLoop, LoopSettings, TurnEnd};
pub use executor::BlockingPool;
pub use flow::Pause;
pub use group::{EventLoopGroup, LoopHandle};
pub use message::{EncodeError, Encoder, Frames, FramingId, Message, Span};
pub use pacing::TokenBucket;
pub use pipeline::{Edit, Event, HandlerRole, Inbound, Initializer, Outbound, Pipeline, Selector};
pub use promise::Pending;
pub use server_bootstrap::{Accepted, Bound, ServerBootstrap};
pub use timers::{Repeat, TimerId};
pub use transport::{LocalPort, MAX_DATAGRAM, bridge_stdio, kernel_drops, release_free_memory};
