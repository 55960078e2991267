//! The destination of a handler that sends.

use std::sync::Arc;

use crate::engine::Context;
use crate::handlers::frames::install::install;
use crate::handlers::setup::build_context::Site;
use crate::handlers::setup::target::Target;
use crate::upstream::send::Seat;
use crate::upstream::{Pool, Wire};

/// Where a `forward` or `mirror` sends, and the framing that its servers inherit if they have none.
pub struct Outlet {
    pub pool: Arc<Pool>,
    pub inherited: Wire,
}

impl Outlet {
    pub fn new(site: &Site<'_>, target: &Target) -> Arc<Self> {
        let pools = site.pools.expect("only a listener's pipeline holds handlers that send");
        let codec = site.codec.clone();
        let inherited = Wire {
            encoder: codec.clone().map(|codec| codec as _),
            handlers: Arc::new(move |pipeline, is_datagram| {
                codec.iter().for_each(|codec| install(codec, pipeline, is_datagram))
            }),
        };
        Arc::new(Self { pool: pools(target), inherited })
    }

    pub fn seat(&self, ctx: &mut Context<'_>) -> Seat {
        let client = ctx.id();
        Seat::take(ctx.event_loop, &self.pool, &self.inherited, client)
    }
}
