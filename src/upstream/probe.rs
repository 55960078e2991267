//! One check of one server: connect, and if the config says so, send and expect.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::connect::dial::{ConnectHandle, Dial};
use super::options::HealthOptions;
use super::pool::Pool;
use super::server_list::ServerList;
use crate::engine::{
    Bootstrap, ChannelId, CloseMode, Context, Event, EventLoop, Inbound, Message, Pipeline,
    Profile, StreamOptions, TimerId,
};
use crate::stats::CloseReason;
use crate::values::ByteString;

/// With more addresses than this, a check that runs out of time leaves the others to the next one.
const MOST_ADDRESSES: usize = 4;

type Callback = Box<dyn FnOnce(&mut EventLoop, io::Result<()>)>;

/// One check under way. The first outcome ends it.
struct Check {
    callback: Cell<Option<Callback>>,
    handle: ConnectHandle,
    channel: Cell<Option<ChannelId>>,
    deadline: Cell<Option<TimerId>>,
}

impl Check {
    fn finish(&self, event_loop: &mut EventLoop, outcome: io::Result<()>) {
        let Some(callback) = self.callback.take() else { return };
        self.handle.cancel(event_loop);
        if let Some(deadline) = self.deadline.get() {
            event_loop.cancel(deadline);
        }
        if let Some(channel) = self.channel.get() {
            event_loop.close(channel, CloseReason::Finished, CloseMode::Graceful);
        }
        event_loop.defer(|event_loop| callback(event_loop, outcome));
    }
}

pub fn probe(
    event_loop: &mut EventLoop,
    pool: &Arc<Pool>,
    server_list: &Arc<ServerList>,
    member: usize,
    timeout: Duration,
    callback: impl FnOnce(&mut EventLoop, io::Result<()>) + 'static,
) {
    let handle = ConnectHandle::default();
    let check = Rc::new(Check {
        callback: Cell::new(Some(Box::new(callback))),
        handle: handle.clone(),
        channel: Cell::new(None),
        deadline: Cell::new(None),
    });
    let late = check.clone();
    check.deadline.set(Some(event_loop.schedule(timeout, move |event_loop| {
        let error = late.handle.shortage().unwrap_or_else(|| io::ErrorKind::TimedOut.into());
        late.finish(event_loop, Err(error));
    })));

    // Each of a name's addresses gets its share of the time, so that a dark one cannot use it all.
    let addresses =
        server_list.members[member].name.as_ref().map_or(1, |name| name.addresses().len());
    let bootstrap = Some(
        Bootstrap::new(Profile::standalone("health check"))
            .options(StreamOptions::from(&server_list.options.socket))
            .connect_timeout(
                (addresses > 1).then(|| timeout / addresses.min(MOST_ADDRESSES) as u32),
            ),
    );
    let HealthOptions { send, expect, .. } = server_list.options.health.clone().unwrap_or_default();
    Dial {
        pool: pool.clone(),
        server_list: server_list.clone(),
        member,
        bootstrap,
        client: None,
        is_stream_to_udp: false,
        handle,
    }
    .start(event_loop, move |event_loop, outcome| match outcome {
        Ok(dialled) => {
            check.channel.set(Some(dialled.id));
            let mut pipeline = Pipeline::default();
            pipeline.add("health", Prober { check, send, expect, window: Vec::new() });
            dialled.start(event_loop, pipeline);
        }
        Err(error) => check.finish(event_loop, Err(error)),
    });
}

struct Prober {
    check: Rc<Check>,
    send: Option<ByteString>,
    expect: Option<ByteString>,
    /// The end of the reply so far, which may be the start of what is expected.
    window: Vec<u8>,
}

impl Inbound for Prober {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let Some(expect) = &self.expect else { return };
        message.parts().for_each(|part| self.window.extend_from_slice(part));
        if memchr::memmem::find(&self.window, expect).is_some() {
            self.check.finish(ctx.event_loop, Ok(()));
        }
        self.window.drain(..self.window.len().saturating_sub(expect.len()));
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let outcome = match event {
            Event::Active => {
                ctx.channel_mut().mark_expendable();
                if let Some(send) = &self.send {
                    ctx.write(Message::Bytes(send));
                    ctx.flush();
                }
                if self.expect.is_some() {
                    return;
                }
                Ok(())
            }
            Event::Error(error) => Err(error.kind().into()),
            Event::InputClosed | Event::Inactive(_) => {
                Err(io::Error::other("closed without the expected reply"))
            }
            _ => return,
        };
        self.check.finish(ctx.event_loop, outcome);
    }
}
