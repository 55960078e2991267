//! The `idle` handler.

use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::document::Report;
use crate::engine::{CloseMode, Context, Event, Inbound, Initializer, Message};
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::{Kind, Place};
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::stats::CloseReason;
use crate::values::{ByteString, Timeout};

pub const KIND: Kind = Kind::with_reader::<Idle>(
    "idle",
    r#"["line", { type = "idle", read = "5m", write = "30s", heartbeat = "PING" }, "echo"]"#,
    |node, reader| reader.validated(node, Idle::validate),
)
.places(&[Place::Listener, Place::Upstream]);

/// Closes a silent connection, or sends it heartbeats.
///
/// Time during which either side is paused by backpressure does not count as silence. No heartbeat
/// is sent while earlier output is still queued for the peer. Heartbeats do not count as progress
/// for `session_timeout` or `half_close_timeout`. Without a framer, a heartbeat can be inserted in
/// the middle of a message if its sender pauses for that long.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Idle {
    /// Closes the connection once nothing was read for this long.
    pub read: Timeout,
    /// Sends `heartbeat` whenever nothing was written for this long.
    pub write: Timeout,
    /// Closes the connection once nothing was read or written for this long. Heartbeats do not
    /// count.
    pub all: Timeout,
    /// The bytes that `write` sends. After a framer or on UDP they are sent as a frame, and
    /// otherwise unchanged.
    pub heartbeat: Option<ByteString>,
}

impl Default for Idle {
    fn default() -> Self {
        Self { read: Timeout::OFF, write: Timeout::OFF, all: Timeout::OFF, heartbeat: None }
    }
}

impl Idle {
    fn validate(&self) -> Result<(), &'static str> {
        match (self.write.0, &self.heartbeat) {
            (Some(_), None) => Err("`write` needs a `heartbeat` to send"),
            (None, Some(_)) => Err("`heartbeat` needs `write`, the silence after which it is sent"),
            (None, None) if self.read.0.or(self.all.0).is_none() => {
                Err("`idle` needs a time in `read`, `write` or `all`")
            }
            _ => Ok(()),
        }
    }
}

impl Spec for Idle {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        let Some(heartbeat) = &self.heartbeat else { return };
        let span = entry.span_of("heartbeat");
        if flow.is_unframed() && heartbeat.is_empty() {
            report.error(span, "an empty heartbeat sends nothing, unless a framer comes before it");
        } else if let Some(codec) = flow.codec.as_ref().filter(|_| !flow.is_datagram)
            && let Err(error) = codec.encode(heartbeat, &mut Vec::new())
        {
            report.error(span, format!("the framer cannot carry this heartbeat: {error}"));
        }
    }

    fn prepare(self: Arc<Self>, _context: &mut BuildContext<'_>) -> Initializer {
        Arc::new(move |pipeline| {
            pipeline.add(KIND.name, IdleTimer { options: self.clone(), timestamps: None });
        })
    }
}

/// Traffic never resets the timer. When it fires, this checks the channel's timestamps and sets it
/// again.
struct IdleTimer {
    options: Arc<Idle>,
    /// Set when the channel becomes active.
    timestamps: Option<Timestamps>,
}

struct Timestamps {
    /// When backpressure last applied. Silence before this does not count against the peer.
    last_paused: Instant,
    /// When a heartbeat was last due.
    last_heartbeat: Instant,
}

impl IdleTimer {
    fn check_deadlines(&mut self, ctx: &mut Context<'_>) {
        let Some(timestamps) = self.timestamps.as_mut().filter(|_| !ctx.channel().is_closing())
        else {
            return;
        };
        let (now, Idle { read, write, all, heartbeat }) = (ctx.now(), &*self.options);
        let channel = ctx.channel();
        let partner = channel.partner().and_then(|partner| ctx.event_loop.channel(partner));
        if partner.is_some_and(|partner| partner.is_paused()) {
            timestamps.last_paused = now;
        }
        let last_read = channel.silent_since(now).max(timestamps.last_paused);
        let written = channel.last_real_write();

        let read_due = read.0.map(|limit| last_read + limit);
        let all_due = all.0.map(|limit| last_read.max(written) + limit);
        for (due, silence) in [(read_due, "read"), (all_due, "read or written")] {
            if due.is_some_and(|due| due <= now) {
                let (on, peer) = (channel.group().name(), channel.peer());
                tracing::info!(%on, %peer, "closing an idle connection: nothing was {silence}");
                return ctx.close(CloseReason::Idle, CloseMode::GracefulBrief);
            }
        }

        let mut heartbeat_due = None;
        if let Some((period, heartbeat)) = write.0.zip(heartbeat.as_ref())
            && channel.accepts_writes()
        {
            if written.max(timestamps.last_heartbeat) + period <= now {
                timestamps.last_heartbeat = now;
                if channel.queued() == 0 && ctx.event_loop.notice_slow_reader(ctx.id()) == 0 {
                    ctx.channel_mut().discount_write(now);
                    ctx.write(Message::Bytes(heartbeat));
                    ctx.flush();
                }
            }
            heartbeat_due = Some(written.max(timestamps.last_heartbeat) + period);
        }
        if let Some(next) = [read_due, all_due, heartbeat_due].into_iter().flatten().min() {
            ctx.set_timer(next);
        }
    }
}

impl Inbound for IdleTimer {
    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let now = ctx.now();
        match (event, &mut self.timestamps) {
            (Event::Active, timestamps) => {
                *timestamps = Some(Timestamps { last_paused: now, last_heartbeat: now });
                self.check_deadlines(ctx);
            }
            // A writability change here pauses or resumes the partner channel.
            (Event::WritabilityChanged, Some(timestamps)) => timestamps.last_paused = now,
            _ => {}
        }
        ctx.fire(event);
    }

    fn timer(&mut self, ctx: &mut Context<'_>) {
        if self.options.all.0.is_some() {
            ctx.event_loop.notice_slow_reader(ctx.id());
        }
        self.check_deadlines(ctx);
    }

    fn needs_bytes(&self) -> bool {
        false
    }
}
