//! `per = "frame"`: dealing whole frames over standing connections.
//!
//! Each worker has one [`Dealer`] for each destination and framing. A frame is encoded once, into
//! its server's queue, and stays there until the kernel has taken all of it. That is what lets a
//! lost server's frames go to the others whole.

mod deal;
mod dealers;
mod link;
mod queue;
mod seat;
mod standing;
mod table;
mod upkeep;

use std::collections::HashSet;

pub use deal::WhenFull;
pub use seat::Seat;
pub use standing::discard_replies;
pub use table::{Dealer, Room};

use self::dealers::Dealers;
use crate::engine::EventLoop;
use crate::stats::Dropped;

/// After a reload: dealers that no client uses close their connections, once they have flushed.
/// Those of the `unchanged` listeners will be used again, and stay.
pub fn close_unused(event_loop: &mut EventLoop, unchanged: &HashSet<String>) {
    event_loop.local::<Dealers>().last_reload.set(Some(event_loop.now()));
    for dealer in Dealers::list(event_loop) {
        let listener = dealer.table().listener.clone();
        if !listener.is_some_and(|listener| unchanged.contains(&**listener.name())) {
            dealer.table().closes_when_idle = true;
            dealer.wake(event_loop);
        }
    }
}

/// At shutdown: the same, for dealers still to come too.
pub fn stop(event_loop: &mut EventLoop) {
    event_loop.local::<Dealers>().is_stopping.set(true);
    close_unused(event_loop, &HashSet::new());
}

pub fn is_stopping(event_loop: &mut EventLoop) -> bool {
    event_loop.local::<Dealers>().is_stopping.get()
}

/// Whether any frames on this loop are still to be written.
pub fn is_busy(event_loop: &mut EventLoop) -> bool {
    !Dealers::list(event_loop).is_empty()
}

/// The time for flushing is over: counts and logs what is left.
pub fn abandon(event_loop: &mut EventLoop) {
    for dealer in Dealers::list(event_loop) {
        dealer.table().give_up(event_loop, Dropped::Shutdown);
    }
}
