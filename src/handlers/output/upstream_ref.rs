//! The destination of a handler that sends.

use std::sync::Arc;

use crate::engine::Context;
use crate::handlers::frames::install::install;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::target::Target;
use crate::upstream::send::{self, Producer, Source};
use crate::upstream::{Pool, ServerProtocol};

/// Where a `forward` or `mirror` sends, and the framing that its servers inherit if they have none.
pub struct UpstreamRef {
    pub pool: Arc<Pool>,
    pub inherited: ServerProtocol,
}

impl UpstreamRef {
    pub fn new(context: &BuildContext<'_>, target: &Target) -> Arc<Self> {
        let pools = context.pools.expect("only a listener's pipeline holds handlers that send");
        let codec = context.codec.clone();
        let inherited = ServerProtocol {
            encoder: codec.clone().map(|codec| codec as _),
            handlers: Arc::new(move |pipeline, is_datagram| {
                codec.iter().for_each(|codec| install(codec, pipeline, is_datagram))
            }),
        };
        Arc::new(Self { pool: pools(target), inherited })
    }

    pub fn producer(&self, ctx: &mut Context<'_>, source: Source) -> Producer {
        let client = ctx.id();
        send::producer(ctx.event_loop, &self.pool, &self.inherited, client, source)
    }
}
