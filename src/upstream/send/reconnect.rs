//! When a lost link connects again, and what its server must show before it gets frames again.

use std::io;
use std::time::Duration;

use crate::upstream::health::{FIRST_BACKOFF, Health, HoldDown, LONGEST_BACKOFF};

/// A server that hangs up unread this soon after accepting is failing, and not just restarting.
const EARLY: Duration = Duration::from_secs(2);
/// So is one that does it twice in a row, each time within this long.
const REPEATED: Duration = Duration::from_secs(10);
const LEAST_MARGIN: Duration = Duration::from_secs(1);
/// The probation when no other server can take the frames. A server that limits the age or the idle
/// time of its connections could never pass a longer one, and its clients would wait for ever.
const SHORT_PROBATION: Duration = Duration::from_millis(800);

/// How long a link's first datagram waits for an ICMP error: on a new link, after a refusal, and after
/// an unreachable host, which the kernel reports only when ARP has tried for 3 s.
const FIRST_DATAGRAM_WAIT: Duration = Duration::from_millis(10);
const REFUSED_DATAGRAM_WAIT: Duration = Duration::from_millis(250);
const UNREACHABLE_DATAGRAM_WAIT: Duration = Duration::from_secs(4);

/// Why a link lost its connection, or did not get one.
#[derive(Clone, Copy, Debug)]
pub enum Loss<'a> {
    /// A connect has failed, or a datagram was refused.
    Error(&'a io::Error),
    ServerReset,
    ServerClosed,
    /// The daemon ended it.
    Local,
}

pub struct Reconnect {
    next_backoff: Duration,
    /// Whether the last connection was hung up unread within [`REPEATED`].
    was_hung_up: bool,
    /// How long a connection must stay open. The server is held down until one has.
    probation: Option<(Duration, HoldDown)>,
    datagram_wait: Duration,
}

impl Reconnect {
    pub fn new() -> Self {
        Self {
            next_backoff: FIRST_BACKOFF,
            was_hung_up: false,
            probation: None,
            datagram_wait: FIRST_DATAGRAM_WAIT,
        }
    }

    pub fn probation(&self, has_substitute: bool) -> Option<Duration> {
        self.probation
            .as_ref()
            .map(|(length, _)| if has_substitute { *length } else { SHORT_PROBATION })
    }

    pub fn end_probation(&mut self) {
        self.probation = None;
    }

    pub fn datagram_wait(&self) -> Duration {
        self.datagram_wait
    }

    /// The wait before the next connect. `lifetime` is how long the lost connection was open.
    pub fn backoff(&mut self, lifetime: Option<Duration>) -> Duration {
        // A server that accepts and hangs up is not redialled any faster than one that refuses.
        if lifetime.is_some_and(|lifetime| lifetime >= LONGEST_BACKOFF) {
            self.next_backoff = FIRST_BACKOFF;
        }
        let backoff = self.next_backoff;
        self.next_backoff = (backoff * 2).min(LONGEST_BACKOFF);
        backoff
    }

    pub fn note_error(&mut self, error: &io::Error) {
        self.datagram_wait = match error.kind() {
            io::ErrorKind::HostUnreachable => UNREACHABLE_DATAGRAM_WAIT,
            _ => REFUSED_DATAGRAM_WAIT,
        };
    }

    /// The server has ended a connection after `lifetime`. True if that shows it to be failing.
    pub fn note_hang_up(&mut self, lifetime: Duration, left_unread: bool, health: &Health) -> bool {
        let was_hung_up =
            std::mem::replace(&mut self.was_hung_up, left_unread && lifetime < REPEATED);
        let is_failing = self.was_hung_up && (was_hung_up || lifetime < EARLY);
        if is_failing {
            self.probation =
                Some((lifetime + (lifetime / 2).max(LEAST_MARGIN), health.hold_down()));
        }
        is_failing
    }
}
