//! Runs an edit as a handler of a listener's pipeline.

use std::sync::Arc;

use super::{ClientText, EditChain, EditScratch, Edited, EditedBatch, FrameEdit};
use crate::engine::{Context, Frames, Inbound, Initializer, Message};
use crate::handlers::frames::report::{fire_dropped, fire_unless_closing, pairs_frames};
use crate::handlers::setup::build_context::BuildContext;

/// The attribute of a client whose frames are rewritten. One that cannot be encoded is then dropped
/// alone, because the fault may be the rewrite's and not the client's.
pub struct KeepsGoing;

pub fn prepare(
    name: &'static str,
    edit: Arc<dyn FrameEdit>,
    context: &mut BuildContext<'_>,
) -> Initializer {
    let growth = edit.growth();
    let chain = Arc::new(EditChain::new(vec![edit], context));
    context.inserted += growth;
    Arc::new(move |pipeline| {
        pipeline.add(name, Editor { chain: chain.clone(), client: ClientText::default() });
    })
}

struct Editor {
    chain: Arc<EditChain>,
    client: ClientText,
}

impl Inbound for Editor {
    fn added(&mut self, ctx: &mut Context<'_>) {
        self.chain.cap_reads(ctx);
        if ctx.channel().attribute::<KeepsGoing>().is_none() {
            ctx.channel_mut().attributes_mut().add(KeepsGoing);
        }
    }

    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let Message::Frames(frames) = message else {
            unreachable!("the config puts a framer before a rewrite")
        };
        let (mut scratch, mut batch) = (EditScratch::default(), EditedBatch::default());
        // Frames are copied only once it is clear that the batch cannot pass as it is.
        let mut is_intact = true;
        for (index, span) in frames.spans.iter().enumerate() {
            let payload = &frames.data[span.payload()];
            let edited = self.chain.apply(ctx, &mut self.client, payload, &mut scratch);
            let sink = &mut |frames: Frames<'_>| fire_unless_closing(ctx, frames);
            if is_intact && edited != Edited::Unchanged {
                is_intact = false;
                let earlier = &frames.spans[..index];
                earlier.iter().for_each(|span| batch.push_unchanged(frames, span, sink));
            }
            match edited {
                Edited::Unchanged if !is_intact => batch.push_unchanged(frames, span, sink),
                Edited::Changed(payload) => batch.push_changed(payload, self.chain.codec(), sink),
                Edited::Unchanged | Edited::Dropped(_) => {}
            }
            if let Edited::Dropped(reason) = edited
                && pairs_frames(ctx)
            {
                std::mem::take(&mut batch).finish(&mut |frames| fire_unless_closing(ctx, frames));
                fire_dropped(ctx, payload, reason);
            }
        }
        match is_intact {
            true => ctx.fire_read(message),
            false => batch.finish(&mut |frames| fire_unless_closing(ctx, frames)),
        }
    }
}
