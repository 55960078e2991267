//! Prints each frame's routes, servers and rewritten payloads, instead of sending it.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use super::dispatch::{Decision, Table};
use crate::engine::{Context, Event, FramingId, Inbound, Initializer, Message};
use crate::handlers::frames::edit::{ClientText, Edited};
use crate::handlers::output::dry_run::{describe_servers, handle_event, print};
use crate::upstream::DryRun;

pub fn prepare(table: Arc<Table>) -> Initializer {
    Arc::new(move |pipeline| {
        let (client, dry_runs) = Default::default();
        pipeline.add("route", Reporter { table: table.clone(), client, dry_runs });
    })
}

struct Reporter {
    table: Arc<Table>,
    client: ClientText,
    /// By destination.
    dry_runs: HashMap<usize, DryRun>,
}

impl Inbound for Reporter {
    fn added(&mut self, ctx: &mut Context<'_>) {
        self.table.cap_reads(ctx);
    }

    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let (Self { table, client, dry_runs }, Message::Frames(frames)) = (self, message) else {
            return;
        };
        let mut report = String::new();
        table.dispatch(
            ctx,
            client,
            frames,
            |ctx, Decision { route, span, edited, destinations }| {
                let (payload, framing) = match edited {
                    Edited::Changed(payload) => (payload, FramingId::BARE),
                    _ => (&frames.data[span.payload()], frames.framing),
                };
                let servers = destinations.iter().map(|&at| {
                    let upstream = &table.destinations[at].upstream;
                    let dry_run = dry_runs.entry(at).or_insert_with(|| upstream.dry_run(ctx, true));
                    describe_servers(ctx, dry_run, payload, framing)
                        .unwrap_or_else(|dropped| dropped)
                });
                let servers = match edited {
                    Edited::Dropped(reason) => format!("dropped ({reason})"),
                    _ if destinations.is_empty() => "(sent already)".into(),
                    _ => servers.collect::<Vec<_>>().join(","),
                };
                let _ = writeln!(
                    report,
                    "{}\t{servers}\t{}",
                    route.unwrap_or("-"),
                    payload.escape_ascii()
                );
            },
        );
        print(ctx, &report);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        handle_event(ctx, event, true);
    }
}
