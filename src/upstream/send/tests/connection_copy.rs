use std::sync::Arc;

use super::fake_io::{FakeIo, SocketState};
use super::{Lines, counts, new_pool, options, protocol};
use crate::engine::{FramingId, Message};
use crate::stats::{Dropped, Stat};
use crate::upstream::Pool;
use crate::upstream::frame_encoder::FrameEncoder;
use crate::upstream::send::ConnectionCopy;
use crate::upstream::send::io::{LinkId, Progress};

struct Mirror {
    io: FakeIo,
    pool: Arc<Pool>,
    copy: ConnectionCopy,
}

impl Mirror {
    fn new(keys: &str) -> Self {
        let pool = new_pool(&options("a", keys));
        Self { io: FakeIo::new(), copy: ConnectionCopy::new(&pool), pool }
    }

    fn connect(&mut self, window: usize) {
        let server = &self.pool.members()[0].server;
        let channel = self.io.open(server, LinkId::unique(), window);
        let encoder = FrameEncoder::new(&self.pool.server_list(), &protocol("line"));
        self.copy.connected(&mut self.io, server, channel, encoder);
    }

    fn send(&mut self, payloads: &[&str]) {
        self.copy.send(&mut self.io, Message::Frames(Lines::new(payloads).frames(FramingId::BARE)));
    }
}

#[test]
fn what_came_while_connecting_is_written_before_the_close() {
    let mut mirror = Mirror::new("");
    mirror.send(&["a", "b"]);
    mirror.copy.client_ended(&mut mirror.io, false);
    mirror.connect(100);
    mirror.copy.closed(&mut mirror.io, Progress { written: 4, unacknowledged: 0 });
    let socket = &mirror.io.sockets[0];
    assert_eq!((&*socket.written, socket.state), (&b"a\nb\n"[..], SocketState::Closed));
    assert_eq!((counts(&mirror.pool), mirror.io.charged), ((2, 2, 0), 0));
}

#[test]
fn a_copy_that_is_behind_drops_frames_and_takes_no_room_from_the_main_path() {
    let mut mirror = Mirror::new("queue = 30");
    mirror.connect(0);
    ["a", "b", "c"].iter().for_each(|frame| mirror.send(&[frame]));
    let pool = &mirror.pool;
    assert_eq!((pool.counters.get(Dropped::QueueFull), pool.mirrored.frames()), (1, 2));
    assert_eq!((pool.unassigned.bytes(), pool.members()[0].server.queued.bytes()), (0, 0));
}

#[test]
fn an_unframed_copy_that_is_behind_is_reset() {
    let mut mirror = Mirror::new("queue = 4");
    mirror.connect(0);
    (0..2).for_each(|_| mirror.copy.send(&mut mirror.io, Message::Bytes(b"12345")));
    assert_eq!((mirror.copy.has_ended(), mirror.io.sockets[0].state), (true, SocketState::Reset));
    mirror.copy.closed(&mut mirror.io, Progress::default());
    assert_eq!(
        (mirror.pool.counters.get(Stat::MirrorsEnded), mirror.pool.mirrored.bytes()),
        (1, 0)
    );
}

#[test]
fn a_close_inside_a_batch_counts_each_frame() {
    let mut mirror = Mirror::new("");
    mirror.connect(5);
    mirror.send(&["a", "b", "c"]);
    mirror.send(&["d"]);
    mirror.copy.closed(&mut mirror.io, Progress { written: 5, unacknowledged: 2 });
    assert_eq!((counts(&mirror.pool), mirror.io.charged), ((4, 1, 3), 0));
    assert_eq!(mirror.pool.counters.get(Dropped::Unacknowledged), 1);
}

#[test]
fn a_frame_that_cannot_be_encoded_ends_the_copy_after_those_before_it() {
    let mut mirror = Mirror::new("");
    mirror.connect(100);
    mirror.send(&["a", "b\nb", "c"]);
    mirror.copy.check_acks(&mut mirror.io);
    let socket = &mirror.io.sockets[0];
    assert_eq!((&*socket.written, socket.state), (&b"a\n"[..], SocketState::Closed));
    assert_eq!(
        (counts(&mirror.pool), mirror.pool.counters.get(Dropped::Unencodable)),
        ((3, 1, 2), 1)
    );
}
