//! What becomes of the requests that one link has written: a reply, another try or a failure. It also
//! judges the server by that.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::connection::{Connection, Received};
use super::context::Context;
use super::in_flight::Origin;
use super::io::Io;
use super::message::{Body, Notice, Request};
use super::outage::Outage;
use super::outcomes::Return;
use super::settings::Settings;
use super::stats::Tally;
use crate::engine::{Frames, Span};
use crate::stats::{Failure, Stat};
use crate::upstream::connect::dial::is_shortage;
use crate::upstream::server::Server;

/// A stream that pairs by id is replaced when this many rounds of requests in a row get no reply.
const SILENT_ROUNDS: u32 = 3;
/// Some servers close a connection after so many requests, whatever else is in flight on it.
const MOST_FREE_RETRIES: u32 = 64;

/// Why a connection ends.
#[derive(Clone, Copy)]
pub enum End<'a> {
    /// The daemon has no more use for it.
    Retired,
    TimedOut,
    /// The server has ended it, or broken the protocol.
    Lost(&'a io::Error),
    /// It never became usable.
    Unreachable(&'a io::Error),
}

pub struct Completion {
    pub server: Arc<Server>,
    /// Whether the link is a stream to a UDP server. That says nothing of the server's health.
    pub is_fallback: bool,
    pub outage: Outage,
    pub tally: Tally,
    /// The end of `gap`.
    pub next_write: Option<Instant>,
    /// Timeouts in a row, with no reply between them.
    silent_rounds: u32,
}

impl Completion {
    pub fn new(server: Arc<Server>, is_fallback: bool) -> Self {
        let (outage, tally) = Default::default();
        Self { server, is_fallback, outage, tally, next_write: None, silent_rounds: 0 }
    }

    /// Whether a request has timed out since the last reply.
    #[inline]
    pub fn is_silent(&self) -> bool {
        self.silent_rounds > 0
    }

    /// `frame` is `None` if it was too large. An error ends the connection.
    #[inline]
    pub fn receive<I: Io>(
        &mut self,
        cx: &mut Context<'_, I>,
        connection: &mut Connection,
        frame: Option<(Frames<'_>, &Span)>,
    ) -> io::Result<()> {
        let (now, payload) =
            (cx.io.now(), frame.map(|(frames, span)| &frames.data[span.payload()]));
        let received = connection.receive(payload, now);
        let body =
            || frame.map(|(frames, span)| Body::copy_of(frames, span, connection.framing().framer));
        match (received, cx.owner) {
            (Received::Reply(request, written), _) => {
                let latency = now - written;
                self.tally.count_reply(latency);
                cx.meter.note_reply(latency);
                self.note_answering(cx);
                match body() {
                    Some(body) => self.reply(cx, connection, request, body),
                    None => self.fail(cx, request, Failure::BadReply),
                }
            }
            (Received::Push, Some(owner)) => {
                body().into_iter().for_each(|it| cx.outcomes.tell(owner, Notice::Push(it)))
            }
            (Received::Internal, _) => cx.pool.note_connected(&self.server),
            (Received::Refused(words), _) => {
                return Err(io::Error::other(format!("the server says {words}")));
            }
            (unasked, _) => {
                self.tally.unasked += 1;
                cx.pool.counters.add(Stat::DiscardedReplyBytes, payload.map_or(0, <[u8]>::len));
                if let Received::OutOfStep = unasked {
                    return Err(io::Error::other(
                        "the server sent a reply that nothing had asked for",
                    ));
                }
                let (upstream, server) = (&cx.pool.name, self.server.identity());
                let is_late = matches!(unasked, Received::Stray { is_late: true });
                tracing::warn!(upstream, server, is_late, "reply dropped: no request waits for it");
            }
        }
        Ok(())
    }

    #[inline]
    fn note_answering<I: Io>(&mut self, cx: &mut Context<'_, I>) {
        self.outage.end();
        self.silent_rounds = 0;
        self.next_write = cx.settings.gap.map(|gap| cx.io.now() + gap);
        if self.server.health.is_in_doubt() && !self.is_fallback {
            cx.pool.note_replied(&self.server);
        }
    }

    #[inline]
    fn reply<I: Io>(
        &mut self,
        cx: &mut Context<'_, I>,
        connection: &Connection,
        mut request: Request,
        mut reply: Body,
    ) {
        let Settings { protocol, id, .. } = &*connection.settings;
        if request.is_from_datagram {
            reply = protocol
                .truncate(request.body.payload(), reply.payload())
                .map_or(reply, Body::bare);
        } else if connection.framing().is_datagram && protocol.is_truncated(reply.payload()) {
            request.waits_since = cx.io.now();
            return cx.outcomes.returned.push((request, Return::Truncated(self.server.serial)));
        }
        if let Some(id) = id {
            id.copy(request.body.payload(), reply.payload_mut());
        }
        cx.outcomes.tell(request.caller, Notice::Reply(request.ticket, reply));
    }

    pub fn fail<I: Io>(&self, cx: &mut Context<'_, I>, request: Request, failure: Failure) {
        cx.outcomes.fail(cx.pool, cx.settings, Some(&self.server), request, failure);
    }

    /// For a request that the server may have got. `is_free` does not count the try against it.
    fn retry_or_fail<I: Io>(
        &mut self,
        cx: &mut Context<'_, I>,
        mut request: Request,
        failure: Failure,
        is_free: bool,
    ) {
        let (allowed, history) =
            (if cx.owner.is_some() { 0 } else { cx.settings.retries }, request.history());
        if is_free && allowed > 0 && history.free_retries < MOST_FREE_RETRIES {
            history.free_retries += 1;
        } else if history.retries < allowed {
            history.retries += 1;
            request.note_tried(self.server.serial);
        } else {
            return self.fail(cx, request, failure);
        }
        self.tally.retries += 1;
        request.waits_since = cx.io.now();
        cx.outcomes.returned.push((request, Return::Again));
    }

    /// Gives up on the requests that are overdue, and returns whether the connection must be closed.
    #[cold]
    pub fn time_out<I: Io>(
        &mut self,
        cx: &mut Context<'_, I>,
        connection: &mut Connection,
    ) -> bool {
        let (now, timeout) = (cx.io.now(), cx.settings.timeout);
        let expired = connection.take_expired(now, timeout);
        let Some(newest) = expired.last().map(|sent| sent.at) else { return false };
        // A server that has answered a later request is alive, and only slow with this one.
        let is_silent = connection.last_reply().is_none_or(|reply| reply <= newest);
        let error = io::Error::new(io::ErrorKind::TimedOut, "a request timed out");
        for sent in expired {
            let Origin::Client(request) = sent.origin else { continue };
            self.tally.timeouts += 1;
            if is_silent {
                self.report_unanswered(cx, &error);
            }
            self.retry_or_fail(cx, request, Failure::Timeout, false);
        }
        self.next_write = cx.settings.gap.map(|gap| now + gap);
        self.silent_rounds += u32::from(is_silent);
        let is_dead = is_silent && self.silent_rounds.is_multiple_of(SILENT_ROUNDS);
        connection.pairs_by_order() || (is_dead && !connection.framing().is_datagram)
    }

    /// For what was in flight on a connection that has ended, after the kernel took `written` bytes.
    pub fn end<I: Io>(
        &mut self,
        cx: &mut Context<'_, I>,
        connection: Connection,
        written: u64,
        end: End<'_>,
    ) {
        let (has_answered, had_requests) =
            (connection.last_reply().is_some(), connection.len() > 0);
        let was_refused = !has_answered && connection.has_sent_one_datagram();
        match end {
            End::Unreachable(error) => self.note_unreachable(cx, error),
            End::Lost(error) if had_requests && !has_answered && cx.owner.is_none() => {
                self.outage.note_failure(cx.io.now());
                self.report_unanswered(cx, error);
            }
            End::Lost(_) if !has_answered => self.outage.pause(cx.io.now()),
            _ => {}
        }
        for (request, is_written) in connection.into_unanswered(written) {
            match end {
                End::Unreachable(_) if was_refused || !is_written => {
                    self.return_unreachable(cx, request)
                }
                _ if !is_written => cx.outcomes.returned.push((request, Return::Again)),
                _ => self.retry_or_fail(
                    cx,
                    request,
                    Failure::Lost,
                    has_answered && matches!(end, End::Lost(_)),
                ),
            }
        }
    }

    pub fn note_unreachable<I: Io>(&mut self, cx: &mut Context<'_, I>, error: &io::Error) {
        // A server that refuses one client's database or login is not failing.
        let is_clients_fault = cx.owner.is_some() && error.kind() == io::ErrorKind::Other;
        if self.is_fallback || is_clients_fault || is_shortage(error) {
            let (upstream, server) = (&cx.pool.name, self.server.identity());
            tracing::warn!(upstream, server, %error, "cannot open a connection for requests");
        } else {
            cx.io.report_unreachable(cx.pool, &self.server, error);
        }
        self.outage.note_failure(cx.io.now());
    }

    pub fn return_unreachable<I: Io>(&self, cx: &mut Context<'_, I>, mut request: Request) {
        request.note_tried(self.server.serial);
        let may_be_brief = self.outage.may_be_brief(cx.io.now(), cx.settings.timeout);
        cx.outcomes
            .returned
            .push((request, if may_be_brief { Return::Again } else { Return::Unreachable }));
    }

    fn report_unanswered<I: Io>(&self, cx: &mut Context<'_, I>, error: &io::Error) {
        if !self.is_fallback {
            cx.io.report_unanswered(cx.pool, &self.server, error);
        }
    }
}
