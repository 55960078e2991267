//! The handlers, read from TOML and run on the embedded channel.

mod admission;
mod ends;
mod framer;
mod frames;
mod idle;
mod logging;
mod proxy_protocol;
mod replace;
mod route;
mod syslog_host;
mod throttle;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::{
    BuildContext, Entries, KINDS, PipelineReader, Place, ReloadState, Transport, prepare_listener,
};
use crate::document::{Document, Report};
use crate::engine::{
    Addresses, Context, EmbeddedChannel, Event, Inbound, Initializer, Message, Pipeline,
};
use crate::stats::{CloseReason, Refusal};

const SECOND: Duration = Duration::from_secs(1);

fn entries(pipeline: &str) -> Entries {
    let text = format!("pipeline = {pipeline}");
    let (document, mut report) = (Document::parse(&text, 0).unwrap(), Report::default());
    let list = document.root().get("pipeline").unwrap();
    let entries = PipelineReader::new(KINDS, &mut report).pipeline(list, Place::Listener);
    assert_eq!(report.errors().len(), 0, "{pipeline}");
    entries
}

fn prepare(pipeline: &str, transport: Transport, reload_state: &mut ReloadState) -> Initializer {
    prepare_listener(&entries(pipeline), &mut BuildContext::new(transport, reload_state), false)
}

fn handlers(pipeline: &str) -> Initializer {
    prepare(pipeline, Transport::Stream, &mut ReloadState::default())
}

fn stream(pipeline: &str) -> EmbeddedChannel {
    EmbeddedChannel::stream(|empty| handlers(pipeline)(empty))
}

fn session(pipeline: &str) -> EmbeddedChannel {
    let handlers = prepare(pipeline, Transport::Datagram, &mut ReloadState::default());
    EmbeddedChannel::datagram(|empty| handlers(empty))
}

/// A stream from `peer`, which is an IP address or `unix`, with a [`Spy`] after its handlers.
fn spied(peer: &str, handlers: &Initializer) -> (EmbeddedChannel, Spy) {
    struct From(Addresses);
    impl Inbound for From {
        fn added(&mut self, ctx: &mut Context<'_>) {
            ctx.channel_mut().set_addresses(self.0);
        }
    }
    let peer = (peer != "unix").then(|| std::net::SocketAddr::new(peer.parse().unwrap(), 40000));
    let spy = Spy::default();
    let channel = EmbeddedChannel::stream(|pipeline: &mut Pipeline| {
        handlers(pipeline.add("from", From(Addresses { peer, local: None })));
        pipeline.add("spy", spy.clone());
    });
    (channel, spy)
}

/// Records what reaches the end of a pipeline.
#[derive(Clone, Default)]
struct Spy(Rc<RefCell<Vec<String>>>);

impl Spy {
    fn take(&self) -> Vec<String> {
        self.0.take()
    }
}

impl Inbound for Spy {
    fn read(&mut self, _ctx: &mut Context<'_>, message: Message<'_>) {
        let parts = Vec::from_iter(message.parts().map(|part| part.escape_ascii().to_string()));
        self.0.borrow_mut().push(parts.join("|"));
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        self.0.borrow_mut().push(match event {
            Event::Active => format!("active {}", ctx.channel().peer()),
            Event::InputClosed => "input closed".into(),
            _ => return,
        });
    }
}

fn reply(channel: &mut EmbeddedChannel, input: impl AsRef<[u8]>) -> String {
    channel.feed(input.as_ref());
    String::from_utf8(channel.take_output()).unwrap()
}

#[track_caller]
fn assert_refused(channel: &EmbeddedChannel, refusal: Refusal) {
    assert_eq!(channel.close_reason(), Some(CloseReason::Refused));
    let mut counted = channel.counters().by_label::<Refusal>();
    counted.retain(|_, count| *count > 0);
    assert_eq!(Vec::from_iter(counted), [(refusal.to_string(), 1)]);
}

/// The lines that `run` logs under the default filter.
fn logged(run: impl FnOnce()) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lines = tracing_subscriber::fmt().with_ansi(false).without_time().with_env_filter("info");
    // With only one dispatcher alive, another test's thread can disable a log call for all threads.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(lines.with_writer(file.reopen().unwrap()).finish(), run);
    std::fs::read_to_string(file).unwrap().lines().map(|line| line.trim().into()).collect()
}
