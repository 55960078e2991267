//! What a handler is given when it is prepared for a running daemon.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;

use super::target::Target;
use crate::engine::Initializer;
use crate::framing::Codec;
use crate::upstream::Pool;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Stream,
    /// A stream from inside the process.
    Local,
    Datagram,
}

/// State that handlers keep across reloads, such as the counts of a limit. The nth request for a
/// type on a route gets what the nth on that route got last time.
#[derive(Default)]
pub struct ReloadState {
    values: HashMap<(Kept, usize), Arc<dyn Any + Send + Sync>>,
    asked: HashMap<Kept, usize>,
}

type Kept = (TypeId, Vec<String>);

type PoolFinder<'a> = &'a dyn Fn(&Target) -> Arc<Pool>;

/// One pipeline of one listener or upstream, on one transport.
pub struct BuildContext<'a> {
    /// The matchers of the routes that lead to the handler being prepared.
    pub routes: Vec<String>,
    pub transport: Transport,
    /// The framer that comes before the handler being prepared.
    pub codec: Option<Arc<dyn Codec>>,
    pub is_dry_run: bool,
    /// Runs on each client's pipeline once that is complete.
    pub finishing: Initializer,
    pub pools: Option<PoolFinder<'a>>,
    lasting: &'a mut ReloadState,
}

impl<'a> BuildContext<'a> {
    pub fn new(transport: Transport, lasting: &'a mut ReloadState) -> Self {
        lasting.asked.clear();
        lasting.values.retain(|_, value| Arc::strong_count(value) > 1);
        Self {
            routes: Vec::new(),
            transport,
            codec: None,
            is_dry_run: false,
            finishing: Arc::new(|_| ()),
            pools: None,
            lasting,
        }
    }

    pub fn is_datagram(&self) -> bool {
        self.transport == Transport::Datagram
    }

    pub fn lasting<T: Default + Send + Sync + 'static>(&mut self) -> Arc<T> {
        let kept = (TypeId::of::<T>(), self.routes.clone());
        let asked = self.lasting.asked.entry(kept.clone()).or_default();
        *asked += 1;
        let value =
            self.lasting.values.entry((kept, *asked)).or_insert_with(|| Arc::new(T::default()));
        value.clone().downcast().unwrap_or_default()
    }
}
