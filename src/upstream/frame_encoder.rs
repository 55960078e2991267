//! Puts frames into the form that an upstream's servers expect.

use std::sync::Arc;

use super::server_list::{ServerList, ServerProtocol};
use crate::engine::{EncodeError, Encoder, Frames, FramingId, MAX_DATAGRAM, Span};

pub struct FrameEncoder {
    /// `None` toward UDP servers that get bare payloads.
    framer: Option<Arc<dyn Encoder>>,
    /// `None` toward stream servers.
    largest_datagram: Option<usize>,
}

impl FrameEncoder {
    pub(super) fn new(server_list: &ServerList, inherited: &ServerProtocol) -> Self {
        let options = &server_list.options;
        let max_datagram = options.max_datagram.map(|size| size.0);
        let is_bare = options.is_datagram() && max_datagram.is_none();
        Self {
            framer: server_list.protocol_or(inherited).encoder.clone().filter(|_| !is_bare),
            largest_datagram: options.is_datagram().then(|| max_datagram.unwrap_or(MAX_DATAGRAM)),
        }
    }

    /// False toward stream servers that have no framer.
    pub fn carries_frames(&self) -> bool {
        self.framer.is_some() || self.largest_datagram.is_some()
    }

    /// The framing of what it puts out. Lines for datagrams claim none, since some lack their ending.
    #[inline]
    pub fn framing(&self) -> FramingId {
        self.stream_framer().map_or(FramingId::BARE, Encoder::id)
    }

    /// Whether frames with this framing need neither encoding nor checking.
    #[inline]
    pub fn passes(&self, framing: FramingId) -> bool {
        self.stream_framer().is_some_and(|framer| framer.id() == framing)
    }

    /// The framer, if using it is all that [`Self::encode`] does.
    #[inline]
    pub fn stream_framer(&self) -> Option<&dyn Encoder> {
        self.framer.as_deref().filter(|_| self.largest_datagram.is_none())
    }

    /// One of `frames` as the servers get it. It lies in `frames` or in `scratch`.
    #[inline]
    pub fn encode<'a>(
        &self,
        frames: Frames<'a>,
        span: &Span,
        scratch: &'a mut Vec<u8>,
    ) -> Result<(&'a [u8], Span), EncodeError> {
        let (data, span) = match &self.framer {
            None if self.largest_datagram.is_some() => (frames.data, Span::bare(span.payload())),
            None => return Err(EncodeError("the upstream no longer has a framer")),
            Some(framer) if framer.id() == frames.framing => (frames.data, *span),
            Some(framer) => {
                scratch.clear();
                let span = framer.encode(&frames.data[span.payload()], scratch)?;
                (&scratch[..], span)
            }
        };
        match self.largest_datagram {
            Some(most) if span.payload().len() > most => {
                Err(EncodeError("the payload is too large for a datagram"))
            }
            // The end of a datagram ends its last line too.
            Some(most) if span.wire().len() > most => Ok((data, Span::bare(span.payload()))),
            _ => Ok((data, span)),
        }
    }
}

/// Joins neighbouring lines into datagrams of at most `most` bytes.
pub fn pack_lines<'a>(lines: Frames<'a>, most: usize, datagrams: &'a mut Vec<Span>) -> Frames<'a> {
    let mut can_extend = false;
    for line in lines.spans {
        match datagrams.last_mut() {
            Some(last) if can_extend && line.wire().end - last.wire().start <= most => {
                *last = Span::bare(last.wire().start..line.wire().end);
            }
            _ => datagrams.push(Span::bare(line.wire())),
        }
        // A line that fits only without its ending has none, so nothing may follow it.
        can_extend = line.wire() != line.payload();
    }
    Frames::bare(lines.data, datagrams)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::framing::tests::framer;

    #[test]
    fn a_datagrams_limit_applies_to_the_escaped_line() {
        let send = |most| {
            let framer = Some(framer("line on_newline = 'escape'") as _);
            let encoder = FrameEncoder { framer, largest_datagram: Some(most) };
            let (span, mut scratch) = (Span::bare(0..3), Vec::new());
            let spans = [span];
            let encoded = encoder.encode(Frames::bare(b"a\nb", &spans), &span, &mut scratch);
            encoded.ok().map(|(data, span)| data[span.wire()].escape_ascii().to_string())
        };
        assert_eq!([7, 6, 5].map(send), [Some("a#012b\\n".into()), Some("a#012b".into()), None]);
    }
}
