//! The `insert` handler.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use regex::bytes::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::edit::memory::{BATCH_BYTES, is_session_full, largest_read};
use super::edit::{Client, ClientText, FrameEdit, LONGEST_IP, Outcome, Output, Step};
use super::scratch::Scratch;
use crate::document::Report;
use crate::engine::{Context, Event, Frames, Inbound, Initializer, Message, Span};
use crate::framing::Shape;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::Kind;
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::stats::Dropped;
use crate::values::{ByteString, choice, choose, non_empty};

pub const KIND: Kind = Kind::new::<Insert>(
    "insert",
    r#"["line", { type = "insert", text = "{client_ip} ", at = "start" }, "echo"]"#,
)
.edits_frames();

/// Adds text to each of the client's frames.
///
/// The peer of a Unix socket has the address `unix` and the port 0.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Insert {
    /// The text, in which `{client_ip}`, `{client_port}` and `{listener}` are filled in. Write
    /// `{{word}}` for a literal `{word}`; other braces need no escape.
    #[serde(deserialize_with = "template")]
    #[schemars(with = "ByteString")]
    pub text: Vec<Part>,
    /// Where in the payload the text goes.
    #[serde(default)]
    pub at: At,
}

choice! {
    #[derive(Default)]
    pub enum At {
        #[default]
        End = "end",
        Start = "start",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Literal(Bytes),
    ClientIp,
    ClientPort,
    Listener,
}

fn template<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Part>, D::Error> {
    static BRACED_WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)\{(\{[[:alpha:]][\w-]*\})\}|\{([[:alpha:]][\w-]*)\}")
            .expect("the pattern is valid")
    });
    let fields = [
        ("client_ip", Part::ClientIp),
        ("client_port", Part::ClientPort),
        ("listener", Part::Listener),
    ];

    let written: ByteString = non_empty::<ByteString, _, _, _>(deserializer)?;
    let text = &written.bytes;
    let (mut parts, mut rest) = (Vec::new(), 0);
    for found in BRACED_WORD.captures_iter(text) {
        let whole = found.get_match();
        parts.push(Part::Literal(text.slice(rest..whole.start())));
        parts.push(match found.get(1) {
            Some(escaped) => Part::Literal(text.slice(escaped.range())),
            None => {
                let word = String::from_utf8_lossy(&found[2]);
                let field = choose("placeholder", &word, &fields, |(name, _)| name);
                field
                    .map_err(|why| {
                        de::Error::custom(
                            written.explain(why, "a text with only known placeholders"),
                        )
                    })?
                    .1
                    .clone()
            }
        });
        rest = whole.end();
    }
    parts.push(Part::Literal(text.slice(rest..)));
    parts.retain(|part| *part != Part::Literal(Bytes::new()));
    Ok(parts)
}

impl Insert {
    fn shape(&self) -> Shape {
        self.text.iter().fold(Shape::literal(b""), |text, part| text.then(&part.shape()))
    }
}

impl Spec for Insert {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        flow.require_frames(entry, report);
        flow.is_modified = true;
        flow.shape = match self.at {
            At::Start => self.shape().then(&flow.shape),
            At::End => flow.shape.clone().then(&self.shape()),
        };
    }

    fn prepare(self: Arc<Self>, context: &mut BuildContext<'_>) -> Initializer {
        context.inserted += self.shape().lengths.start();
        let largest_read = largest_read(context.inserted);
        Arc::new(move |pipeline| {
            let inserter = Inserter { options: self.clone(), text: Box::default(), largest_read };
            pipeline.add(KIND.name, inserter);
        })
    }

    fn frame_edit(self: Arc<Self>) -> Option<Arc<dyn FrameEdit>> {
        Some(self)
    }
}

impl FrameEdit for Insert {
    fn edit(&self, payload: &[u8], client: &mut Client<'_>, out: &mut Output<'_>) -> Outcome {
        let (before, after) = self.at.around(&self.text);
        before.iter().try_for_each(|part| out.push(part.fill_in(client)))?;
        out.push(payload)?;
        after.iter().try_for_each(|part| out.push(part.fill_in(client)))?;
        Ok(Step::Written)
    }

    /// No placeholder is likely to be longer than an address.
    fn growth(&self) -> usize {
        let growth =
            |part: &Part| if let Part::Literal(text) = part { text.len() } else { LONGEST_IP };
        self.text.iter().map(growth).sum()
    }
}

impl At {
    /// What goes before a payload, and what after it.
    fn around<T>(self, text: &[T]) -> (&[T], &[T]) {
        match self {
            Self::Start => (text, &[]),
            Self::End => (&[], text),
        }
    }
}

impl Part {
    fn shape(&self) -> Shape {
        match self {
            Self::Literal(bytes) => Shape::literal(bytes),
            Self::ClientIp => Shape::unknown("::".len()..=LONGEST_IP),
            Self::ClientPort => Shape::unknown(1..="65535".len()),
            Self::Listener => Shape::unknown(1..=usize::MAX),
        }
    }

    fn fill_in<'a>(&'a self, client: &'a mut Client<'_>) -> &'a [u8] {
        match self {
            Self::Literal(bytes) => bytes,
            Self::ClientIp => client.texts().ip.as_ref().map_or("unix", |ip| &ip.plain).as_bytes(),
            Self::ClientPort => client.texts().port.as_bytes(),
            Self::Listener => client.listener().as_bytes(),
        }
    }
}

struct Inserter {
    options: Arc<Insert>,
    /// Filled in once the client's address is known.
    text: Box<[u8]>,
    /// Allows for the earlier inserts too, with their placeholders at their shortest.
    largest_read: usize,
}

#[cold]
fn drop_for_memory(ctx: &Context<'_>, frames: usize) {
    let (on, peer) = (ctx.channel().group().name(), ctx.channel().peer());
    tracing::warn!(%on, %peer, frames, "frames dropped: `insert` has grown a datagram too much");
    ctx.count_dropped(Dropped::QueueFull, frames);
}

impl Inbound for Inserter {
    /// Behind a PROXY header, the first read comes before the text can be filled in.
    fn added(&mut self, ctx: &mut Context<'_>) {
        ctx.channel_mut().cap_reads(self.largest_read);
    }

    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let (before, after) = self.options.at.around(&self.text);
        Scratch::with(|batch| {
            let mut payloads = message.parts().peekable();
            while let Some(payload) = payloads.next() {
                if batch.spans.is_empty() && ctx.channel().is_datagram() && is_session_full(ctx) {
                    return drop_for_memory(ctx, 1 + payloads.count());
                }
                let start = batch.data.len();
                [before, payload, after].iter().for_each(|part| batch.data.extend_from_slice(part));
                batch.spans.push(Span::bare(start..batch.data.len()));
                if batch.data.len() >= BATCH_BYTES || payloads.peek().is_none() {
                    ctx.fire_read(Message::Frames(Frames::bare(&batch.data, &batch.spans)));
                    batch.clear();
                    if ctx.channel().is_closing() {
                        return ctx.count_dropped(Dropped::Closed, payloads.count());
                    }
                }
            }
        });
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        if let Event::Active = event {
            let (mut texts, mut text) = (ClientText::default(), Vec::new());
            let client = &mut Client::new(ctx.channel(), &mut texts);
            self.options.text.iter().for_each(|part| text.extend(part.fill_in(client)));
            self.text = text.into();
            ctx.channel_mut().cap_reads(largest_read(self.text.len()));
        }
        ctx.fire(event);
    }
}
