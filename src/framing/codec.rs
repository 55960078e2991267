//! A configured framer behind one interface, called once for a batch of frames.

use std::sync::Arc;

use super::decoder::{Batch, Decoder, Fault};
use super::rules::Rules;
use super::scan::Framing;
use crate::engine::{EncodeError, Encoder, Frames, FramingId, Span};

pub trait Codec: Encoder {
    /// False if frames can be read and passed on unchanged, but no payload can be framed.
    fn can_rebuild(&self) -> bool;

    /// Whether a datagram may hold several frames.
    fn splits_datagrams(&self) -> bool;

    fn is_line(&self) -> bool;

    fn rules(&self) -> &Rules;

    /// Encodes payloads until one fails or `out` has `enough` bytes. Returns how many were encoded,
    /// and the error if one failed.
    fn encode_some(
        &self,
        frames: Frames<'_>,
        out: &mut Vec<u8>,
        enough: usize,
    ) -> (usize, Option<EncodeError>);

    /// Decodes the next frames or the next fault from the front of `input`. `None` means that all
    /// of `input` is consumed.
    fn decode<'a, 'input: 'a>(
        &self,
        decoder: &mut Decoder,
        input: &mut &'input [u8],
        batch: &'a mut Batch,
    ) -> Option<Result<Frames<'a>, Fault>>;

    /// Ends the input. If `flush` is set, an unfinished frame is returned as a payload without
    /// framing.
    fn finish<'a>(
        &self,
        decoder: &mut Decoder,
        flush: bool,
        batch: &'a mut Batch,
    ) -> Option<Result<Frames<'a>, Fault>>;
}

pub(super) fn codec(framing: impl Framing, rules: Rules) -> Arc<dyn Codec> {
    Arc::new(Configured { framing, rules })
}

struct Configured<F> {
    framing: F,
    rules: Rules,
}

impl<F: Framing> Encoder for Configured<F> {
    fn id(&self) -> FramingId {
        self.rules.id
    }

    #[inline]
    fn encode(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<Span, EncodeError> {
        if payload.len() > self.rules.max_frame {
            return Err(EncodeError("the payload is longer than max_frame"));
        }
        let start = out.len();
        let payload = self.framing.wrap(payload, out)?;
        Ok(Span::new(start..out.len(), payload))
    }
}

impl<F: Framing> Codec for Configured<F> {
    fn can_rebuild(&self) -> bool {
        self.framing.can_rebuild()
    }

    fn splits_datagrams(&self) -> bool {
        F::SPLITS_DATAGRAMS
    }

    fn is_line(&self) -> bool {
        F::IS_LINE
    }

    fn rules(&self) -> &Rules {
        &self.rules
    }

    fn encode_some(
        &self,
        frames: Frames<'_>,
        out: &mut Vec<u8>,
        enough: usize,
    ) -> (usize, Option<EncodeError>) {
        for (index, payload) in frames.payloads().enumerate() {
            if let Err(error) = self.encode(payload, out) {
                return (index, Some(error));
            }
            if out.len() >= enough {
                return (index + 1, None);
            }
        }
        (frames.len(), None)
    }

    fn decode<'a, 'input: 'a>(
        &self,
        decoder: &mut Decoder,
        input: &mut &'input [u8],
        batch: &'a mut Batch,
    ) -> Option<Result<Frames<'a>, Fault>> {
        decoder.decode(&self.framing, &self.rules, input, batch)
    }

    fn finish<'a>(
        &self,
        decoder: &mut Decoder,
        flush: bool,
        batch: &'a mut Batch,
    ) -> Option<Result<Frames<'a>, Fault>> {
        decoder.finish(&self.framing, &self.rules, flush, batch)
    }
}
