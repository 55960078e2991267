//! The spool as one sender uses it: in batches, whose framings are known only to this process.

use std::sync::Arc;

use crate::engine::{FramingId, buffer_pool};
use crate::upstream::pool::Pool;
use crate::upstream::send::batch::{Batch, Content};
use crate::upstream::server_list::ServerProtocol;
use crate::upstream::spool::{Account, Block, Destination, Framing, Lane, Spool, Waker};

pub struct Disk {
    pub spool: Arc<Spool>,
    pub pool: Arc<Pool>,
    pub inherited: ServerProtocol,
    account: Account,
    waker: Waker,
}

impl Disk {
    pub fn new(
        spool: Arc<Spool>,
        pool: &Arc<Pool>,
        inherited: &ServerProtocol,
        waker: Waker,
    ) -> Self {
        spool.watch(&waker);
        let (pool, inherited, account) = (pool.clone(), inherited.clone(), pool.account());
        Self { spool, pool, inherited, account, waker }
    }

    /// Whether the spool has passed to another upstream.
    pub fn is_foreign(&self) -> bool {
        !self.spool.belongs_to(&self.account)
    }

    pub fn append(&self, lane: &Arc<Lane>, batches: Vec<Batch>) {
        self.reuse_written();
        self.spool.append(lane, &self.account, self.blocks(lane, batches));
    }

    /// Lets the next frames be gathered in the memory of those that have been written.
    pub fn reuse_written(&self) {
        while let Some(block) = self.spool.take_spare() {
            Batch::from_block(block, Content::Bytes).recycle();
        }
    }

    pub fn prepend(&self, lane: &Arc<Lane>, batches: Vec<Batch>) {
        self.spool.prepend(lane, &self.account, self.blocks(lane, batches));
    }

    pub fn read(&self, lane: &Arc<Lane>, ticket: u64) {
        // A read has room for two full batches and a small one.
        for _ in 0..3 {
            self.spool.give_spare(buffer_pool::take::<Batch>().into_block(Framing::None, 0));
        }
        self.spool.read(lane, &self.account, ticket, &self.waker);
    }

    pub fn leave(&self, lane: &Arc<Lane>) {
        self.spool.leave(lane, &self.account);
    }

    pub fn batch(&self, lane: &Lane, block: Block) -> Batch {
        let server_list = self.pool.server_list();
        let protocol = match &block.framing {
            Framing::None => None,
            Framing::Inherited => Some(&self.inherited),
            Framing::Own(framer) => {
                server_list.protocol.as_ref().filter(|it| *it.framer == **framer)
            }
        };
        let framing = protocol.and_then(ServerProtocol::framing).unwrap_or(FramingId::BARE);
        match lane.destination {
            Destination::Only(_) => Batch::from_block(block, Content::Copies(framing)),
            _ => Batch::from_block(block, Content::Frames(framing)),
        }
    }

    fn blocks(&self, lane: &Lane, batches: Vec<Batch>) -> Vec<Block> {
        let (server_list, now) = (self.pool.server_list(), Block::now());
        // A leftover that inherited no framer can be claimed by a sender that does.
        let inherited =
            self.inherited.framing().filter(|_| lane.inherited == self.inherited.framer);
        let block = |batch: Batch| {
            let id = Some(batch.frames().framing);
            let framing = match &server_list.protocol {
                _ if id == inherited => Framing::Inherited,
                Some(own) if id == own.framing() => Framing::Own(own.framer.to_string()),
                _ => Framing::None,
            };
            batch.into_block(framing, now)
        };
        batches.into_iter().filter(|batch| batch.count() > 0).map(block).collect()
    }
}
