//! One lane of one upstream: a link to each server, and the choice among them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use slab::Slab;

use super::backend::Backend;
use super::choice::{Chooser, Links};
use super::context::Context;
use super::io::{ConnectionId, Io, LinkEvent};
use super::lane::{Lane, LaneKind};
use super::link::Link;
use super::load_meter::LoadMeter;
use super::message::{Caller, Command, Notice, Request};
use super::outcomes::{Outcomes, Return};
use super::settings::Settings;
use crate::stats::Failure;
use crate::upstream::pool::Pool;

use crate::upstream::server_list::ServerProtocol;

/// Nothing announces that the last client of a replaced pipeline has gone.
const USE_CHECK: Duration = Duration::from_secs(1);

pub struct Dispatcher {
    lane: Lane,
    pool: Arc<Pool>,
    user: User,
    settings: Arc<Settings>,
    chooser: Chooser,
    links: LinkTable,
    outcomes: Outcomes,
    meter: LoadMeter,
    schedule: Schedule,
    is_stopping: bool,
    is_closed: bool,
}

/// The latest pipeline that has sent here. Its framer is the one that servers inherit.
struct User {
    backend: Weak<Backend>,
    serial: u64,
    inherited: ServerProtocol,
}

impl User {
    fn of(backend: &Arc<Backend>) -> Self {
        Self {
            backend: Arc::downgrade(backend),
            serial: backend.serial,
            inherited: backend.inherited.clone(),
        }
    }

    fn is_gone(&self) -> bool {
        self.backend.strong_count() == 0
    }
}

#[derive(Default)]
struct LinkTable {
    /// Each with whether it is in `touched`. Those of removed servers stay until they have closed.
    all: Slab<(Link, bool)>,
    /// For each member, its link and its fallback link. Each is made with its first request.
    by_member: Vec<[Option<usize>; 2]>,
    /// The links that need a poll, so that a turn costs nothing for the others.
    touched: Vec<usize>,
}

impl LinkTable {
    #[inline]
    fn touch(&mut self, key: usize) -> Option<&mut Link> {
        let (link, is_touched) = self.all.get_mut(key)?;
        if !std::mem::replace(is_touched, true) {
            self.touched.push(key);
        }
        Some(link)
    }

    #[inline]
    fn key_for(&mut self, settings: &Settings, member: usize, is_fallback: bool) -> usize {
        *self.by_member[member][usize::from(is_fallback)].get_or_insert_with(|| {
            let server = settings.members()[member].server.clone();
            self.all.insert((Link::new(self.all.vacant_key(), server, member, is_fallback), false))
        })
    }

    fn follow(&mut self, settings: &Settings) {
        let members = settings.members().iter().enumerate();
        let members: HashMap<_, _> =
            members.map(|(index, member)| (member.server.serial, index)).collect();
        self.by_member = vec![[None; 2]; members.len()];
        for (key, (link, _)) in &mut self.all {
            let (server, is_fallback) = link.identity();
            link.member = members.get(&server).copied();
            if let Some(member) = link.member {
                self.by_member[member][usize::from(is_fallback)] = Some(key);
            }
        }
    }
}

struct LinksNow<'a>(&'a LinkTable, &'a Settings, Instant);

impl LinksNow<'_> {
    #[inline]
    fn of(&self, member: usize) -> Option<&Link> {
        self.0.by_member[member][0].map(|key| &self.0.all[key].0)
    }
}

impl Links for LinksNow<'_> {
    #[inline]
    fn is_avoided(&self, member: usize) -> bool {
        self.of(member).is_some_and(|link| link.is_avoided(self.2))
    }

    fn load(&self, member: usize) -> usize {
        self.of(member).map_or_else(|| self.1.members()[member].server.requests.load(), Link::load)
    }
}

/// The polls that have been asked for.
#[derive(Default)]
struct Schedule {
    is_due_soon: bool,
    timer: Option<Instant>,
}

impl Dispatcher {
    pub fn new(backend: &Arc<Backend>, lane: Lane) -> Self {
        let (settings, mut links) = (backend.settings(), LinkTable::default());
        links.follow(&settings);
        Self {
            lane,
            pool: backend.pool.clone(),
            user: User::of(backend),
            chooser: Chooser::new(&settings, backend.pool.take_turn(), lane.is_own()),
            settings,
            links,
            outcomes: Outcomes::default(),
            meter: LoadMeter::default(),
            schedule: Schedule::default(),
            is_stopping: false,
            is_closed: false,
        }
    }

    pub fn lane(&self) -> Lane {
        self.lane
    }

    /// It has no connection and no request, and is to be dropped.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// From now on it closes whenever it is idle.
    pub fn stop(&mut self, io: &mut impl Io) {
        self.is_stopping = true;
        self.wake(io);
    }

    #[inline]
    pub fn wake(&mut self, io: &mut impl Io) {
        if !std::mem::replace(&mut self.schedule.is_due_soon, true) {
            io.poll_soon(self.lane);
        }
    }

    /// What its clients are to be told. Take it after each poll.
    pub fn notices(&mut self) -> &mut Vec<(Caller, Vec<Notice>)> {
        &mut self.outcomes.notices
    }

    pub fn command(&mut self, io: &mut impl Io, backend: &Arc<Backend>, command: Command) {
        let is_newer = backend.serial > self.user.serial || self.user.is_gone();
        if is_newer && matches!(command, Command::Submit(_)) {
            self.user = User::of(backend);
            self.renew_settings(io);
        }
        self.follow_pool(io);
        match command {
            Command::Submit(mut requests) => {
                requests.first().inspect(|first| self.meter.note_client_read(first.caller));
                requests.drain(..).for_each(|request| self.place(io, request, Return::Again));
                crate::engine::buffer_pool::give(requests);
            }
            Command::Cancel(caller) => self.each_link(io, |link, cx| link.cancel(cx, caller)),
            Command::Pause(is_paused) => {
                self.each_link(io, |link, cx| link.set_paused(cx, is_paused))
            }
            Command::EndOutput => self.each_link(io, |link, _| link.end_output()),
            Command::Close => self.close(io),
        }
        self.wake(io);
    }

    pub fn handle(&mut self, io: &mut impl Io, id: ConnectionId, event: LinkEvent<'_>) {
        self.meter.note_server_read();
        self.with_link(io, id.link, |link, cx| link.handle(cx, id, event));
        self.place_returned(io);
        self.wake(io);
    }

    pub fn poll(&mut self, io: &mut impl Io) {
        if self.is_closed {
            return;
        }
        let now = io.now();
        if self.schedule.timer.take_if(|timer| *timer <= now).is_some() {
            self.each_link(io, |_, _| {});
        }
        let mut deadline = now + USE_CHECK;
        loop {
            // A poll may eject a server.
            self.follow_pool(io);
            let Some(key) = self.links.touched.pop() else { break };
            let next = self.with_link(io, key, |link, cx| link.poll(cx)).flatten();
            deadline = next.map_or(deadline, |next| next.min(deadline));
            self.links.all[key].1 = false;
            if let (link, _) = &self.links.all[key]
                && link.member.is_none()
                && link.is_closed()
            {
                self.links.all.remove(key);
            }
            self.place_returned(io);
        }
        self.schedule.is_due_soon = false;
        if self.meter.gains_by_waiting(now) && self.settings.options().requests.coalesce {
            io.coalesce();
        }
        let is_unused = self.is_stopping
            || self.user.is_gone()
            || !self.lane.exists_with(self.settings.connections);
        if is_unused
            && !self.lane.is_own()
            && self.links.all.iter().all(|(_, (link, _))| link.is_idle())
        {
            self.close(io);
        } else if self.schedule.timer.is_none_or(|timer| deadline < timer) {
            self.schedule.timer = Some(deadline);
            io.poll_at(self.lane, deadline);
        }
    }

    fn close(&mut self, io: &mut impl Io) {
        self.each_link(io, |link, cx| link.close(cx));
        self.is_closed = true;
    }

    #[inline]
    fn place(&mut self, io: &mut impl Io, mut request: Request, why: Return) {
        let links = LinksNow(&self.links, &self.settings, io.now());
        let mut choose = |request: &Request| self.chooser.choose(&self.settings, request, &links);
        let fallback = if let Return::Truncated(server) = why {
            self.settings.member_with(server)
        } else {
            None
        };
        let member = match why {
            _ if fallback.is_some() => fallback,
            Return::Unreachable => choose(&request),
            Return::Again | Return::Truncated(_) => choose(&request).or_else(|| {
                request.history.as_mut()?.tried.clear();
                choose(&request)
            }),
        };
        match member {
            Some(member) => {
                let key = self.links.key_for(&self.settings, member, fallback.is_some());
                self.with_link(io, key, |link, cx| link.push(cx, request));
            }
            None => {
                self.outcomes.fail(&self.pool, &self.settings, None, request, Failure::NoServer)
            }
        }
    }

    #[inline]
    fn place_returned(&mut self, io: &mut impl Io) {
        for (request, why) in std::mem::take(&mut self.outcomes.returned) {
            self.place(io, request, why);
        }
    }

    #[inline]
    fn follow_pool(&mut self, io: &mut impl Io) {
        if self.settings.version != self.pool.version() {
            self.renew_settings(io);
        }
    }

    #[cold]
    fn renew_settings(&mut self, io: &mut impl Io) {
        let before =
            std::mem::replace(&mut self.settings, Settings::new(&self.pool, &self.user.inherited));
        self.links.follow(&self.settings);
        self.chooser.follow(&self.settings);
        let have_keys_moved = !self.settings.has_same_owners(&before);
        self.each_link(io, |link, cx| {
            let is_left = link.member.is_none_or(|member| !cx.settings.takes_requests(member));
            // A subscriber must not stay where nothing is published any more.
            let has_moved = is_left || (have_keys_moved && cx.settings.is_sharded());
            let holds = link.member.is_some_and(|member| cx.settings.holds_requests(member));
            if link.is_outdated(cx) || holds || (has_moved && cx.owner.is_some()) {
                link.retire(cx);
            }
            let was_holding =
                before.member_with(link.identity().0).is_some_and(|it| before.holds_requests(it));
            if is_left || was_holding || have_keys_moved && cx.settings.is_hashed() {
                link.return_waiting(cx);
            }
        });
        self.place_returned(io);
    }

    fn each_link<I: Io>(
        &mut self,
        io: &mut I,
        mut task: impl FnMut(&mut Link, &mut Context<'_, I>),
    ) {
        for key in Vec::from_iter(self.links.all.iter().map(|(key, _)| key)) {
            self.with_link(io, key, &mut task);
        }
    }

    /// The link is polled at the end of the turn.
    #[inline]
    fn with_link<I: Io, R>(
        &mut self,
        io: &mut I,
        key: usize,
        task: impl FnOnce(&mut Link, &mut Context<'_, I>) -> R,
    ) -> Option<R> {
        let Self { lane, pool, settings, outcomes, links, meter, .. } = self;
        let owner = match lane.kind {
            LaneKind::Own(client) => Some(Caller { worker: lane.worker, client }),
            _ => None,
        };
        Some(task(
            links.touch(key)?,
            &mut Context { io, lane: *lane, pool, settings, owner, outcomes, meter },
        ))
    }
}
