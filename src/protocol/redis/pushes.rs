//! Tells replies from what Redis sends unasked, which in RESP2 look alike.

use super::command::Command;
use super::resp::{take_header, take_string, take_value};
use crate::protocol::{FrameKind, ReplySorter};

/// The names of the commands and their confirmations, for channels, patterns and shard channels.
const SUBSCRIBE: [&str; 3] = ["subscribe", "psubscribe", "ssubscribe"];
const UNSUBSCRIBE: [&str; 3] = ["unsubscribe", "punsubscribe", "sunsubscribe"];
const MESSAGE: [&str; 3] = ["message", "pmessage", "smessage"];

/// What one connection is subscribed to.
#[derive(Default)]
pub struct Subscriptions {
    /// How many of each sort, in the order of [`SUBSCRIBE`].
    counts: [usize; 3],
    /// The confirmations that the oldest request has had.
    confirmations: usize,
    /// In RESP2 an array is a push only while there are subscriptions.
    is_resp2: bool,
    is_monitoring: bool,
}

impl ReplySorter for Subscriptions {
    #[inline]
    fn sort(&mut self, request: Option<&[u8]>, frame: &[u8]) -> FrameKind {
        match frame {
            [b'+', b'0'..=b'9', ..] if self.is_monitoring => FrameKind::Push,
            b"+OK\r\n" => {
                const MONITOR: &[u8] = b"*1\r\n$7\r\nMONITOR\r\n";
                self.is_monitoring |= request.is_some_and(|it| it.eq_ignore_ascii_case(MONITOR));
                FrameKind::Reply
            }
            [b'*', ..] => self.sort_array(request, frame).unwrap_or(FrameKind::Reply),
            [b'>', ..] => self.sort_array(request, frame).unwrap_or(FrameKind::Push),
            _ => FrameKind::Reply,
        }
    }
}

impl Subscriptions {
    /// `None` if the frame has nothing to do with subscriptions.
    fn sort_array(&mut self, request: Option<&[u8]>, mut frame: &[u8]) -> Option<FrameKind> {
        let kind = frame[0];
        take_header(&mut frame, kind)?;
        let word = take_string(&mut frame)?;
        let position = |names: [&str; 3]| names.iter().position(|name| name.as_bytes() == word);
        if position(MESSAGE).is_some() {
            return (self.is_resp2 && self.counts != [0; 3]).then_some(FrameKind::Push);
        }
        let sort = position(SUBSCRIBE).or(position(UNSUBSCRIBE))?;
        let command =
            Command::parse(request?).ok()?.filter(|it| it.name.eq_ignore_ascii_case(word))?;
        take_value(&mut frame)?;
        let total = take_header(&mut frame, b':')?;
        // Redis reports channels and patterns as one sum.
        let others = if sort < 2 { self.counts[1 - sort] } else { 0 };
        (self.counts[sort], self.is_resp2) = (total.saturating_sub(others), kind == b'*');
        self.confirmations += 1;
        let is_last = match command.count {
            0 => self.counts[sort] == 0,
            names => self.confirmations == names,
        };
        if is_last {
            self.confirmations = 0;
        }
        Some(if is_last { FrameKind::Reply } else { FrameKind::Push })
    }
}
