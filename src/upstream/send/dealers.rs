//! Which dealers a loop has.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::table::{Dealer, Table};
use crate::engine::{EventLoop, FramingId};
use crate::upstream::pool::Pool;
use crate::upstream::server_list::ServerProtocol;

type DealerKey = (*const Pool, Option<FramingId>);

/// The dealers of one loop.
#[derive(Default)]
pub(super) struct Dealers {
    pub all: RefCell<HashMap<DealerKey, Rc<Dealer>>>,
    pub is_stopping: Cell<bool>,
    pub last_reload: Cell<Option<Instant>>,
}

impl Dealers {
    pub fn list(event_loop: &mut EventLoop) -> Vec<Rc<Dealer>> {
        event_loop.local::<Self>().all.borrow().values().cloned().collect()
    }

    pub fn key(pool: &Arc<Pool>, inherited: &ServerProtocol) -> DealerKey {
        (Arc::as_ptr(pool), inherited.encoder.as_ref().map(|encoder| encoder.id()))
    }

    /// Frees a finished dealer's memory, and with it a removed pool, whose checks then stop.
    pub fn forget(event_loop: &mut EventLoop, table: &Table) {
        event_loop
            .local::<Self>()
            .all
            .borrow_mut()
            .remove(&Self::key(&table.pool, &table.inherited));
    }
}
