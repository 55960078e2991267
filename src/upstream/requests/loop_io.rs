//! Connects dispatchers to a real event loop.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::io::{ChannelState, ConnectRequest, Io, LinkEvent};
use super::lane::Lane;
use super::link_handler::{LinkHandler, report};
use super::registry;
use crate::engine::{ChannelId, CloseMode, EventLoop, Frames, Message, Pause, Pipeline};
use crate::stats::CloseReason;
use crate::upstream::connect::dial::{ConnectHandle, Dial};
use crate::upstream::monitor;
use crate::upstream::pool::Pool;
use crate::upstream::server::Server;
use crate::upstream::server_list::Member;
use crate::values::Address;

impl Io for EventLoop {
    #[inline]
    fn now(&self) -> Instant {
        EventLoop::now(self)
    }

    fn connect(&mut self, request: ConnectRequest<'_>) -> ConnectHandle {
        let ConnectRequest { lane, id, pool, settings, member, is_fallback } = request;
        let (framing, handle) = (settings.framing(is_fallback).clone(), ConnectHandle::default());
        let Member { server, bootstrap, .. } = &settings.members()[member];
        let dial = Dial {
            pool: pool.clone(),
            server_list: settings.snapshot.server_list.clone(),
            member,
            bootstrap: Some(bootstrap.to_shared(true)),
            client: None,
            check_timeout: None,
            handle: handle.clone(),
            address: server.address.endpoint().filter(|_| is_fallback).cloned().map(Address::Tcp),
        };
        dial.start(self, move |event_loop, outcome| match outcome {
            Ok(dialled) => {
                let mut pipeline = Pipeline::default();
                (framing.protocol.handlers)(&mut pipeline, framing.is_datagram);
                pipeline.add("requests", LinkHandler::new(lane, id));
                dialled.start(event_loop, pipeline);
                // Nothing is written before the end of the turn, when the handlers are in place.
                report(event_loop, lane, id, LinkEvent::Opened(dialled.id));
            }
            Err(error) => {
                report(event_loop, lane, id, LinkEvent::Ended { written: 0, error: Some(&error) })
            }
        });
        handle
    }

    fn cancel_connect(&mut self, handle: &ConnectHandle) {
        handle.cancel(self);
    }

    #[inline]
    fn state(&self, channel: ChannelId) -> ChannelState {
        let state = self.channel(channel).map(|channel| ChannelState {
            written: channel.totals().bytes_out,
            queued: channel.queued(),
            is_writable: channel.is_writable(),
            is_inside_frame: channel.held() > channel.queued(),
            peer: channel.peer().0.map(|peer| peer.ip()),
        });
        state.unwrap_or_default()
    }

    fn write(&mut self, channel: ChannelId, frames: Frames<'_>) {
        EventLoop::write(self, channel, Message::Frames(frames));
        self.flush_now(channel);
    }

    fn end_output(&mut self, channel: ChannelId) {
        self.shutdown_output(channel, CloseReason::ClientClosed);
    }

    fn set_paused(&mut self, channel: ChannelId, is_paused: bool) {
        match is_paused {
            true => self.pause(channel, Pause::BACKPRESSURE),
            false => self.resume(channel, Pause::BACKPRESSURE),
        }
    }

    fn close(&mut self, channel: ChannelId, reason: CloseReason, mode: CloseMode) {
        EventLoop::close(self, channel, reason, mode);
    }

    fn report_unreachable(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &io::Error) {
        monitor::report_failure(self, pool, server, error);
    }

    fn report_unanswered(&mut self, pool: &Arc<Pool>, server: &Arc<Server>, error: &io::Error) {
        monitor::report_unanswered(self, pool, server, error);
    }

    #[inline]
    fn coalesce(&mut self) {
        EventLoop::coalesce(self);
    }

    #[inline]
    fn poll_soon(&mut self, lane: Lane) {
        registry::find(self, lane).into_iter().for_each(|shared| self.at_turn_end(shared));
    }

    fn poll_at(&mut self, lane: Lane, deadline: Instant) {
        self.schedule(
            deadline.saturating_duration_since(EventLoop::now(self)),
            move |event_loop| {
                registry::find(event_loop, lane)
                    .inspect(|shared| shared.dispatcher.borrow_mut().wake(event_loop));
            },
        );
    }
}
