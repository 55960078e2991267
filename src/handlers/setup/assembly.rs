//! Turns a config's lists of handlers into the initializers that build each channel's pipeline.

use std::sync::Arc;

use super::access_log;
use super::build_context::{BuildContext, ReloadState, Transport};
use super::spec::{Entries, Entry};
use super::target::Per;
use crate::engine::{Context, Inbound, Initializer, Message};
use crate::upstream::ServerProtocol;

/// A listener's `pipeline`.
pub fn prepare_listener(
    entries: &Entries,
    context: &mut BuildContext<'_>,
    access_log: bool,
) -> Initializer {
    let counts_datagrams = context.is_datagram() && entries.codec().is_none();
    let handlers = prepare_branch(entries, context);
    if !(access_log || counts_datagrams) {
        return handlers;
    }
    Arc::new(move |pipeline| {
        if access_log {
            access_log::install(pipeline);
        }
        if counts_datagrams {
            pipeline.add("datagrams", DatagramCounter);
        }
        handlers(pipeline);
    })
}

/// Whether a pipeline sends only per frame or per request, so that a client loses nothing with its UDP
/// session.
pub fn shares_connections(entries: &Entries) -> bool {
    let per = |entry: &Entry| match entry.routes_frames() {
        true => Some(entry.spec.routes_per()),
        false => entry.spec.target().map(|(_, per)| per),
    };
    entries.last().and_then(per).is_some()
        && entries.iter().filter_map(per).all(|per| per != Per::Connection)
}

/// A listener's `accept_pipeline`.
pub fn prepare_accept(entries: &Entries, context: &mut BuildContext<'_>) -> Initializer {
    in_order(prepare_each(entries, context))
}

/// An upstream's `pipeline`.
pub fn prepare_upstream(entries: &Entries, is_datagram: bool) -> ServerProtocol {
    let transport = if is_datagram { Transport::Datagram } else { Transport::Stream };
    let mut reload_state = ReloadState::default();
    let mut context = BuildContext::new(transport, &mut reload_state);
    let handlers = in_order(prepare_each(entries, &mut context));
    ServerProtocol {
        encoder: entries.codec().map(|codec| codec as _),
        rules: entries.codec().map(|codec| codec.payload_rules()).unwrap_or_default(),
        framer: context.framer,
        handlers: Arc::new(move |pipeline, _| handlers(pipeline)),
    }
}

/// A listener's whole pipeline, or a route's. Leaves `context` unchanged.
pub fn prepare_branch(entries: &Entries, context: &mut BuildContext<'_>) -> Initializer {
    let before = (context.codec.clone(), context.inserted, context.handlers.clone());
    let framer = context.framer.clone();
    let mut steps = prepare_each(entries, context);
    ((context.codec, context.inserted, context.handlers), context.framer) = (before, framer);
    steps.push(context.finishing.clone());
    in_order(steps)
}

fn prepare_each(entries: &Entries, context: &mut BuildContext<'_>) -> Vec<Initializer> {
    let prepare = |entry: &Entry| {
        let initializer = entry.spec.clone().prepare(context);
        context.handlers.extend((!entry.is_last).then(|| entry.definition()));
        initializer
    };
    entries.iter().map(prepare).collect()
}

fn in_order(steps: Vec<Initializer>) -> Initializer {
    Arc::new(move |pipeline| steps.iter().for_each(|step| step(pipeline)))
}

/// Counts each datagram as a frame, in a pipeline with no framer.
struct DatagramCounter;

impl Inbound for DatagramCounter {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        ctx.count_frames_in(1);
        ctx.fire_read(message);
    }
}
