use std::sync::Arc;
use std::time::Duration;

use super::fake_io::{FakeIo, SocketState};
use super::{Lines, counts, new_pool, options};
use crate::engine::{ChannelId, FramingId, Message};
use crate::upstream::send::io::Io;
use crate::upstream::send::link::Link;
use crate::upstream::{ConnectHandle, Pool};

/// An open link that has three frames queued, and whose kernel takes `window` bytes.
fn open_link(window: usize) -> (FakeIo, Arc<Pool>, Link) {
    let (mut io, pool) = (FakeIo::new(), new_pool(&options("a", "")));
    let server = &pool.members()[0].server;
    let mut link = Link::shared(server, None, io.now);
    link.opened(io.open(server, link.id(), window), io.now);
    link.queue().push_frames(Lines::new(["one", "two", "six"]).frames(FramingId::BARE), 0);
    (io, pool, link)
}

fn queued(link: &mut Link) -> Vec<u8> {
    link.queue().messages().flat_map(Message::parts).flatten().copied().collect()
}

#[test]
fn a_batch_counts_as_written_once_the_kernel_has_all_of_it() {
    let (mut io, pool, mut link) = open_link(11);
    assert!(link.write(&mut io, &pool).is_some());
    assert_eq!(counts(&pool).1, 0);
    io.widen(0, 1);
    link.confirm_written(&io, &pool);
    assert_eq!((counts(&pool).1, link.is_empty()), (3, true));
}

#[test]
fn a_connection_that_ends_at_any_byte_returns_the_unfinished_frames_whole() {
    for heartbeat in [&b""[..], b"ping\n"] {
        for window in 0..heartbeat.len() + 12 {
            let (mut io, pool, mut link) = open_link(window);
            io.write(ChannelId::numbered(0), Message::Bytes(heartbeat));
            link.write(&mut io, &pool);
            link.lost(&pool, window as u64, io.now);
            let whole = window.saturating_sub(heartbeat.len()) / 4;
            assert_eq!((counts(&pool).1, &*queued(&mut link)), (whole, &b"onetwosix"[3 * whole..]));
        }
    }
}

#[test]
fn backoff_doubles_and_starts_again_only_after_a_connection_that_lasted() {
    let (mut io, pool, mut link) = open_link(0);
    let mut lose_after = |open_for| {
        link.opened(ChannelId::numbered(0), io.now);
        io.advance(Duration::from_millis(open_for));
        link.lost(&pool, 0, io.now);
        link.connect_if_due(io.now, |_| -> ConnectHandle { panic!("a connect without backoff") });
        (link.deadline().unwrap() - io.now).as_millis()
    };
    assert_eq!(
        [0, 0, 0, 0, 1999, 0, 0].map(&mut lose_after),
        [100, 200, 400, 800, 1600, 2000, 2000]
    );
    assert_eq!(lose_after(2000), 100);
}

#[test]
fn a_draining_link_finishes_its_batch_and_closes_in_order() {
    let (mut io, pool, mut link) = open_link(5);
    link.write(&mut io, &pool);
    link.drain(&mut io, &pool);
    link.finish_draining(&mut io, &pool);
    assert!(!link.is_closed());
    io.widen(0, 100);
    link.finish_draining(&mut io, &pool);
    assert_eq!(
        (link.is_closed(), io.sockets[0].state, counts(&pool).1),
        (true, SocketState::Closed, 3)
    );
}

#[test]
fn a_draining_link_whose_server_reads_nothing_is_reset_and_returns_its_frames() {
    let (mut io, pool, mut link) = open_link(5);
    link.write(&mut io, &pool);
    link.drain(&mut io, &pool);
    io.advance(Duration::from_secs(10));
    link.finish_draining(&mut io, &pool);
    assert_eq!((io.sockets[0].state, &*queued(&mut link)), (SocketState::Reset, &b"twosix"[..]));
}
