//! How long a relayed client waits for replies, when its server may never say that it has finished.

use std::time::{Duration, Instant};

use crate::engine::{Channel, CloseMode, Context};
use crate::stats::CloseReason;

/// A UDP server never says that it has finished. After the client has, this much silence says it.
const DATAGRAM_SILENCE: Duration = Duration::from_secs(2);
/// The same for a stream server that does not close after a client's bad frame.
const STREAM_SILENCE: Duration = Duration::from_secs(5);
/// A server that keeps talking must not keep a client open whose input is being discarded.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The attribute of a client whose input has ended at a bad frame.
#[derive(Clone, Copy)]
pub struct Failure {
    pub reason: CloseReason,
    pub at: Instant,
}

impl Failure {
    pub fn of(client: &Channel) -> Option<Self> {
        client.attribute().copied()
    }
}

/// Sets the client's timer, once its input has ended, if the end of `server` cannot be relied on.
pub fn start_waiting(ctx: &mut Context<'_>, is_datagram_server: bool) {
    if is_datagram_server {
        ctx.set_timer(ctx.now() + DATAGRAM_SILENCE);
    } else if Failure::of(ctx.channel()).is_some() {
        ctx.set_timer(ctx.now() + STREAM_SILENCE);
    }
}

/// For the client's timer: closes the client, or sets the timer again.
pub fn close_if_silent(ctx: &mut Context<'_>) {
    let (now, failure) = (ctx.now(), Failure::of(ctx.channel()));
    let server = ctx.channel().partner();
    // A server that is still reading the earlier frames has not had the chance to answer them.
    server.inspect(|&server| _ = ctx.event_loop.notice_slow_reader(server));
    let deadline = server.and_then(|server| ctx.event_loop.channel(server)).map(|server| {
        let silence_ends = match server.is_datagram() {
            true => server.silent_since(now) + DATAGRAM_SILENCE,
            false => server.silent_since(now).max(server.last_real_write()) + STREAM_SILENCE,
        };
        failure.map_or(silence_ends, |failure| silence_ends.min(failure.at + LONGEST_WAIT))
    });
    match deadline {
        Some(deadline) if deadline > now => ctx.set_timer(deadline),
        _ => {
            let reason = failure.map_or(CloseReason::ClientClosed, |failure| failure.reason);
            ctx.close(reason, CloseMode::Graceful);
        }
    }
}
