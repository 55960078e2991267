//! `mirror` with `per = "connection"`: a one-way copy on a connection of its own, which nothing waits for.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::replace;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::resource::{Resource, getrlimit};

use super::upstream_ref::UpstreamRef;
use crate::engine::{
    Backlog, Channel, ChannelId, CloseMode, Context, Event, EventLoop, Inbound, Initializer,
    Message,
};
use crate::stats::{CloseReason, Dropped, Stat};
use crate::upstream::send::discard_replies;
use crate::upstream::{self, ConnectHandle, Connection};

/// Copies that are still dialling or flushing after their client has ended. `max_connections` does
/// not bound them, and they must not take the descriptors that the main path needs.
static ORPHANS: AtomicUsize = AtomicUsize::new(0);

pub fn prepare(name: &'static str, upstream: Arc<UpstreamRef>) -> Initializer {
    let most_orphans =
        getrlimit(Resource::RLIMIT_NOFILE).map_or(64, |(soft, _)| soft as usize / 16);
    Arc::new(move |pipeline| {
        let copy = Copy {
            upstream: upstream.clone(),
            phase: Phase::Ended,
            channel: None,
            early: Backlog::default(),
            unsent: VecDeque::new(),
            handed_over: 0,
            held: 0,
            awaits_flush: false,
            has_client_ended: false,
            is_orphan: false,
            most_orphans,
        };
        pipeline.add(name, Source(Rc::new(RefCell::new(copy))));
    })
}

enum Phase {
    Dialling(ConnectHandle),
    Open,
    Ended,
}

/// Frames in the channel's queue, which are written once its count of bytes has reached `end`.
struct Batch {
    end: u64,
    frames: usize,
}

struct Copy {
    upstream: Arc<UpstreamRef>,
    phase: Phase,
    /// It may go on flushing after the copy has ended.
    channel: Option<ChannelId>,
    /// What came while dialling.
    early: Backlog,
    unsent: VecDeque<Batch>,
    /// What the channel's count of bytes comes to, once it has written all that it was given.
    handed_over: u64,
    /// This copy's part of what the pool holds for mirrors.
    held: usize,
    awaits_flush: bool,
    has_client_ended: bool,
    is_orphan: bool,
    most_orphans: usize,
}

impl Drop for Copy {
    fn drop(&mut self) {
        ORPHANS.fetch_sub(self.is_orphan.into(), Relaxed);
    }
}

impl Copy {
    fn send(&mut self, event_loop: &mut EventLoop, message: Message<'_>) {
        self.account(event_loop);
        let pool = &self.upstream.pool;
        pool.counters.add(Stat::FramesReceived, frames_in(message));
        // A copy that keeps up is not refused for what other copies hold. Half the buffer limit is
        // left alone, since reaching that limit would pause the main path.
        let has_room = event_loop.is_within_half_budget()
            && (self.held == 0 || pool.unassigned_bytes.load(Relaxed) < pool.capacity());
        match (&self.phase, message) {
            (Phase::Ended, _) => self.count_dropped(Dropped::NoServer, frames_in(message)),
            (_, Message::Frames(frames)) if !has_room => {
                self.count_dropped(Dropped::QueueFull, frames.len())
            }
            // A stream with a gap in it would be worse than none.
            (_, Message::Bytes(_)) if !has_room => {
                self.end(event_loop, "it fell behind");
                self.channel.iter().for_each(|&id| {
                    event_loop.close(id, CloseReason::BufferLimit, CloseMode::Immediate)
                });
            }
            (Phase::Dialling(_), _) => {
                let before = self.early.size();
                self.early.push(message);
                event_loop.charge(before, self.early.size());
            }
            (Phase::Open, _) => self.write(event_loop, message),
        }
    }

    fn write(&mut self, event_loop: &mut EventLoop, message: Message<'_>) {
        let frames = frames_in(message);
        let open = |id| Some((id, event_loop.channel(id).filter(|c| c.accepts_writes())?.totals()));
        let Some((id, before)) = self.channel.and_then(open) else {
            return self.count_dropped(Dropped::NoServer, frames);
        };
        event_loop.write(id, message);
        event_loop.flush(id);
        let Some(channel) = event_loop.channel(id) else { return };
        // Nothing says which datagrams of a queue have gone.
        let queued = if channel.is_datagram() { 0 } else { channel.queued() };
        self.handed_over = channel.totals().bytes_out + queued as u64;
        if frames == 0 {
            return;
        }
        let mut taken = frames;
        if channel.close_reason() == Some(CloseReason::Unencodable) {
            taken = (channel.totals().frames_out - before.frames_out) as usize;
            self.count_dropped(Dropped::Unencodable, 1);
            self.count_dropped(Dropped::NoServer, frames.saturating_sub(taken + 1));
        }
        self.unsent.push_back(Batch { end: self.handed_over, frames: taken });
    }

    fn count_dropped(&self, reason: Dropped, frames: usize) {
        if frames > 0 {
            self.upstream.pool.counters.add(reason, frames);
            tracing::warn!(mirror = self.upstream.pool.name, frames, %reason, "frames dropped");
        }
    }

    fn count_written(&mut self, channel: &Channel) {
        while let Some(batch) =
            self.unsent.pop_front_if(|batch| batch.end <= channel.totals().bytes_out)
        {
            self.upstream.pool.counters.add(Stat::FramesWritten, batch.frames);
        }
    }

    fn account(&mut self, event_loop: &EventLoop) {
        let channel = self.channel.and_then(|id| event_loop.channel(id));
        channel.inspect(|channel| self.count_written(channel));
        let held = self.early.size()
            + channel.map_or(0, Channel::queued)
            + self.unsent.len() * size_of::<Batch>();
        if held != self.held {
            self.upstream.pool.unassigned_bytes.fetch_add(held.wrapping_sub(self.held), Relaxed);
            self.held = held;
        }
    }

    fn take_early(&mut self, event_loop: &mut EventLoop) -> Backlog {
        event_loop.charge(self.early.size(), 0);
        std::mem::take(&mut self.early)
    }

    fn end(&mut self, event_loop: &mut EventLoop, why: &str) {
        match replace(&mut self.phase, Phase::Ended) {
            Phase::Dialling(handle) => handle.cancel(event_loop),
            Phase::Open => {}
            Phase::Ended => return,
        }
        let early = self.take_early(event_loop);
        self.count_dropped(Dropped::NoServer, early.messages().map(frames_in).sum());
        self.count_end(why);
        self.account(event_loop);
    }

    fn count_end(&self, why: &str) {
        self.upstream.pool.counters.add(Stat::MirrorsEnded, 1);
        tracing::warn!(mirror = self.upstream.pool.name, "a mirror's copy has ended: {why}");
    }

    fn closed(&mut self, event_loop: &mut EventLoop, channel: &Channel) {
        let lost = self.handed_over.saturating_sub(channel.totals().bytes_out);
        if lost > 0 {
            self.end(event_loop, &format!("it closed with {lost} bytes unsent"));
        }
        self.count_written(channel);
        let unsent = self.unsent.drain(..).map(|batch| batch.frames).sum();
        self.count_dropped(Dropped::Closed, unsent);
        self.account(event_loop);
    }

    fn pass_end_on(&self, event_loop: &mut EventLoop) {
        if let (Phase::Open, Some(channel), true) =
            (&self.phase, self.channel, self.has_client_ended)
        {
            event_loop.close(channel, CloseReason::ClientClosed, CloseMode::Graceful);
        }
    }
}

fn frames_in(message: Message<'_>) -> usize {
    if let Message::Frames(frames) = message { frames.len() } else { 0 }
}

/// Brings the counts up to date, now and again when the queue has emptied.
fn follow(event_loop: &mut EventLoop, shared: &Rc<RefCell<Copy>>) {
    let copy = &mut *shared.borrow_mut();
    copy.account(event_loop);
    if let Some(channel) = copy.channel.filter(|_| copy.held > 0 && !copy.awaits_flush) {
        copy.awaits_flush = true;
        let shared = shared.clone();
        event_loop.on_flushed(channel, move |event_loop, is_flushed| {
            shared.borrow_mut().awaits_flush = false;
            if is_flushed {
                follow(event_loop, &shared);
            }
        });
    }
}

fn connected(event_loop: &mut EventLoop, shared: Rc<RefCell<Copy>>, connection: &Connection) {
    let (upstream, channel) = (shared.borrow().upstream.clone(), connection.id());
    shared.borrow_mut().channel = Some(channel);
    let mut pipeline = connection.pipeline(&upstream.inherited);
    discard_replies(&mut pipeline, &upstream.pool);
    pipeline.add("copy", Sink(shared.clone()));
    connection.start_with(event_loop, pipeline);
    // The handlers go when closing begins, and what is queued counts until it has ended.
    let lingering = shared.clone();
    event_loop.on_closed(channel, move |event_loop, channel| {
        lingering.borrow_mut().closed(event_loop, channel)
    });
    // Deferred, so that it runs once the handlers are in place.
    event_loop.defer(move |event_loop| {
        let mut copy = shared.borrow_mut();
        if let Phase::Dialling(_) = copy.phase {
            copy.phase = Phase::Open;
            let early = copy.take_early(event_loop);
            early.messages().for_each(|message| copy.write(event_loop, message));
            copy.pass_end_on(event_loop);
        }
        drop(copy);
        follow(event_loop, &shared);
    });
}

/// In the client's pipeline.
struct Source(Rc<RefCell<Copy>>);

impl Inbound for Source {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        self.0.borrow_mut().send(ctx.event_loop, message);
        follow(ctx.event_loop, &self.0);
        ctx.fire_read(message);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let id = ctx.id();
        match event {
            Event::Active => {
                let (shared, copy) = (self.0.clone(), &mut *self.0.borrow_mut());
                if ORPHANS.load(Relaxed) >= copy.most_orphans {
                    copy.count_end("too many earlier copies are unfinished");
                    return ctx.fire(event);
                }
                let handle = upstream::connect(
                    ctx.event_loop,
                    &copy.upstream.pool,
                    id,
                    |event_loop, outcome| match outcome {
                        Ok(connection) => connected(event_loop, shared, &connection),
                        Err(error) => shared.borrow_mut().end(event_loop, &error.to_string()),
                    },
                );
                copy.phase = Phase::Dialling(handle);
            }
            Event::InputClosed | Event::Inactive(_) => {
                let copy = &mut *self.0.borrow_mut();
                copy.has_client_ended = true;
                copy.pass_end_on(ctx.event_loop);
                if matches!(event, Event::Inactive(_)) && !replace(&mut copy.is_orphan, true) {
                    ORPHANS.fetch_add(1, Relaxed);
                }
            }
            _ => {}
        }
        ctx.fire(event);
    }

    fn needs_bytes(&self) -> bool {
        !matches!(self.0.borrow().phase, Phase::Ended)
    }
}

/// In the mirror server's pipeline.
struct Sink(Rc<RefCell<Copy>>);

impl Inbound for Sink {
    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let copy = &mut *self.0.borrow_mut();
        match event {
            Event::WritabilityChanged => copy.account(ctx.event_loop),
            Event::Inactive(reason) if !copy.has_client_ended => {
                copy.end(ctx.event_loop, &reason.to_string())
            }
            _ => {}
        }
    }
}
