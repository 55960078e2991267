//! Which server a request goes to.

use super::message::{Aim, Request};
use super::settings::Settings;
use crate::upstream::balancer::{Cursor, Readiness};

/// What a dispatcher knows of its links, by member.
pub trait Links {
    fn is_avoided(&self, member: usize) -> bool;

    fn load(&self, member: usize) -> usize;
}

pub struct Chooser {
    cursor: Cursor,
    /// For a client's own lane. It has no cache of owners, and stays with one server if it can.
    is_own: bool,
    last: Option<u64>,
}

impl Chooser {
    pub fn new(settings: &Settings, turn: usize, is_own: bool) -> Self {
        let mut chooser = Self { cursor: settings.balancer().cursor_at(turn), is_own, last: None };
        chooser.follow(settings);
        chooser
    }

    pub fn follow(&mut self, settings: &Settings) {
        self.cursor = match self.is_own {
            true => settings.balancer().cursor_at(self.cursor.turn()),
            false => settings.balancer().cursor_after(&self.cursor),
        };
    }

    /// A member that the request has not tried.
    #[inline]
    pub fn choose(
        &mut self,
        settings: &Settings,
        request: &Request,
        links: &impl Links,
    ) -> Option<usize> {
        if settings.snapshot.awaited.is_some() {
            return settings.snapshot.awaited;
        }
        let is_untried =
            |&member: &usize| !request.has_tried(settings.members()[member].server.serial);
        let may_take = |member: &usize| settings.takes_requests(*member) && is_untried(member);
        let hash = match request.aim {
            // It was split off before a drain, and no other server can answer it.
            Aim::Server(serial) => {
                let is_up = |member: &usize| {
                    settings.members()[*member].server.is_up() && is_untried(member)
                };
                return settings
                    .member_with(serial)
                    .filter(|member| may_take(member) || is_up(member));
            }
            Aim::Hash(hash) if settings.options().waits_for_own_server() => {
                return settings.balancer().owner(&mut self.cursor, hash).filter(may_take);
            }
            Aim::Hash(hash) => hash,
            Aim::Any => 0,
        };
        let last =
            self.last.filter(|_| !settings.is_sharded()).and_then(|it| settings.member_with(it));
        if let Some(last) = last.filter(may_take) {
            return Some(last);
        }
        let mut pick = |is_wanted: &dyn Fn(usize) -> bool| {
            let readiness =
                |member| if is_wanted(member) { Readiness::Ready } else { Readiness::Skip };
            settings.balancer().pick(
                &mut self.cursor,
                || hash,
                readiness,
                |member| links.load(member),
            )
        };
        // With every server down, backups and primaries alike are worth a try.
        let any = || {
            (0..settings.members().len())
                .find(|member| settings.snapshot.is_last_resort(*member) && is_untried(member))
        };
        let member = pick(&|member| may_take(&member) && !links.is_avoided(member))
            .or_else(|| pick(&|member| may_take(&member)))
            .or_else(any)?;
        self.last = self.is_own.then(|| settings.members()[member].server.serial);
        Some(member)
    }
}
