//! `when_full = "drop_oldest"`: how much of the front of one worker's queue has to go.
//!
//! The workers share a limit, but each can drop only its own frames. So they also share a count of
//! the bytes that have arrived, and a frame is old once a whole limit's worth has come after it.

use std::collections::VecDeque;

use crate::upstream::gauge::Gauge;

/// Frames go this fraction of the limit at a time, since cutting a batch copies the rest of it.
const STEPS: usize = 16;

#[derive(Default)]
pub struct Arrivals {
    /// The queue's size when it was last looked at.
    size: usize,
    /// The gauge's count of arrivals after each addition to the queue, and the size of that addition.
    runs: VecDeque<(u64, usize)>,
}

impl Arrivals {
    /// The bytes to drop from the front of a queue of `size`, which is published in `gauge`.
    pub fn excess(&mut self, gauge: &Gauge, size: usize, limit: usize, may_grow: bool) -> usize {
        let added = size.saturating_sub(self.size);
        let limit = if may_grow { limit } else { limit.min(gauge.bytes().saturating_sub(added)) };
        let (now, step) = (gauge.count_arrival(added), limit / STEPS);
        self.size = size;
        match self.runs.back_mut() {
            _ if added == 0 => {}
            Some((end, bytes)) if now - *end + *bytes as u64 <= step as u64 => {
                (*end, *bytes) = (now, *bytes + added)
            }
            _ => self.runs.push_back((now, added)),
        }
        while self.runs.pop_front_if(|(end, _)| now - *end >= limit as u64).is_some() {}

        let older_than = |age: usize| {
            let newer =
                |&(end, bytes): &(u64, usize)| bytes.min(age.saturating_sub((now - end) as usize));
            size.saturating_sub(self.runs.iter().map(newer).sum())
        };
        match gauge.bytes().saturating_sub(limit) {
            over if over > 0 && older_than(limit) > 0 => older_than(limit - step).min(over + step),
            _ => 0,
        }
    }

    /// The queue has shrunk to `size`.
    pub fn note_size(&mut self, size: usize) {
        self.size = size;
    }
}
