//! The results of operations that finish later: listeners on the loop, and a blocking wait off it.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use super::{Channel, ChannelId};
use crate::engine::event_loop::EventLoop;

pub(in crate::engine) type Callback<T> = Box<dyn FnOnce(&mut EventLoop, T)>;
type CloseCallback = Box<dyn FnOnce(&mut EventLoop, &Channel)>;

#[derive(Default)]
pub(in crate::engine) struct Promises {
    pub connect: Option<Callback<io::Result<ChannelId>>>,
    pub flush: Vec<Callback<bool>>,
    pub close: Vec<CloseCallback>,
}

impl EventLoop {
    /// Calls `callback` with true once the kernel has taken all that has been written so far, or
    /// with false if it never will.
    pub fn on_flushed(
        &mut self,
        id: ChannelId,
        callback: impl FnOnce(&mut EventLoop, bool) + 'static,
    ) {
        match self.channels.get_mut(id) {
            Some(channel) if channel.outbox.is_some() => {
                channel.extras().promises.flush.push(Box::new(callback))
            }
            channel => {
                let flushed = channel.is_some_and(|channel| channel.accepts_writes());
                self.defer(move |event_loop| callback(event_loop, flushed));
            }
        }
    }

    /// Calls `callback` with the channel's last state, when its socket is about to go.
    pub fn on_closed(
        &mut self,
        id: ChannelId,
        callback: impl FnOnce(&mut EventLoop, &Channel) + 'static,
    ) {
        if let Some(channel) = self.channels.get_mut(id) {
            channel.extras().promises.close.push(Box::new(callback));
        }
    }

    #[inline]
    pub(in crate::engine) fn complete_flush(&mut self, id: ChannelId, flushed: bool) {
        let Some(extras) = &mut self.channels[id].extras else { return };
        for callback in std::mem::take(&mut extras.promises.flush) {
            self.defer(move |event_loop| callback(event_loop, flushed));
        }
    }
}

/// The result of work handed to a loop, for a thread that is not one.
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
