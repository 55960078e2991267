//! The TLS handshake with a server.

use std::fmt::Display;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::engine::{
    ChannelId, CloseMode, Context, Event, EventLoop, Handshake, Inbound, Message, Pipeline,
};
use crate::stats::CloseReason;
use crate::tls::Session;
use crate::upstream::monitor::report_failure;
use crate::upstream::pool::Pool;
use crate::upstream::server::Server;

pub const NAME: &str = "handshake";

/// How long a server's verdict may take if the connect has no timeout.
const LONGEST_VERDICT: Duration = Duration::from_secs(5);

type Callback = Box<dyn FnOnce(&mut EventLoop, io::Result<ChannelId>)>;

pub struct Settings {
    pub pool: Weak<Pool>,
    pub server: Arc<Server>,
    /// From the start of the connect.
    pub timeout: Option<Duration>,
    pub is_for_client: bool,
}

struct Connecting {
    settings: Settings,
    /// `None` once it has started.
    session: Option<io::Result<Box<dyn Session>>>,
    awaits_verdict: bool,
    callback: Option<Callback>,
}

/// After a success, replace the handler [`NAME`] with the real ones.
pub fn pipeline(
    settings: Settings,
    session: io::Result<Box<dyn Session>>,
    callback: impl FnOnce(&mut EventLoop, io::Result<ChannelId>) + 'static,
) -> Pipeline {
    let (session, callback) = (Some(session), Some(Box::new(callback) as Callback));
    let mut pipeline = Pipeline::default();
    pipeline.add(NAME, Connecting { settings, session, awaits_verdict: false, callback });
    pipeline
}

pub fn failure(cause: impl Display) -> io::Error {
    io::Error::other(format!("TLS handshake failed: {cause}"))
}

impl Connecting {
    fn start(&mut self, ctx: &mut Context<'_>) {
        match self.session.take() {
            Some(Ok(session)) => ctx.event_loop.start_tls(ctx.id(), session),
            Some(Err(error)) => return self.finish(ctx, Err(failure(error))),
            None => return,
        }
        if let Some(timeout) = self.settings.timeout {
            ctx.set_timer(ctx.channel().opened() + timeout);
        }
    }

    fn verdict_timeout(&self) -> Duration {
        self.settings.timeout.unwrap_or(LONGEST_VERDICT)
    }

    fn await_verdict(&mut self, ctx: &mut Context<'_>) {
        self.awaits_verdict = true;
        let Settings { server, is_for_client, .. } = &self.settings;
        ctx.set_timer(
            ctx.now() + server.verdict_wait.length(*is_for_client, self.verdict_timeout()),
        );
    }

    /// A refusal that comes after this still counts as a failed connect.
    fn skip_verdict(&self, ctx: &mut Context<'_>) {
        let (pool, server) = (self.settings.pool.clone(), self.settings.server.clone());
        server.verdict_wait.note_silence();
        ctx.event_loop.on_closed(ctx.id(), move |event_loop, channel| {
            if let Some((error, pool)) =
                channel.tls().and_then(|tls| tls.late_refusal()).zip(pool.upgrade())
            {
                server.verdict_wait.note_late_refusal();
                report_failure(event_loop, &pool, &server, &failure(error));
            }
        });
        ctx.event_loop.skip_tls_verdict(ctx.id(), self.verdict_timeout());
    }

    fn finish(&mut self, ctx: &mut Context<'_>, outcome: io::Result<ChannelId>) {
        let Some(callback) = self.callback.take() else { return };
        if outcome.is_err() {
            ctx.channel_mut().mark_expendable();
            ctx.close(CloseReason::ConnectFailed, CloseMode::GracefulBrief);
        }
        ctx.event_loop.defer(|event_loop| callback(event_loop, outcome));
    }
}

impl Inbound for Connecting {
    /// This is what followed a proxy's response.
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        message.parts().for_each(|bytes| ctx.event_loop.push_tls_input(ctx.id(), bytes));
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Active if !ctx.channel().is_closing() => self.start(ctx),
            Event::User(event) => match event.downcast_ref() {
                Some(Handshake::AwaitsVerdict) => self.await_verdict(ctx),
                Some(Handshake::Finished) => self.finish(ctx, Ok(ctx.id())),
                Some(Handshake::Failed(error)) => self.finish(ctx, Err(failure(error))),
                None => {}
            },
            Event::InputClosed | Event::Inactive(_) => {
                self.finish(ctx, Err(failure("the connection was closed")))
            }
            _ => {}
        }
    }

    fn timer(&mut self, ctx: &mut Context<'_>) {
        match self.awaits_verdict {
            true => self.skip_verdict(ctx),
            false => self.finish(ctx, Err(failure("it did not answer in time"))),
        }
    }

    fn removed(&mut self, ctx: &mut Context<'_>) {
        ctx.fire(Event::Active);
    }
}
