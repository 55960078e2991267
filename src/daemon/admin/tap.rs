//! `tap`: a handler that is added to a listener's channels while someone watches, and costs nothing otherwise.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};

use arc_swap::ArcSwap;

use super::operations::TapStream;
use super::report::{Direction, Tapped};
use crate::engine::{
    Channel, ChannelGroup, Context, Edit, EventLoop, HandlerRole, Inbound, Message, Outbound,
    OutboundContext, Pipeline,
};

const NAME: &str = "tap";
/// Frames that may wait for one watcher.
const QUEUE: usize = 1024;

#[derive(Clone)]
struct Watcher {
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
}

impl Tap {
    pub fn watch(&self) -> TapStream {
        let (frames, receiver) = sync_channel(QUEUE);
        let missed = Arc::<AtomicU64>::default();
        let watcher = Arc::new(Watcher { frames, missed: missed.clone() });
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

    fn is_watched(&self) -> bool {
        self.watchers.load().iter().any(|watcher| watcher.is_present())
    }

    /// Adds the tap to a pipeline that is being built, if anyone is watching.
    pub fn join(self: &Arc<Self>, pipeline: &mut Pipeline) {
        if let Some(edit) = self.is_watched().then(|| self.edit_for(pipeline)).flatten() {
            pipeline.apply(edit);
        }
    }

    /// Adds the tap to the group's open channels.
    pub fn join_running(self: &Arc<Self>, event_loop: &mut EventLoop, group: &Arc<ChannelGroup>) {
        for id in event_loop.members(group) {
            if let Some(edit) = event_loop
                .channel(id)
                .and_then(Channel::pipeline)
                .and_then(|pipeline| self.edit_for(pipeline))
            {
                event_loop.edit(id, edit);
            }
        }
    }

    /// Places the tap after the framer, or else before the last handler. A pipeline that is not
    /// routed yet gets the tap with its route.
    fn edit_for(self: &Arc<Self>, pipeline: &Pipeline) -> Option<Edit> {
        if pipeline.last_role() == Some(HandlerRole::Router) || pipeline.contains(NAME) {
            return None;
        }
        let last = pipeline.names().next_back()?;
        let mut addition = Pipeline::default();
        addition.add_duplex(NAME, Tapping(self.clone()), Tapping(self.clone()));
        Some(if pipeline.contains(HandlerRole::Framer) {
            Edit::AddAfter(HandlerRole::Framer.into(), addition)
        } else {
            Edit::AddBefore(last.into(), addition)
        })
    }

    fn show(&self, channel: &Channel, direction: Direction, message: Message<'_>) {
        for watcher in self.watchers.load().iter().filter(|watcher| watcher.is_present()) {
            let tapped = |payload| {
                Tapped::new(channel.serial(), channel.peer().to_string(), direction, payload)
            };
            // Once the queue is full, the rest of the batch is not even copied.
            let shown = message
                .parts()
                .take_while(|payload| watcher.frames.try_send(tapped(payload)).is_ok())
                .count();
            let all = if let Message::Frames(frames) = message { frames.len() } else { 1 };
            watcher.missed.fetch_add((all - shown) as u64, Relaxed);
        }
    }
}

struct Tapping(Arc<Tap>);

impl Inbound for Tapping {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        if self.0.is_watched() {
            self.0.show(ctx.channel(), Direction::In, message);
        } else {
            ctx.edit(Edit::Remove(NAME.into()));
        }
        ctx.fire_read(message);
    }

    fn needs_bytes(&self) -> bool {
        self.0.is_watched()
    }
}

impl Outbound for Tapping {
    fn write(&mut self, ctx: &mut OutboundContext<'_>, message: Message<'_>) {
        self.0.show(ctx.channel(), Direction::Out, message);
        ctx.write(message);
    }
}
