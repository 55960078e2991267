//! The results of operations that finish later: callbacks on the loop, and a blocking wait for
//! other threads.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use super::{Channel, ChannelId};
use crate::engine::event_loop::EventLoop;
use crate::engine::loop_core::LoopCore;
use crate::engine::pipeline::dispatch::run_task;

pub(in crate::engine) type Callback<T> = Box<dyn FnOnce(&mut EventLoop, T)>;
type CloseCallback = Box<dyn FnOnce(&mut EventLoop, &Channel)>;

#[derive(Default)]
pub(in crate::engine) struct Promises {
    pub connect: Option<Callback<io::Result<ChannelId>>>,
    pub flush: Vec<Callback<bool>>,
    pub close: Vec<CloseCallback>,
}

impl Promises {
    /// Defers the callbacks that wait for the queued output.
    #[inline]
    pub fn complete_flush(&mut self, core: &mut LoopCore, flushed: bool) {
        for callback in std::mem::take(&mut self.flush) {
            core.defer(move |event_loop| callback(event_loop, flushed));
        }
    }

    /// Runs the callbacks of a channel that has left the loop. An unfinished connect fails.
    pub fn complete_close(self, event_loop: &mut EventLoop, channel: &Channel) {
        if let Some(callback) = self.connect {
            let cancelled = io::Error::new(io::ErrorKind::Interrupted, "the connect was cancelled");
            run_task(event_loop, |event_loop| callback(event_loop, Err(cancelled)));
        }
        for callback in self.close {
            run_task(event_loop, |event_loop| callback(event_loop, channel));
        }
    }
}

/// The result of a task, for a thread that is not a loop to wait for.
#[must_use]
pub struct Pending<T>(Receiver<T>);

impl<T> Pending<T> {
    pub(in crate::engine) fn new() -> (SyncSender<T>, Self) {
        let (promise, result) = sync_channel(1);
        (promise, Self(result))
    }

    pub fn wait(self, timeout: Duration) -> io::Result<T> {
        self.0
            .recv_timeout(timeout)
            .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "an event loop did not answer"))
    }
}
