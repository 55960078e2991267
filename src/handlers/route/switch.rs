//! Replaces `route` in a pipeline with the chosen route's handlers.

use std::sync::Arc;

use super::matching::{Choice, Client, Table};
use crate::engine::{Context, HandlerRole, Initializer, Pipeline};
use crate::handlers::admission::preamble::{Cutoff, Examiner, Preamble, Verdict};
use crate::handlers::admission::proxy_protocol::MayBeCheck;
use crate::stats::Refusal;
use crate::values::Timeout;

pub struct Routes {
    pub table: Table,
    /// In the order of the table.
    pub branches: Vec<Initializer>,
}

pub fn prepare(name: &'static str, routes: Routes, timeout: Timeout) -> Initializer {
    let routes = Arc::new(routes);
    Arc::new(move |pipeline| {
        pipeline
            .add(name, Preamble::new(Switch { routes: routes.clone(), client: None }, timeout))
            .with_role(HandlerRole::Router);
    })
}

struct Switch {
    routes: Arc<Routes>,
    /// Created at the first call, after any PROXY header has set the client's address.
    client: Option<Client>,
}

impl Examiner for Switch {
    fn examine(&mut self, ctx: &mut Context<'_>, input: &[u8], cutoff: Option<Cutoff>) -> Verdict {
        let address = ctx.channel().peer().0.map(|peer| peer.ip());
        let client = self.client.get_or_insert_with(|| Client::new(address));
        match client.choose(&self.routes.table, input, cutoff.is_some()) {
            Choice::Route(route) => {
                let successors = Pipeline::from_initializer(&self.routes.branches[route]);
                Verdict::Leave { consumed: 0, successors }
            }
            Choice::Undecided => Verdict::Wait,
            Choice::NoMatch if !input.is_empty() => Verdict::Refuse(Refusal::NoRoute),
            // A connection that closes without sending anything is a load balancer's check.
            Choice::NoMatch => match cutoff {
                Some(Cutoff::EndOfInput) => Verdict::Close,
                None if ctx.channel().attribute::<MayBeCheck>().is_some() => Verdict::Wait,
                _ => Verdict::Refuse(Refusal::NoRoute),
            },
        }
    }

    fn held(&self) -> usize {
        self.client.as_ref().map_or(0, Client::held)
    }
}
