//! Stand-ins for the handlers that send, which say where each frame would go instead.

use std::fmt::Write;
use std::sync::Arc;

use super::upstream_ref::UpstreamRef;
use crate::engine::{
    CloseMode, Context, EncodeError, Event, FramingId, Inbound, Initializer, Message,
};
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::target::Per;
use crate::stats::{CloseReason, Dropped};
use crate::upstream::DryRun;

/// For `forward`, which is last, and for `mirror`.
pub fn sending(
    name: &'static str,
    upstream: Arc<UpstreamRef>,
    per: Per,
    is_last: bool,
) -> Initializer {
    Arc::new(move |pipeline| {
        pipeline.add(name, Reporter::new(name, Some((upstream.clone(), per)), is_last));
    })
}

/// For a handler that ends a pipeline with no server: the real one, or in a dry run its stand-in.
pub fn or_dry_run<H: Inbound + 'static>(
    context: &BuildContext<'_>,
    name: &'static str,
    real: fn() -> H,
) -> Initializer {
    let is_dry_run = context.is_dry_run;
    Arc::new(move |pipeline| {
        match is_dry_run {
            true => pipeline.add(name, Reporter::new(name, None, true)),
            false => pipeline.add(name, real()),
        };
    })
}

struct Reporter {
    name: &'static str,
    upstream: Option<(Arc<UpstreamRef>, Per)>,
    dry_run: Option<DryRun>,
    is_last: bool,
    /// With `per = "connection"`, a payload that cannot be encoded ends the server's connection.
    has_ended: bool,
}

impl Reporter {
    fn new(name: &'static str, upstream: Option<(Arc<UpstreamRef>, Per)>, is_last: bool) -> Self {
        Self { name, upstream, dry_run: None, is_last, has_ended: false }
    }

    fn destination(&self, payload: &[u8], framing: FramingId) -> Result<String, EncodeError> {
        match &self.dry_run {
            Some(dry_run) => Ok(dry_run.servers_for(payload, framing)?.join(",")),
            None => Ok(self.name.into()),
        }
    }
}

impl Inbound for Reporter {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let framing =
            if let Message::Frames(frames) = message { frames.framing } else { FramingId::BARE };
        let prefix = if self.is_last { String::new() } else { format!("{} ", self.name) };
        let mut report = String::new();
        for payload in message.parts() {
            if self.has_ended {
                ctx.count_dropped(Dropped::Closed, 1);
                continue;
            }
            let destination = self.destination(payload, framing).unwrap_or_else(|error| {
                ctx.count_dropped(Dropped::Unencodable, 1);
                self.has_ended = matches!(self.upstream, Some((_, Per::Connection)));
                format!("dropped ({error})")
            });
            let _ = writeln!(report, "{prefix}{destination}\t{}", payload.escape_ascii());
        }
        // The report is the client's only reply, so it passes no framer and is paced like any other.
        let id = ctx.id();
        ctx.event_loop.write_at_head(id, Message::Bytes(report.as_bytes()));
        if self.has_ended && self.is_last {
            ctx.close(CloseReason::Unencodable, CloseMode::Graceful);
        }
        ctx.fire_read(message);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let id = ctx.id();
        match (event, &self.upstream) {
            (Event::Active, Some((upstream, per))) => {
                let client = ctx.channel().peer().0.map(|peer| peer.ip());
                self.dry_run = Some(DryRun::new(
                    &upstream.pool,
                    &upstream.inherited,
                    client,
                    *per == Per::Frame,
                ));
            }
            (Event::ReadComplete, _) => ctx.flush(),
            (Event::WritabilityChanged, _) => ctx.event_loop.apply_backpressure(id, id),
            (Event::InputClosed, _) if self.is_last => {
                ctx.close(CloseReason::ClientClosed, CloseMode::Graceful)
            }
            _ => {}
        }
        ctx.fire(event);
    }
}
