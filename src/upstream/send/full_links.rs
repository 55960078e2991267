//! Whether a link whose queue is full is worth waiting for.

use std::time::{Duration, Instant};

use super::io::Io;
use super::link::Link;
use super::overflow::{self, Action, NoRoom, WhenFull};
use crate::upstream::options::QueuePolicy;

/// Round robin waits this long for a full queue to move before it gives that server's turns to the
/// others. Without the wait, the shares of servers that are all busy would depend on scheduling.
pub const TURN_TIMEOUT: Duration = Duration::from_millis(200);

/// The rules for one batch of frames.
pub struct FullLinks<'a> {
    when_full: WhenFull,
    /// What holds for a link that is not worth waiting for. It differs only if the upstream's
    /// `when_full` drops, and then such a link must not hold up the frames for the others.
    when_stuck: WhenFull,
    moving_since: Option<Instant>,
    serves: &'a [bool],
}

impl<'a> FullLinks<'a> {
    pub fn new(io: &impl Io, when_full: WhenFull, policy: QueuePolicy, serves: &'a [bool]) -> Self {
        let when_stuck = match (when_full, policy) {
            (WhenFull::Keep, QueuePolicy::DropNewest | QueuePolicy::DropOldest) => WhenFull::Drop,
            _ => when_full,
        };
        let when_stuck = when_stuck.under(policy);
        Self { when_full, when_stuck, moving_since: io.now().checked_sub(TURN_TIMEOUT), serves }
    }

    /// Whether it has made write progress lately.
    pub fn is_moving(&self, link: &Link) -> bool {
        self.moving_since.is_some_and(|since| link.last_progress() > since)
    }

    /// Whether a frame that any server may take waits for this link, instead of skipping it.
    pub fn keeps_turn(&self, link: &Link) -> bool {
        self.when_full == WhenFull::Refuse && self.is_worth_waiting(link)
    }

    /// For a frame that finds every link full.
    pub fn for_all(&self) -> Action {
        overflow::decide(self.when_full, NoRoom::QueueFull)
    }

    /// For a frame that only this link may take.
    pub fn for_owner(&self, at: usize, link: &Link, is_all: bool) -> Action {
        let is_stuck = !self.serves[at] || !self.is_worth_waiting(link);
        overflow::decide(
            if is_stuck { self.when_stuck } else { self.when_full },
            if is_all && !self.serves[at] { NoRoom::CopyForDownServer } else { NoRoom::QueueFull },
        )
    }

    fn is_worth_waiting(&self, link: &Link) -> bool {
        match (self.when_full, self.when_stuck) {
            // A new frame waits only for a write that can be made now, or in a moment.
            (WhenFull::Refuse, WhenFull::DropNewest | WhenFull::DropOldest) => {
                link.can_write() || link.is_starting(self.moving_since)
            }
            _ => self.is_moving(link),
        }
    }
}
