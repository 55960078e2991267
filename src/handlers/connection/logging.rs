//! The `logging` handler.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::engine::{
    Accepted, Channel, Context, Event, Inbound, Initializer, Message, Outbound, OutboundContext,
};
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::{Kind, Place};
use crate::handlers::setup::spec::Spec;
use crate::values::{KIB, Size, choice, size_within};

pub const KIND: Kind =
    Kind::new::<Logging>("logging", r#"["line", { type = "logging", payload = "text" }, "echo"]"#)
        .places(&[Place::Listener, Place::Accept, Place::Upstream]);

/// Logs lifecycle events, reads and writes, as seen at its place in the pipeline.
///
/// Payloads go to the log unless `payload` is `none`, passwords and other secrets included. After
/// a framer, each frame has a record of its own. The records' target is `traffic`. In an
/// `accept_pipeline` it logs each new client.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Logging {
    /// The level of its log records.
    pub level: Level,
    /// How payloads are shown. As text, control characters are escaped.
    pub payload: Payload,
    /// How much of each payload is shown. At most 64KiB.
    #[serde(deserialize_with = "size_within::<0, { 64 * KIB }, _, _>")]
    pub max_bytes: Size,
}

impl Default for Logging {
    fn default() -> Self {
        Self { level: Level::Info, payload: Payload::Hex, max_bytes: Size(256) }
    }
}

choice! {
    pub enum Level {
        Trace = "trace",
        Debug = "debug",
        Info = "info",
        Warn = "warn",
        Error = "error",
    }
}

choice! {
    pub enum Payload {
        Hex = "hex",
        Text = "text",
        None = "none",
    }
}

impl Spec for Logging {
    fn prepare(self: Arc<Self>, _context: &mut BuildContext<'_>) -> Initializer {
        Arc::new(move |pipeline| {
            let logger = Rc::new(Logger { options: self.clone(), id: Cell::new(None) });
            pipeline.add_duplex(KIND.name, logger.clone(), logger);
        })
    }
}

/// Calls a macro of `tracing`, all of which need their level as a constant.
macro_rules! at_level {
    ($call:ident, $level:expr $(, $($rest:tt)+)?) => {
        match $level {
            Level::Trace => tracing::$call!(target: "traffic", tracing::Level::TRACE $(, $($rest)+)?),
            Level::Debug => tracing::$call!(target: "traffic", tracing::Level::DEBUG $(, $($rest)+)?),
            Level::Info => tracing::$call!(target: "traffic", tracing::Level::INFO $(, $($rest)+)?),
            Level::Warn => tracing::$call!(target: "traffic", tracing::Level::WARN $(, $($rest)+)?),
            Level::Error => tracing::$call!(target: "traffic", tracing::Level::ERROR $(, $($rest)+)?),
        }
    };
}

struct Logger {
    options: Arc<Logging>,
    /// The client's id, also on its server's channel. Listening and shared channels have none.
    id: Cell<Option<u64>>,
}

impl Logger {
    fn log_event(&self, channel: &Channel, what: &str, reason: Option<&dyn fmt::Display>) {
        let (on, id) = (channel.group().name(), self.id.get());
        let peer = (!channel.is_listening()).then(|| tracing::field::display(channel.peer()));
        let reason = reason.map(tracing::field::display);
        at_level!(event, self.options.level, %on, id, peer, reason, "{what}");
    }

    fn log_message(&self, channel: &Channel, what: &str, message: Message<'_>) {
        if !self.is_enabled() {
            return;
        }
        let Logging { level, payload: style, max_bytes } = *self.options;
        let (on, id, peer) = (channel.group().name(), self.id.get(), channel.peer());
        for bytes in message.parts() {
            let excerpt = Excerpt { bytes, style, max_bytes: max_bytes.0 };
            let payload = (style != Payload::None).then(|| tracing::field::display(excerpt));
            // The payload comes last, so that its content cannot be mistaken for another field.
            at_level!(event, level, %on, id, %peer, bytes = bytes.len(), payload, "{what}");
        }
    }

    fn is_enabled(&self) -> bool {
        at_level!(event_enabled, self.options.level)
    }
}

impl Inbound for Rc<Logger> {
    fn added(&mut self, ctx: &mut Context<'_>) {
        let partner = ctx.channel().partner().and_then(|id| ctx.event_loop.channel(id));
        let mut serials = [ctx.channel()].into_iter().chain(partner).map(Channel::serial);
        self.id.set(serials.find(|&serial| serial != 0));
    }

    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        self.log_message(ctx.channel(), "read", message);
        ctx.fire_read(message);
    }

    fn accepted(&mut self, ctx: &mut Context<'_>, client: Accepted) {
        at_level!(event, self.options.level, on = %client.listener(), peer = %client.peer(), "accepted");
        ctx.fire_accepted(client);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        let channel = ctx.channel();
        match event {
            Event::Active => self.log_event(channel, "active", None),
            Event::InputClosed => self.log_event(channel, "input closed", None),
            Event::WritabilityChanged => {
                let what = if channel.is_writable() { "writable" } else { "not writable" };
                self.log_event(channel, what, None);
            }
            Event::Error(error) => self.log_event(channel, "error", Some(error)),
            Event::Inactive(reason) => self.log_event(channel, "inactive", Some(&reason)),
            Event::ReadComplete | Event::User(_) => {}
        }
        ctx.fire(event);
    }

    fn needs_bytes(&self) -> bool {
        self.is_enabled()
    }
}

impl Outbound for Rc<Logger> {
    fn write(&mut self, ctx: &mut OutboundContext<'_>, message: Message<'_>) {
        self.log_message(ctx.channel(), "write", message);
        ctx.write(message);
    }
}

/// The start of a payload, in printable ASCII.
struct Excerpt<'a> {
    bytes: &'a [u8],
    style: Payload,
    max_bytes: usize,
}

impl fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (shown, rest) = self.bytes.split_at(self.bytes.len().min(self.max_bytes));
        match self.style {
            Payload::Text => shown.escape_ascii().fmt(f)?,
            _ => f.write_str(&hex::encode(shown))?,
        }
        if rest.is_empty() { Ok(()) } else { f.write_str("...") }
    }
}
