use std::sync::Arc;
use std::time::Duration;

use super::fake_io::FakeIo;
use super::{Lines, counts, new_pool, options};
use crate::engine::{ChannelId, FramingId, Message};
use crate::upstream::send::io::Progress;
use crate::upstream::send::link::Link;
use crate::upstream::send::reconnect::Loss;
use crate::upstream::{ConnectHandle, Pool};

/// An open link that has three frames queued, and whose kernel takes `window` bytes.
fn open_link(window: usize) -> (FakeIo, Arc<Pool>, Link) {
    let (mut io, pool) = (FakeIo::new(), new_pool(&options("a", "")));
    let server = &pool.members()[0].server;
    let mut link = Link::shared(server, None, io.now);
    link.opened(io.open(server, link.id(), window), None, true, io.now);
    link.queue().push_frames(Lines::new(["one", "two", "six"]).frames(FramingId::BARE), 0);
    (io, pool, link)
}

fn queued(link: &mut Link) -> Vec<u8> {
    link.queue().messages().flat_map(Message::parts).flatten().copied().collect()
}

#[test]
fn a_frame_counts_as_written_once_the_server_has_acknowledged_all_of_it() {
    let (mut io, pool, mut link) = open_link(10);
    io.acknowledges_at_once = false;
    link.write(&mut io, &pool);
    let written = [3, 1, 100, 0].map(|bytes| {
        io.sockets[0].transmit(bytes, 0);
        link.check_acks(&io, &pool);
        counts(&pool).1
    });
    assert_eq!(written, [0, 1, 2, 2]);
}

#[test]
fn a_connection_that_ends_at_any_byte_returns_the_unfinished_frames_whole() {
    for heartbeat in [&b""[..], b"ping\n"] {
        for window in 0..heartbeat.len() + 12 {
            let (mut io, pool, mut link) = open_link(window);
            io.write_bytes(ChannelId::numbered(0), heartbeat);
            link.write(&mut io, &pool);
            link.lost(
                &pool,
                Progress { written: window as u64, unacknowledged: 0 },
                Loss::Local,
                io.now,
            );
            let whole = window.saturating_sub(heartbeat.len()) / 4;
            assert_eq!((counts(&pool).1, &*queued(&mut link)), (whole, &b"onetwosix"[3 * whole..]));
        }
    }
}

#[test]
fn backoff_doubles_and_starts_again_only_after_a_connection_that_lasted() {
    let (mut io, pool, mut link) = open_link(0);
    let mut lose_after = |open_for| {
        link.opened(ChannelId::numbered(0), None, true, io.now);
        io.advance(Duration::from_millis(open_for));
        link.lost(&pool, Progress::default(), Loss::Local, io.now);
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
fn unacknowledged_frames_are_dropped_or_with_resend_queued_again_whole() {
    for (resends, written) in [false, true].into_iter().flat_map(|it| [(it, 9), (it, 12)]) {
        for acknowledged in 0..=written {
            let (mut io, pool, mut link) = open_link(written);
            link.set_resends(resends);
            link.write(&mut io, &pool);
            let end = Progress { written: written as u64, unacknowledged: written - acknowledged };
            link.lost(&pool, end, Loss::Local, io.now);
            let confirmed = acknowledged / 4;
            let dropped = if resends { 0 } else { written / 4 - confirmed };
            assert_eq!((counts(&pool).1, counts(&pool).2), (confirmed, dropped));
            assert_eq!(queued(&mut link), b"onetwosix"[3 * (confirmed + dropped)..]);
        }
    }
}
