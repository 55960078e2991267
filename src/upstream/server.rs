//! One server's health and counters, which outlive reloads.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::gauge::Gauge;
use super::health::Health;
use crate::engine::ChannelGroup;
use crate::stats::Counters;
use crate::values::Address;

pub struct Server {
    pub address: Address,
    /// Its connections. The group's name is the server's identity.
    pub group: Arc<ChannelGroup>,
    /// What waits for it with `per = "frame"`, on all workers.
    pub queued: Arc<Gauge>,
    pub health: Health,
    /// A UDP connect always works, so a name's next address is tried only after a refusal. These are
    /// the position of the address to try first, and of the one that was dialled last.
    pub(super) first_address: AtomicUsize,
    pub(super) last_address: AtomicUsize,
}

impl Server {
    pub(super) fn new(identity: &str, address: Address) -> Arc<Self> {
        Arc::new(Self {
            address,
            group: ChannelGroup::new(identity, Arc::default()),
            queued: Arc::default(),
            health: Health::default(),
            first_address: 0.into(),
            last_address: 0.into(),
        })
    }

    pub fn identity(&self) -> &str {
        self.group.name()
    }

    pub fn counters(&self) -> &Counters {
        self.group.counters()
    }

    pub fn is_up(&self) -> bool {
        self.health.is_up()
    }
}
