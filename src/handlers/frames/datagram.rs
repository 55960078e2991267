//! A framer on a datagram channel, where a bad frame never ends the session.

use std::sync::Arc;

use super::report::{BATCH_LIMIT, pass_on, report};
use crate::engine::{Context, Frames, Inbound, Message, Span, buffer_pool};
use crate::framing::Codec;
use crate::framing::{Batch, Decoder, Fault, FaultKind};

pub struct DatagramReader(pub Arc<dyn Codec>);

impl DatagramReader {
    fn receive(&self, ctx: &mut Context<'_>, datagram: &[u8]) {
        if self.0.splits_datagrams() {
            self.split(ctx, datagram);
        } else if datagram.len() > self.0.rules().max_frame {
            report(ctx, Fault { offset: 0, kind: FaultKind::Oversize });
        } else {
            let mut scratch = buffer_pool::take();
            let payload = self.0.datagram_payload(datagram, &mut scratch);
            pass_on(ctx, Frames::bare(payload, &[Span::bare(0..payload.len())]));
            buffer_pool::give(scratch);
        }
    }

    /// Treats the datagram as a stream of its own, whose end closes the last frame.
    fn split(&self, ctx: &mut Context<'_>, mut datagram: &[u8]) {
        let (mut decoder, mut batch) = (Decoder::default(), Batch::new(BATCH_LIMIT));
        while let Some(decoded) = self.0.decode(&mut decoder, &mut datagram, &mut batch) {
            match decoded {
                Ok(frames) => pass_on(ctx, frames),
                Err(fault @ Fault { kind: FaultKind::Oversize, .. }) => report(ctx, fault),
                Err(corrupt) if self.0.rules().skip_corrupt => report(ctx, corrupt),
                Err(corrupt) => return report(ctx, corrupt),
            }
        }
        match self.0.finish(&mut decoder, true, &mut batch) {
            Some(Ok(frames)) => pass_on(ctx, frames),
            Some(Err(fault)) => report(ctx, fault),
            None => {}
        }
    }
}

impl Inbound for DatagramReader {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        match message {
            Message::Bytes(datagram) => self.receive(ctx, datagram),
            Message::Frames(all) => all.payloads().for_each(|datagram| self.receive(ctx, datagram)),
        }
    }
}
