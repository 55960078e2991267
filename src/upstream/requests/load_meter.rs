//! Whether a dispatcher's requests are so frequent that handling them in groups saves much, while a wait
//! of 0.1 ms for each group would hardly slow a client that waits for each reply.

use std::time::{Duration, Instant};

use super::message::Caller;

const INTERVAL: Duration = Duration::from_millis(10);
/// Reads from clients and servers in one interval. At this rate a wait gathers two.
const LEAST_READS: u32 = 200;
/// For a reply, or else from one of a client's reads to its next.
const SHORTEST_CYCLE: Duration = Duration::from_micros(400);

#[derive(Default)]
pub struct LoadMeter {
    interval_end: Option<Instant>,
    client_reads: u32,
    server_reads: u32,
    /// A bit for each client, or for several, so it counts at most as many as there are.
    clients: u128,
    replies: u32,
    latency: Duration,
    gains_by_waiting: bool,
}

impl LoadMeter {
    #[inline]
    pub fn note_client_read(&mut self, caller: Caller) {
        self.client_reads += 1;
        self.clients |= 1 << ((caller.client.number() + 37 * caller.worker) % 128);
    }

    #[inline]
    pub fn note_server_read(&mut self) {
        self.server_reads += 1;
    }

    #[inline]
    pub fn note_reply(&mut self, latency: Duration) {
        (self.replies, self.latency) = (self.replies + 1, self.latency + latency);
    }

    /// Goes by the last whole interval. Call it in each turn that notes anything.
    #[inline]
    pub fn gains_by_waiting(&mut self, now: Instant) -> bool {
        if self.interval_end.is_none_or(|end| end <= now) {
            let is_recent = self.interval_end.is_some_and(|end| now < end + INTERVAL);
            let gains_by_waiting = is_recent && self.is_frequent_and_slow();
            *self =
                Self { interval_end: Some(now + INTERVAL), gains_by_waiting, ..Self::default() };
        }
        self.gains_by_waiting
    }

    fn is_frequent_and_slow(&self) -> bool {
        let latency = self.latency.checked_div(self.replies);
        let cycle = (INTERVAL * self.clients.count_ones()).checked_div(self.client_reads);
        self.client_reads + self.server_reads >= LEAST_READS
            && latency.max(cycle) >= Some(SHORTEST_CYCLE)
    }
}
