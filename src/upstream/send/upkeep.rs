//! What a dealer does once a turn: dial, write, redeal, wake its clients, and in the end close.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use super::deal::TURN_PATIENCE;
use super::dealers::Dealers;
use super::link::{Link, LinkId, Phase};
use super::standing;
use super::table::{Dealer, Room, Table};
use crate::engine::{CloseMode, EventLoop, Pipeline, TurnEnd};
use crate::stats::{CloseReason, Dropped};
use crate::upstream::connect::dial::{ConnectHandle, Dial, Dialled, is_shortage};
use crate::upstream::health::{FIRST_BACKOFF, LONGEST_BACKOFF};

/// How long a former member has to take the rest of what it was being written.
const LEAVING_PATIENCE: Duration = Duration::from_secs(10);

/// The room that one turn makes is for a few clients. If these write, the next turn wakes more, and
/// the alarm wakes all.
const WAKES_A_TURN: usize = 64;

impl TurnEnd for Dealer {
    fn turn_end(self: Rc<Self>, event_loop: &mut EventLoop) {
        self.is_awake.set(false);
        let table = &mut *self.table();
        if table.is_finished {
            return;
        }
        table.review(event_loop);
        for index in 0..table.links.len() {
            if matches!(table.links[index].phase, Phase::DialDue) {
                self.dial(event_loop, table, index);
            }
        }
        let mut has_moved =
            self.write(event_loop, table) | std::mem::take(&mut table.has_made_room);
        if !table.unassigned.is_empty() {
            table.redeal(event_loop);
            if self.write(event_loop, table) {
                has_moved = true;
                self.wake(event_loop);
            }
        }
        table.dismiss_leaving(event_loop);
        if has_moved {
            table.wake_first_waiters(event_loop, WAKES_A_TURN);
        }
        if !(table.waiters.is_empty() && table.leaving.is_empty() && table.unassigned.is_empty()) {
            self.set_alarm(event_loop, table);
        }
        if table.seats == 0 && table.closes_when_idle {
            table.close_if_done(event_loop);
        }
    }
}

impl Dealer {
    #[inline]
    pub(super) fn wake(self: &Rc<Self>, event_loop: &mut EventLoop) {
        if !self.is_awake.replace(true) {
            event_loop.at_turn_end(self.clone());
        }
    }

    /// Says whether any link has made room.
    pub(super) fn write(self: &Rc<Self>, event_loop: &mut EventLoop, table: &mut Table) -> bool {
        let max_datagram = table.options().max_datagram.map(|size| size.0);
        let mut has_moved = false;
        for link in &mut table.links {
            let before = link.held();
            link.land(event_loop, &self.pool);
            // A backup still gets the copies that it was given while it served.
            let may_write = link.serves || link.member.server.is_up();
            if may_write
                && link.write(event_loop, &self.pool, max_datagram, &mut table.packed)
                && let Some(channel) = link.channel()
            {
                let dealer = self.clone();
                event_loop.on_flushed(channel, move |event_loop, _| dealer.wake(event_loop));
            }
            has_moved |= link.held() < before;
            link.publish(event_loop);
        }
        has_moved
    }

    /// Room can also come with no event here: from another worker, the buffer limit, or a turn that lapses.
    fn set_alarm(self: &Rc<Self>, event_loop: &mut EventLoop, table: &mut Table) {
        if !std::mem::replace(&mut table.has_alarm, true) {
            let dealer = self.clone();
            event_loop.schedule(TURN_PATIENCE / 2, move |event_loop| {
                dealer.table().has_alarm = false;
                dealer.table().wake_waiters(event_loop);
                dealer.wake(event_loop);
            });
        }
    }

    fn dial(self: &Rc<Self>, event_loop: &mut EventLoop, table: &mut Table, member: usize) {
        let (dealer, handle, id) = (self.clone(), ConnectHandle::default(), table.links[member].id);
        table.links[member].phase = Phase::Dialling(handle.clone());
        Dial {
            pool: self.pool.clone(),
            server_list: table.snapshot.server_list.clone(),
            member,
            bootstrap: None,
            client: None,
            handle,
        }
        .start(event_loop, move |event_loop, outcome| dealer.dialled(event_loop, id, outcome));
    }

    fn dialled(
        self: &Rc<Self>,
        event_loop: &mut EventLoop,
        id: LinkId,
        outcome: io::Result<Dialled>,
    ) {
        let dialled = match outcome {
            Ok(dialled) => dialled,
            Err(error) => return self.lose(event_loop, id, 0, Some(&error)),
        };
        let table = &mut *self.table();
        let (handlers, is_datagram) =
            (table.wire().handlers.clone(), table.options().is_datagram());
        let Some(link) = table.link(id) else {
            return event_loop.close(dialled.id, CloseReason::Finished, CloseMode::Graceful);
        };
        link.phase = Phase::Up { channel: dialled.id, since: event_loop.now() };
        (link.is_lost, link.last_progress) = (false, event_loop.now());
        self.pool.note_connected(&link.member.server);
        table.needs_review = true;

        let mut pipeline = Pipeline::default();
        handlers(&mut pipeline, is_datagram);
        standing::add(&mut pipeline, self, id);
        dialled.start(event_loop, pipeline);
        // Only now, so that no frame is written before the handlers are in place.
        table.wake_waiters(event_loop);
        self.wake(event_loop);
    }

    /// A link's connect has failed, or its connection has ended with `bytes_out` written. An error is
    /// one that counts against the server.
    pub(super) fn lose(
        self: &Rc<Self>,
        event_loop: &mut EventLoop,
        id: LinkId,
        bytes_out: u64,
        error: Option<&io::Error>,
    ) {
        let table = &mut *self.table();
        let Some(link) = table.link(id) else { return };
        if let Phase::Up { since, .. } = link.phase {
            tracing::info!(
                upstream = self.pool.name,
                server = link.member.server.identity(),
                "standing connection lost"
            );
            // A server that accepts and hangs up is not redialled any faster than one that refuses.
            if event_loop.now() - since >= LONGEST_BACKOFF {
                link.backoff = FIRST_BACKOFF;
            }
        }
        if let Some(error) = error.filter(|error| !is_shortage(error)) {
            self.pool.note_failure(event_loop, &link.member.server, error);
        }
        link.recall(&self.pool, bytes_out);
        (link.phase, link.is_lost) = (Phase::BackingOff, true);
        let dealer = self.clone();
        event_loop.schedule(link.backoff, move |event_loop| {
            if let Some(link) = dealer.table().link(id) {
                link.phase = Phase::DialDue;
            }
            dealer.wake(event_loop);
        });
        link.backoff = (link.backoff * 2).min(LONGEST_BACKOFF);
        table.needs_review = true;
        table.wake_waiters(event_loop);
        self.wake(event_loop);
    }
}

impl Table {
    fn wake_waiters(&mut self, event_loop: &mut EventLoop) {
        self.wake_first_waiters(event_loop, usize::MAX);
    }

    /// Those that find no room queue again. The first goes last, so that none starves.
    fn wake_first_waiters(&mut self, event_loop: &mut EventLoop, most: usize) {
        if !self.waiters.is_empty() {
            self.waiters.rotate_left(1);
        }
        let woken = self.waiters.drain(..most.min(self.waiters.len()));
        woken.for_each(|channel| event_loop.notify(channel, Room));
    }

    fn dismiss_leaving(&mut self, event_loop: &mut EventLoop) {
        let pool = &self.pool;
        self.leaving.retain_mut(|link| {
            link.land(event_loop, pool);
            link.publish(event_loop);
            if link.is_empty() {
                hang_up(event_loop, link, CloseReason::Finished, CloseMode::Graceful);
                return false;
            }
            if event_loop.now() - link.last_progress >= LEAVING_PATIENCE {
                hang_up(event_loop, link, CloseReason::ServerDown, CloseMode::Immediate);
            }
            true
        });
    }

    fn close_if_done(&mut self, event_loop: &mut EventLoop) {
        let is_empty = self.unassigned.is_empty() && self.links.iter().all(Link::is_empty);
        // Nobody will mend the servers of an upstream that has left the config, and copies are not
        // worth waiting for a server that is down.
        let is_hopeless = (self.pool.is_removed() || !self.has_originals)
            && self
                .links
                .iter()
                .all(|link| link.is_lost || (link.is_empty() && self.unassigned.is_empty()));
        if self.leaving.is_empty() && (is_empty || is_hopeless) {
            self.give_up(event_loop, Dropped::NoServer);
        }
    }

    /// Closes every link, and drops what has not been written.
    pub fn give_up(&mut self, event_loop: &mut EventLoop, reason: Dropped) {
        let mut left = 0;
        for mut link in self.links.drain(..).chain(self.leaving.drain(..)) {
            let channel = link.channel().and_then(|id| event_loop.channel(id));
            let bytes_out = channel.map_or(0, |channel| channel.totals().bytes_out);
            let (close, mode) = if link.is_in_flight() {
                (CloseReason::ShutdownTimeout, CloseMode::Immediate)
            } else {
                (CloseReason::Finished, CloseMode::Graceful)
            };
            hang_up(event_loop, &link, close, mode);
            link.recall(&self.pool, bytes_out);
            left += std::iter::from_fn(|| link.queue.pop())
                .map(|segment| segment.count())
                .sum::<usize>();
            link.publish(event_loop);
        }
        left += std::iter::from_fn(|| self.unassigned.pop())
            .map(|segment| segment.count())
            .sum::<usize>();
        self.publish_unassigned(event_loop);
        if left > 0 {
            self.pool.counters.add(reason, left);
            // A line of its own, which a flood of ordinary drops cannot have rate-limited away.
            tracing::warn!(upstream = self.pool.name, frames = left, %reason, "queued frames dropped");
        }
        self.targets.clear();
        self.is_finished = true;
        Dealers::forget(event_loop, self);
    }
}

fn hang_up(event_loop: &mut EventLoop, link: &Link, reason: CloseReason, mode: CloseMode) {
    match &link.phase {
        Phase::Up { channel, .. } => event_loop.close(*channel, reason, mode),
        Phase::Dialling(handle) => handle.cancel(event_loop),
        Phase::DialDue | Phase::BackingOff => {}
    }
}
