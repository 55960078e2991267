//! A sender's use of its pool's spool.
//!
//! Frames that find no room, or no server, are appended to a lane, and later frames follow them there
//! until it has drained. Frames that were in memory when their server failed are older than those, and
//! are put in front. The sender that fills a lane also drains it, so a client's frames stay on one
//! connection. Without owners (see `has_owners`) a sender fills one lane, and otherwise one for each server.

mod backlog;
mod backlogs;
mod departure;
mod disk;
mod meter;
mod pace;
mod placing;
mod route;
mod spooler;
mod transfer;

pub use departure::Stage;
pub use spooler::Spooler;
