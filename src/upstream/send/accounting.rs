//! Counts frames as received, written, queued or dropped. Only a spool counts any by itself.
//!
//! For each pool, received = written + queued + dropped.

use std::sync::Arc;

use super::io::Io;
use crate::stats::{Dropped, Stat};
use crate::upstream::gauge::Gauge;
use crate::upstream::pool::Pool;
use crate::upstream::server::Server;

/// Call this before the frames are counted as anything else, so that a reader of the counters never
/// sees more frames leave than came.
pub fn count_received(pool: &Pool, frames: usize) {
    if frames > 0 {
        pool.counters.add(Stat::FramesReceived, frames);
    }
}

pub fn count_written(pool: &Pool, server: &Server, frames: usize) {
    if frames > 0 {
        pool.counters.add(Stat::FramesWritten, frames);
        server.counters().add(Stat::FramesWritten, frames);
    }
}

/// Who drops frames. Each has a log line of its own, so that a flood of one cannot have the others
/// rate-limited away.
#[derive(Clone, Copy)]
pub enum DroppedBy<'a> {
    Sender,
    ClosingSender,
    ConnectionMirror,
    /// A connection to this server has ended.
    Connection(&'a Server),
    /// It has logged each frame, with the cause.
    Encoder,
}

pub fn count_dropped(pool: &Pool, by: DroppedBy<'_>, reason: Dropped, frames: usize) {
    if frames == 0 {
        return;
    }
    pool.counters.add(reason, frames);
    let name = &pool.name;
    match by {
        DroppedBy::Sender => tracing::warn!(upstream = name, frames, %reason, "frames dropped"),
        DroppedBy::ClosingSender => {
            tracing::warn!(upstream = name, frames, %reason, "queued frames dropped")
        }
        DroppedBy::ConnectionMirror => tracing::warn!(
            target: "pipewright::upstream::send::connection_copy",
            mirror = name, frames, %reason, "frames dropped"
        ),
        DroppedBy::Connection(server) => tracing::warn!(
            target: "pipewright::upstream::send::delivery",
            upstream = name, server = server.identity(), frames, %reason,
            "written frames were not acknowledged, and may be lost"
        ),
        DroppedBy::Encoder => {}
    }
}

/// What happened to one batch. The shared counters are updated once for all of it.
#[derive(Default)]
pub struct Tally {
    received: usize,
    unencodable: usize,
    queue_full: usize,
}

impl Tally {
    #[inline]
    pub fn add_received(&mut self, frames: usize) {
        self.received += frames;
    }

    pub fn add_unencodable(&mut self) {
        self.unencodable += 1;
    }

    pub fn add_queue_full(&mut self) {
        self.queue_full += 1;
    }

    pub fn queue_full(&self) -> usize {
        self.queue_full
    }

    #[inline]
    pub fn commit(self, pool: &Pool) {
        count_received(pool, self.received);
        count_dropped(pool, DroppedBy::Encoder, Dropped::Unencodable, self.unencodable);
        count_dropped(pool, DroppedBy::Sender, Dropped::QueueFull, self.queue_full);
    }
}

/// One holder's part of a gauge, and of the loop's `buffer_limit`.
pub struct Charge {
    gauge: Arc<Gauge>,
    /// Bytes and frames.
    queued: (usize, usize),
    memory: usize,
}

impl Charge {
    pub fn new(gauge: &Arc<Gauge>) -> Self {
        Self { gauge: gauge.clone(), queued: (0, 0), memory: 0 }
    }

    pub fn gauge(&self) -> &Gauge {
        &self.gauge
    }

    /// `memory` is less than `bytes` if a channel holds some of them, since it charges those itself.
    #[inline]
    pub fn update(&mut self, io: &mut impl Io, bytes: usize, frames: usize, memory: usize) {
        if self.queued != (bytes, frames) {
            self.gauge.replace(self.queued, (bytes, frames));
            self.queued = (bytes, frames);
        }
        if self.memory != memory {
            io.charge(self.memory, memory);
            self.memory = memory;
        }
    }
}
