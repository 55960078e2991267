//! One check of one server: its connection and its deadline.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::dialogue::{Outcome, Progress};
use super::exchange::Exchange;
use super::options::HealthOptions;

use crate::engine::{
    Bootstrap, ChannelId, CloseMode, Context, Event, EventLoop, Handshake, Inbound, Message,
    Pipeline, Profile, StreamOptions, TimerId,
};
use crate::stats::CloseReason;
use crate::tls::Session;
use crate::upstream::connect::dial::{ConnectHandle, Dial};
use crate::upstream::connect::handshake;
use crate::upstream::network::Network;
use crate::upstream::pool::Pool;
use crate::upstream::server_list::ServerList;

/// With more addresses than this, a check that runs out of time leaves the others to the next one.
const MOST_ADDRESSES: usize = 4;

type Callback = Box<dyn FnOnce(&mut EventLoop, Outcome)>;

/// One check under way. The first outcome ends it.
struct Check {
    callback: Cell<Option<Callback>>,
    handle: ConnectHandle,
    channel: Cell<Option<ChannelId>>,
    deadline: Cell<Option<TimerId>>,
}

impl Check {
    fn finish(&self, event_loop: &mut EventLoop, outcome: Outcome) {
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
    callback: impl FnOnce(&mut EventLoop, Outcome) + 'static,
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

    let address = server_list.members[member].check_address.clone();
    let checked = address.as_ref().unwrap_or(&server_list.members[member].server.address);
    let exchange = Exchange::new(
        server_list.options.health.as_ref().unwrap_or(&HealthOptions::default()),
        checked,
    );
    // Each of a name's addresses gets its share of the time, so that a dark one cannot use it all.
    let addresses = checked
        .endpoint()
        .and_then(|it| server_list.name_of(it))
        .map_or(1, |name| name.addresses().len());
    let bootstrap = Some(
        Bootstrap::new(Profile::standalone("health check"))
            .options(StreamOptions::from(&server_list.options.socket))
            .connect_timeout(
                (addresses > 1).then(|| timeout / addresses.min(MOST_ADDRESSES) as u32),
            ),
    );
    let network = pool.network.clone();
    let negotiated =
        server_list.options.health.as_ref().and_then(|it| it.negotiated_tls()?.loaded.as_ref());
    let session =
        negotiated.map(|tls| tls.config.connect(server_list.tls_host(member, checked).as_ref()));
    Dial {
        pool: pool.clone(),
        server_list: server_list.clone(),
        member,
        bootstrap,
        client: None,
        address,
        handle,
        check_timeout: Some(timeout),
    }
    .start(event_loop, move |event_loop, outcome| match outcome {
        Ok(dialled) => {
            check.channel.set(Some(dialled.id));
            let mut pipeline = Pipeline::default();
            pipeline.add("health", Prober { check, network, session, exchange: Some(exchange) });
            dialled.start(event_loop, pipeline);
        }
        Err(error) => check.finish(event_loop, Err(error)),
    });
}

struct Prober {
    check: Rc<Check>,
    network: Arc<Network>,
    /// For a protocol that asks for TLS, until it has.
    session: Option<io::Result<Box<dyn Session>>>,
    /// `None` while another thread takes a slow step, and once the check has ended.
    exchange: Option<Exchange>,
}

/// The user event that brings an exchange back from a slow step.
struct Computed(Cell<Option<(Exchange, io::Result<Progress>)>>);

impl Prober {
    fn advance(&mut self, ctx: &mut Context<'_>) {
        if let Some(mut exchange) = self.exchange.take() {
            let progress = exchange.advance();
            self.follow(ctx, exchange, progress);
        }
    }

    fn follow(
        &mut self,
        ctx: &mut Context<'_>,
        mut exchange: Exchange,
        progress: io::Result<Progress>,
    ) {
        if !exchange.out.is_empty() {
            ctx.write(Message::Bytes(&exchange.out.split()));
            ctx.flush();
        }
        match progress {
            Ok(Progress::Waiting) => self.exchange = Some(exchange),
            Ok(Progress::Slow) => self.compute(ctx, exchange),
            Ok(Progress::StartTls) => self.start_tls(ctx, exchange),
            Ok(Progress::Passed(words)) => self.check.finish(ctx.event_loop, Ok(words)),
            Err(error) => self.check.finish(ctx.event_loop, Err(error)),
        }
    }

    fn start_tls(&mut self, ctx: &mut Context<'_>, exchange: Exchange) {
        match self.session.take().unwrap_or_else(|| Err(io::ErrorKind::Unsupported.into())) {
            Ok(session) => ctx.event_loop.start_tls(ctx.id(), session),
            Err(error) => self.check.finish(ctx.event_loop, Err(handshake::failure(error))),
        }
        self.exchange = Some(exchange);
    }

    fn resume_under_tls(&mut self, ctx: &mut Context<'_>) {
        let distrust = ctx.channel().tls().and_then(|tls| tls.details()?.distrust.as_ref());
        if let Some((exchange, cause)) = self.exchange.as_mut().zip(distrust)
            && let Err(error) = exchange.distrust(handshake::failure(cause))
        {
            return self.check.finish(ctx.event_loop, Err(error));
        }
        self.advance(ctx);
    }

    fn compute(&self, ctx: &mut Context<'_>, mut exchange: Exchange) {
        let (event_loop, channel) = (ctx.event_loop.handle().clone(), ctx.id());
        let step = move || {
            let progress = exchange.advance();
            let computed = Computed(Some((exchange, progress)).into());
            event_loop.execute(move |event_loop| event_loop.notify(channel, computed));
        };
        if !self.network.compute(step) {
            self.check.finish(ctx.event_loop, Err(io::ErrorKind::QuotaExceeded.into()));
        }
    }
}

impl Inbound for Prober {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        // During a slow step it is not the server's turn, and what it sends then ends the login anyway.
        let Some(exchange) = &mut self.exchange else { return };
        message.parts().for_each(|part| exchange.receive(part));
        self.advance(ctx);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Active => {
                ctx.channel_mut().mark_expendable();
                self.advance(ctx);
            }
            Event::User(event) if let Some(handshake) = event.downcast_ref() => match handshake {
                // The login shows the verdict.
                Handshake::AwaitsVerdict => {
                    ctx.event_loop.skip_tls_verdict(ctx.id(), Duration::ZERO)
                }
                Handshake::Finished => self.resume_under_tls(ctx),
                Handshake::Failed(error) => {
                    self.check.finish(ctx.event_loop, Err(handshake::failure(error)))
                }
            },
            Event::Error(error) if error.kind() == io::ErrorKind::InvalidData => self
                .check
                .finish(ctx.event_loop, Err(io::Error::other(format!("TLS failed: {error}")))),
            Event::User(event) => {
                if let Some((exchange, progress)) =
                    event.downcast_ref::<Computed>().and_then(|it| it.0.take())
                {
                    self.follow(ctx, exchange, progress);
                }
            }
            Event::Error(error) => self.check.finish(ctx.event_loop, Err(error.kind().into())),
            Event::InputClosed | Event::Inactive(_) => {
                let error = io::Error::other("closed without the expected reply");
                self.check.finish(ctx.event_loop, Err(error));
            }
            _ => {}
        }
    }
}
