//! A pool, as one listener's requests reach it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;

use super::message::Format;
use super::settings::Settings;
use crate::upstream::pool::Pool;
use crate::upstream::server_list::ServerProtocol;

/// A listener's pipeline and its clients hold it. When none does, its idle connections are closed.
pub struct Backend {
    pub pool: Arc<Pool>,
    pub(super) inherited: ServerProtocol,
    /// Higher for one from a later config.
    pub(super) serial: u64,
    pub(super) format: Format,
    settings: ArcSwap<Settings>,
}

impl Backend {
    pub fn new(pool: &Arc<Pool>, inherited: &ServerProtocol) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        pool.note_takes_requests();
        Arc::new(Self {
            pool: pool.clone(),
            inherited: inherited.clone(),
            serial: NEXT.fetch_add(1, Relaxed),
            format: Format::inherited(&inherited.framer),
            settings: Settings::new(pool, inherited).into(),
        })
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        let mut settings = self.settings.load_full();
        if settings.version != self.pool.version() {
            settings = Settings::new(&self.pool, &self.inherited);
            self.settings.store(settings.clone());
        }
        settings
    }
}
