//! Stand-ins for the handlers that send, which say where each frame would go instead.

use std::fmt::Write;
use std::sync::Arc;

use super::upstream_ref::UpstreamRef;
use crate::engine::{CloseMode, Context, Event, FramingId, Inbound, Initializer, Message};
use crate::handlers::frames::edit::KeepsGoing;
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
            let servers = self
                .dry_run
                .as_ref()
                .map(|dry_run| describe_servers(ctx, dry_run, payload, framing));
            let destination = servers.unwrap_or(Ok(self.name.into())).unwrap_or_else(|dropped| {
                self.has_ended = matches!(self.upstream, Some((_, Per::Connection)))
                    && ctx.channel().attribute::<KeepsGoing>().is_none();
                dropped
            });
            let _ = writeln!(report, "{prefix}{destination}\t{}", payload.escape_ascii());
        }
        print(ctx, &report);
        if self.has_ended && self.is_last {
            ctx.close(CloseReason::Unencodable, CloseMode::Graceful);
        }
        ctx.fire_read(message);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        if let (Event::Active, Some((upstream, per))) = (event, &self.upstream) {
            self.dry_run = Some(upstream.dry_run(ctx, *per != Per::Connection));
        }
        handle_event(ctx, event, self.is_last);
    }
}

/// The servers that would get a frame. An error says why it would be dropped, and has been counted.
pub fn describe_servers(
    ctx: &Context<'_>,
    dry_run: &DryRun,
    payload: &[u8],
    framing: FramingId,
) -> Result<String, String> {
    dry_run.servers_for(payload, framing).map(|servers| servers.join(",")).map_err(|error| {
        ctx.count_dropped(Dropped::Unencodable, 1);
        format!("dropped ({error})")
    })
}

/// The report is the client's only reply, so it passes no framer and is paced like any other.
pub fn print(ctx: &mut Context<'_>, report: &str) {
    let id = ctx.id();
    ctx.event_loop.write_at_head(id, Message::Bytes(report.as_bytes()));
}

pub fn handle_event(ctx: &mut Context<'_>, event: Event<'_>, is_last: bool) {
    let id = ctx.id();
    match event {
        Event::ReadComplete => ctx.flush(),
        Event::WritabilityChanged => ctx.event_loop.apply_backpressure(id, id),
        Event::InputClosed if is_last => ctx.close(CloseReason::ClientClosed, CloseMode::Graceful),
        _ => {}
    }
    ctx.fire(event);
}
