//! The handshake with an HTTP CONNECT proxy.

use std::io;
use std::time::Duration;

use crate::engine::{ChannelId, CloseMode, Context, Event, EventLoop, Inbound, Message, Pipeline};
use crate::stats::CloseReason;
use crate::values::Endpoint;

pub const NAME: &str = "tunnel";

const LONGEST_RESPONSE: usize = 16 << 10;

type Callback = Box<dyn FnOnce(&mut EventLoop, io::Result<ChannelId>)>;

struct Tunnel {
    request: String,
    timeout: Option<Duration>,
    /// The response so far; once that is complete, the server's first bytes.
    input: Vec<u8>,
    callback: Option<Callback>,
}

/// Asks for a tunnel to `target`. After a success, replace the handler [`NAME`] with the real ones.
pub fn pipeline(
    target: &Endpoint,
    timeout: Option<Duration>,
    callback: impl FnOnce(&mut EventLoop, io::Result<ChannelId>) + 'static,
) -> Pipeline {
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n");
    let mut pipeline = Pipeline::default();
    pipeline.add(
        NAME,
        Tunnel { request, timeout, input: Vec::new(), callback: Some(Box::new(callback)) },
    );
    pipeline
}

impl Tunnel {
    fn finish(&mut self, ctx: &mut Context<'_>, outcome: Result<(), String>) {
        let Some(callback) = self.callback.take() else { return };
        if outcome.is_err() {
            ctx.close(CloseReason::ConnectFailed, CloseMode::Graceful);
        }
        let outcome = outcome
            .map(|()| ctx.id())
            .map_err(|what| io::Error::other(format!("the proxy {what}")));
        ctx.event_loop.defer(|event_loop| callback(event_loop, outcome));
    }

    /// `None` until the final response is complete.
    fn parse(&mut self) -> Option<Result<(), String>> {
        loop {
            let mut headers = [httparse::EMPTY_HEADER; 128];
            let mut response = httparse::Response::new(&mut headers);
            let head = &self.input[..self.input.len().min(LONGEST_RESPONSE)];
            let (length, code) = match response.parse(head) {
                Ok(httparse::Status::Complete(length)) => {
                    (length, response.code.unwrap_or_default())
                }
                Ok(httparse::Status::Partial) if head.len() < LONGEST_RESPONSE => return None,
                Ok(httparse::Status::Partial) => {
                    return Some(Err("sent a response past 16 KiB".into()));
                }
                Err(error) => return Some(Err(format!("sent a bad response: {error}"))),
            };
            self.input.drain(..length);
            match code {
                100..200 => {}
                200..300 => return Some(Ok(())),
                _ => return Some(Err(format!("answered {code}"))),
            }
        }
    }
}

impl Inbound for Tunnel {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let Message::Bytes(bytes) = message else { return };
        self.input.extend_from_slice(bytes);
        // What follows the response is the server's, whatever it looks like.
        if let Some(outcome) = self.callback.is_some().then(|| self.parse()).flatten() {
            self.finish(ctx, outcome);
        }
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Active => {
                ctx.write(Message::Bytes(self.request.as_bytes()));
                ctx.flush();
                if let Some(timeout) = self.timeout {
                    ctx.set_timer(ctx.channel().opened() + timeout);
                }
            }
            Event::InputClosed | Event::Inactive(_) => {
                self.finish(ctx, Err("closed the connection".into()))
            }
            _ => {}
        }
    }

    fn timer(&mut self, ctx: &mut Context<'_>) {
        self.finish(ctx, Err("did not answer in time".into()));
    }

    fn removed(&mut self, ctx: &mut Context<'_>) {
        ctx.fire(Event::Active);
        if !self.input.is_empty() {
            ctx.fire_read(Message::Bytes(&self.input));
            ctx.fire(Event::ReadComplete);
        }
    }
}
