//! The destination of a handler that sends.

use std::sync::Arc;

use crate::engine::{ChannelId, Context, EventLoop};
use crate::framing::Codec;
use crate::handlers::frames::install::install;
use crate::handlers::setup::build_context::BuildContext;
use crate::handlers::setup::target::Target;
use crate::upstream::requests::Backend;
use crate::upstream::send::{self, Producer, SenderKey, Source};
use crate::upstream::{DryRun, Pool, ServerProtocol};

/// What servers get from a listener with this framer, whose entry is `framer`.
pub fn inherited_protocol(codec: Option<Arc<dyn Codec>>, framer: &Arc<str>) -> ServerProtocol {
    ServerProtocol {
        encoder: codec.clone().map(|codec| codec as _),
        framer: framer.clone(),
        rules: codec.as_ref().map(|codec| codec.payload_rules()).unwrap_or_default(),
        handlers: Arc::new(move |pipeline, is_datagram| {
            codec.iter().for_each(|codec| install(codec, pipeline, is_datagram))
        }),
    }
}

/// Where a `forward`, a `mirror` or a route sends, and the framing that its servers inherit if they have none.
pub struct UpstreamRef {
    pub pool: Arc<Pool>,
    pub inherited: ServerProtocol,
}

impl UpstreamRef {
    pub fn new(context: &BuildContext<'_>, target: &Target) -> Arc<Self> {
        let pools = context.pools.expect("only a listener's pipeline holds handlers that send");
        let inherited = inherited_protocol(context.codec.clone(), &context.framer);
        Arc::new(Self { pool: pools(target), inherited })
    }

    pub fn sender(&self) -> SenderKey {
        SenderKey::new(&self.pool, &self.inherited)
    }

    pub fn producer(
        &self,
        event_loop: &mut EventLoop,
        client: ChannelId,
        source: Source,
    ) -> Producer {
        send::producer(event_loop, &self.pool, &self.inherited, client, source)
    }

    pub fn backend(&self) -> Arc<Backend> {
        Backend::new(&self.pool, &self.inherited)
    }

    pub fn dry_run(&self, ctx: &Context<'_>, per_frame: bool) -> DryRun {
        let client = ctx.channel().peer().0.map(|peer| peer.ip());
        DryRun::new(&self.pool, &self.inherited, client, per_frame)
    }
}
