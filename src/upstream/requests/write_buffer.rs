//! The requests of one turn, in the form in which a server gets them.

use super::ids::IdField;
use super::message::Body;
use super::settings::ServerFraming;
use crate::engine::{Frames, FramingId, MAX_DATAGRAM, Span, buffer_pool};

/// Further requests wait for their turn, which keeps the turns fair.
const FULL: usize = 256 << 10;

#[derive(Default)]
pub struct WriteBuffer {
    bytes: Vec<u8>,
    spans: Vec<Span>,
    /// The position of the next request in the connection's output. A datagram counts as one byte.
    end: u64,
    /// The position up to which the connection has been given its output.
    flushed: u64,
}

impl WriteBuffer {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FULL
    }

    #[inline]
    pub fn flushed(&self) -> u64 {
        self.flushed
    }

    /// Returns the request's position, or `None` if the framing cannot carry it with this id.
    #[inline]
    pub fn push(
        &mut self,
        framing: &ServerFraming,
        body: &Body,
        id: Option<(&IdField, u64)>,
    ) -> Option<u64> {
        if self.spans.capacity() == 0 {
            (self.bytes, self.spans) = (buffer_pool::take(), buffer_pool::take());
        }
        let start = self.bytes.len();
        let Some(span) = append(&mut self.bytes, framing, body, id) else {
            self.bytes.truncate(start);
            return None;
        };
        self.spans.push(span);
        let position = self.end;
        self.end += if framing.is_datagram { 1 } else { span.wire().len() as u64 };
        Some(position)
    }

    pub fn flush(&mut self, framing: &ServerFraming, write: impl FnOnce(Frames<'_>)) {
        let framing = if framing.is_datagram { FramingId::BARE } else { framing.framer.0 };
        write(Frames { data: &self.bytes, spans: &self.spans, framing });
        self.flushed = self.end;
        buffer_pool::give(std::mem::take(&mut self.bytes));
        buffer_pool::give(std::mem::take(&mut self.spans));
    }
}

#[inline]
fn append(
    out: &mut Vec<u8>,
    framing: &ServerFraming,
    body: &Body,
    id: Option<(&IdField, u64)>,
) -> Option<Span> {
    let payload = body.payload();
    let ready = match framing.is_datagram {
        true if payload.len() > MAX_DATAGRAM => return None,
        true => Some((payload, Span::bare(0..payload.len()))),
        false => body.framed_as(framing.framer.1),
    };
    let Some((wire, span)) = ready else {
        let Some((field, id)) = id else { return framing.encoder()?.encode(payload, out).ok() };
        let mut payload = payload.to_vec();
        field.write(id, &mut payload).then_some(())?;
        return framing.encoder()?.encode(&payload, out).ok();
    };
    let span = span.moved_to(out.len());
    out.extend_from_slice(wire);
    let Some((field, id)) = id else { return Some(span) };
    field.write(id, &mut out[span.payload()]).then_some(())?;
    if !framing.is_datagram && framing.protocol.rules.can_encode {
        // The id may have overwritten something that the framing depends on, such as a quote.
        let mut scratch: Vec<u8> = buffer_pool::take();
        let is_intact = framing.encoder()?.encode(&out[span.payload()], &mut scratch).is_ok();
        buffer_pool::give(scratch);
        is_intact.then_some(())?;
    }
    Some(span)
}
