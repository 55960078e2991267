//! Per-connection forwarding of streams: closing, backpressure and memory use.

mod bad_frames;
mod buffer_limit;
mod connecting;
mod ends;
mod fixture;
mod flow;
mod handlers;
mod last_replies;
mod resets;
mod urgent;
