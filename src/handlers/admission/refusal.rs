//! Refusing clients.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use crate::engine::{Accepted, CloseMode, Context, Event, Inbound, Initializer, Peer};
use crate::stats::{CloseReason, Counters, Refusal};

pub fn refuse(ctx: &mut Context<'_>, refusal: Refusal) {
    refuse_because(ctx, refusal, None);
}

pub fn refuse_because(ctx: &mut Context<'_>, refusal: Refusal, error: Option<&io::Error>) {
    let channel = ctx.channel_mut();
    report(channel.counters(), channel.group().name(), channel.peer(), refusal, error);
    channel.mark_expendable();
    ctx.close(CloseReason::Refused, CloseMode::Graceful);
}

fn report(
    counters: &Counters,
    listener: &str,
    peer: Peer,
    reason: Refusal,
    error: Option<&io::Error>,
) {
    counters.add(reason, 1);
    let error = error.map(tracing::field::display);
    // The log's rate limit is per call site, so a flood of one reason cannot hide the others.
    macro_rules! warn {
        ($why:literal) => {
            tracing::warn!(%listener, %peer, %reason, error, concat!("client refused: ", $why))
        };
    }
    match reason {
        Refusal::IpFilter => warn!("its address is not allowed"),
        Refusal::PerIp | Refusal::SessionLimit => warn!("too many are open"),
        Refusal::Rate => warn!("too many are arriving"),
        Refusal::UntrustedProxy => warn!("it is not a trusted proxy"),
        Refusal::BadHeader => warn!("it sent no valid PROXY header"),
        Refusal::HeaderTimeout => warn!("its PROXY header did not come in time"),
        Refusal::NoRoute => warn!("no route matches"),
        Refusal::NotTls => warn!("what it sent is not TLS"),
        Refusal::TlsHandshake => warn!("its TLS handshake failed"),
        Refusal::TlsTimeout => warn!("its TLS handshake did not finish in time"),
    }
}

/// Admits or refuses a client before any of its bytes are read.
pub trait Gate: Send + Sync + 'static {
    /// Kept for as long as the client's socket is open.
    type Permit: Send + 'static;

    fn admit(&self, client: Option<IpAddr>, now: Instant) -> Result<Option<Self::Permit>, Refusal>;
}

/// A handler that asks `gate`, in a listener's `pipeline` or its `accept_pipeline`.
pub fn guard(name: &'static str, gate: Arc<impl Gate>) -> Initializer {
    Arc::new(move |pipeline| {
        pipeline.add(name, Guard(gate.clone()));
    })
}

struct Guard<G>(Arc<G>);

impl<G: Gate> Inbound for Guard<G> {
    fn accepted(&mut self, ctx: &mut Context<'_>, mut client: Accepted) {
        match self.0.admit(client.peer().0.map(|peer| peer.ip()), ctx.now()) {
            Ok(permit) => {
                permit.into_iter().for_each(|permit| client.attributes.add_claim(permit));
                ctx.fire_accepted(client);
            }
            Err(refusal) => {
                report(client.counters(), client.listener(), client.peer(), refusal, None)
            }
        }
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        if matches!(event, Event::Active) && !ctx.channel().is_listening() {
            match self.0.admit(ctx.channel().peer().0.map(|peer| peer.ip()), ctx.now()) {
                Ok(Some(permit)) => ctx.channel_mut().attributes_mut().add_claim(permit),
                Ok(None) => {}
                Err(refusal) => return refuse(ctx, refusal),
            }
        }
        ctx.fire(event);
    }

    fn needs_bytes(&self) -> bool {
        false
    }
}
