//! Streams with a connection each: how they end, how they are held back, and what they cost.

mod bad_frames;
mod buffer_limit;
mod connecting;
mod ends;
mod fixture;
mod flow;
mod handlers;
mod resets;
mod urgent;
