//! `tap`: a handler that is added to a listener's channels while someone watches, and costs nothing otherwise.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};

use arc_swap::ArcSwap;

use super::operations::{TapOptions, TapStream};
use super::report::{Direction, Tapped};
use crate::engine::{
    Channel, ChannelGroup, Context, Edit, EventLoop, HandlerRole, Inbound, Initializer, Message,
    Outbound, OutboundContext, Pipeline,
};
use crate::handlers::proxy_protocol;

const NAME: &str = "tap";
const RAW_NAME: &str = "raw tap";
/// Frames that may wait for one watcher.
const QUEUE: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum View {
    Frames,
    Raw,
}

struct Watcher {
    options: TapOptions,
    frames: SyncSender<Tapped>,
    missed: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct Tap {
    watchers: ArcSwap<Vec<Arc<Watcher>>>,
}

impl Watcher {
    /// Whether the watcher's stream still exists. It holds the only other reference.
    fn is_present(&self) -> bool {
        Arc::strong_count(&self.missed) > 1
    }

    fn has(&self, view: View) -> bool {
        self.options.raw == (view == View::Raw) && self.is_present()
    }

    fn show(&self, channel: &Channel, direction: Direction, message: Message<'_>) {
        let TapOptions { raw, clients, regex } = &self.options;
        let ip = channel.peer().0.map(|peer| peer.ip());
        if !clients.is_empty() && !ip.is_some_and(|ip| clients.iter().any(|it| it.contains(ip))) {
            return;
        }
        // A read has no meaningful end, and the byte that breaks a framer may be anywhere in it. So
        // it is shown in pieces, where a frame or a datagram is cut.
        let longest = if *raw && !channel.is_datagram() { Tapped::MAX_PAYLOAD } else { usize::MAX };
        let mut pieces = message
            .parts()
            .filter(|payload| regex.as_ref().is_none_or(|regex| regex.0.is_match(payload)))
            .flat_map(|payload| {
                payload.chunks(longest).chain(payload.is_empty().then_some(payload))
            });
        let is_full = pieces.any(|piece| {
            let tapped =
                Tapped::new(channel.serial(), channel.peer().to_string(), direction, piece);
            self.frames.try_send(tapped).is_err()
        });
        // Once the queue is full, the rest of the batch is not even copied.
        if is_full {
            self.missed.fetch_add(1 + pieces.count() as u64, Relaxed);
        }
    }
}

impl Tap {
    pub fn watch(&self, options: TapOptions) -> TapStream {
        let (frames, receiver) = sync_channel(QUEUE);
        let missed = Arc::<AtomicU64>::default();
        let watcher = Arc::new(Watcher { options, frames, missed: missed.clone() });
        self.watchers.rcu(|watchers| {
            watchers
                .iter()
                .filter(|other| other.is_present())
                .chain([&watcher])
                .cloned()
                .collect::<Vec<_>>()
        });
        TapStream { frames: receiver, missed }
    }

    /// Ends every watcher's stream, because the listener has been removed.
    pub fn end(&self) {
        self.watchers.store(Arc::default());
    }

    fn is_watched(&self, view: View) -> bool {
        self.watchers.load().iter().any(|watcher| watcher.has(view))
    }

    /// Adds the tap of frames to a listener's or a route's pipeline that is being built, if anyone
    /// is watching.
    pub fn join(self: &Arc<Self>, pipeline: &mut Pipeline) {
        if let Some(edit) = self.edit_for_frames(pipeline) {
            pipeline.apply(edit);
        }
    }

    /// A listener's `handlers`, behind the raw tap if anyone is watching.
    pub fn around(self: &Arc<Self>, handlers: Initializer) -> Initializer {
        let tap = self.clone();
        Arc::new(move |pipeline| {
            handlers(pipeline);
            if let Some(edit) = tap.edit_for_raw(pipeline) {
                pipeline.apply(edit);
            }
        })
    }

    /// Adds the taps that are watched to the group's open channels.
    pub fn join_running(self: &Arc<Self>, event_loop: &mut EventLoop, group: &Arc<ChannelGroup>) {
        for id in event_loop.members(group) {
            let Some(pipeline) = event_loop.channel(id).and_then(Channel::pipeline) else {
                continue;
            };
            let edits = [self.edit_for_frames(pipeline), self.edit_for_raw(pipeline)];
            edits.into_iter().flatten().for_each(|edit| event_loop.edit(id, edit));
        }
    }

    /// Places the tap at the head, where it stays when a header is read or a route is chosen.
    fn edit_for_raw(self: &Arc<Self>, pipeline: &Pipeline) -> Option<Edit> {
        if !self.is_watched(View::Raw) || pipeline.contains(RAW_NAME) {
            return None;
        }
        let awaits_header = pipeline.contains(proxy_protocol::KIND.name);
        let inbound = RawTapping { tap: self.clone(), awaits_header };
        let mut addition = Pipeline::default();
        addition.add_duplex(RAW_NAME, inbound, Writes(self.clone(), View::Raw));
        Some(Edit::AddBefore(pipeline.names().next()?.into(), addition))
    }

    /// Places the tap after the framer, or else before the last handler. A pipeline that is not
    /// routed yet gets the tap with its route.
    fn edit_for_frames(self: &Arc<Self>, pipeline: &Pipeline) -> Option<Edit> {
        let awaits_route = pipeline.last_role() == Some(HandlerRole::Router);
        if !self.is_watched(View::Frames) || awaits_route || pipeline.contains(NAME) {
            return None;
        }
        let last = pipeline.names().next_back()?;
        let mut addition = Pipeline::default();
        addition.add_duplex(NAME, Tapping(self.clone()), Writes(self.clone(), View::Frames));
        Some(if pipeline.contains(HandlerRole::Framer) {
            Edit::AddAfter(HandlerRole::Framer.into(), addition)
        } else {
            Edit::AddBefore(last.into(), addition)
        })
    }

    fn show(&self, view: View, channel: &Channel, direction: Direction, message: Message<'_>) {
        for watcher in self.watchers.load().iter().filter(|watcher| watcher.has(view)) {
            watcher.show(channel, direction, message);
        }
    }
}

struct Tapping(Arc<Tap>);

impl Inbound for Tapping {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        if self.0.is_watched(View::Frames) {
            self.0.show(View::Frames, ctx.channel(), Direction::In, message);
        } else {
            ctx.edit(Edit::Remove(NAME.into()));
        }
        ctx.fire_read(message);
    }

    fn needs_bytes(&self) -> bool {
        self.0.is_watched(View::Frames)
    }
}

struct RawTapping {
    tap: Arc<Tap>,
    /// Whether a PROXY header has yet to say who the client is.
    awaits_header: bool,
}

impl Inbound for RawTapping {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        if !self.tap.is_watched(View::Raw) {
            // In this order, because a framer puts its input aside while an edit is pending.
            ctx.fire_read(message);
            ctx.edit(Edit::Remove(RAW_NAME.into()));
        } else if self.awaits_header {
            // The read that ends the header belongs to the client that it names. No reply can
            // overtake it, since the later handlers wait for the edit that removes the header's.
            ctx.fire_read(message);
            self.awaits_header = !ctx.is_edit_pending();
            self.tap.show(View::Raw, ctx.channel(), Direction::In, message);
        } else {
            self.tap.show(View::Raw, ctx.channel(), Direction::In, message);
            ctx.fire_read(message);
        }
    }

    fn needs_bytes(&self) -> bool {
        self.tap.is_watched(View::Raw)
    }
}

struct Writes(Arc<Tap>, View);

impl Outbound for Writes {
    fn write(&mut self, ctx: &mut OutboundContext<'_>, message: Message<'_>) {
        self.0.show(self.1, ctx.channel(), Direction::Out, message);
        ctx.write(message);
    }
}
