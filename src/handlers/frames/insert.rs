//! The `insert` handler.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use regex::bytes::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::scratch::Scratch;
use crate::document::Report;
use crate::engine::{Channel, Context, Event, Frames, Inbound, Initializer, Message, Span};
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::kind::Kind;
use crate::handlers::setup::spec::{Entry, Flow, Spec};
use crate::stats::Dropped;
use crate::values::{ByteString, choice, choose, non_empty};

pub const KIND: Kind = Kind::new::<Insert>(
    "insert",
    r#"["line", { type = "insert", text = "{client_ip} ", at = "start" }, "echo"]"#,
);

/// A batch is passed on once it has this many bytes, to bound the memory that a long text uses.
const BATCH_BYTES: usize = 64 << 10;
/// The most that one read may grow by, if each of its bytes were a frame. Reads are capped to this,
/// because a pause only stops the next read.
const MAX_GROWTH_PER_READ: usize = 2 << 20;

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

    let ByteString(text) = non_empty::<ByteString, _, _, _>(deserializer)?;
    let (mut parts, mut rest) = (Vec::new(), 0);
    for found in BRACED_WORD.captures_iter(&text) {
        let whole = found.get_match();
        parts.push(Part::Literal(text.slice(rest..whole.start())));
        parts.push(match found.get(1) {
            Some(escaped) => Part::Literal(text.slice(escaped.range())),
            None => {
                let word = String::from_utf8_lossy(&found[2]);
                let field = choose("placeholder", &word, &fields, |(name, _)| name);
                field.map_err(de::Error::custom)?.1.clone()
            }
        });
        rest = whole.end();
    }
    parts.push(Part::Literal(text.slice(rest..)));
    parts.retain(|part| *part != Part::Literal(Bytes::new()));
    Ok(parts)
}

impl Spec for Insert {
    fn check(&self, flow: &mut Flow, entry: &Entry, report: &mut Report) {
        flow.require_frames(entry, report);
        flow.is_modified = true;
    }

    fn prepare(self: Arc<Self>, _context: &mut BuildContext<'_>) -> Initializer {
        Arc::new(move |pipeline| {
            pipeline.add(KIND.name, Inserter { options: self.clone(), text: Box::default() });
        })
    }
}

impl Part {
    fn fill_in(&self, channel: &Channel) -> Bytes {
        let peer = channel.peer().0;
        match self {
            Self::Literal(bytes) => bytes.clone(),
            Self::ClientIp => peer.map_or("unix".into(), |peer| peer.ip().to_string().into()),
            Self::ClientPort => peer.map_or(0, |peer| peer.port()).to_string().into(),
            Self::Listener => channel.group().name().to_string().into(),
        }
    }
}

struct Inserter {
    options: Arc<Insert>,
    /// Filled in once the client's address is known.
    text: Box<[u8]>,
}

impl Inbound for Inserter {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let (before, after): (&[u8], &[u8]) = match self.options.at {
            At::Start => (&self.text, &[]),
            At::End => (&[], &self.text),
        };
        Scratch::with(|batch| {
            let mut payloads = message.parts().peekable();
            while let Some(payload) = payloads.next() {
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
            let parts = self.options.text.iter();
            self.text = parts.flat_map(|part| part.fill_in(ctx.channel())).collect();
            ctx.channel_mut().cap_reads(MAX_GROWTH_PER_READ / self.text.len().max(1));
        }
        ctx.fire(event);
    }
}
