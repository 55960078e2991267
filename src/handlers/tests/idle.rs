use super::*;
use crate::engine::Pause;

const IDLE: Option<CloseReason> = Some(CloseReason::Idle);

fn idle(options: &str) -> EmbeddedChannel {
    stream(&format!(r#"["line", {{ type = "idle", {options} }}, "discard"]"#))
}

/// Asserts that the channel is open just before `seconds` have passed, and closed once they have.
#[track_caller]
fn assert_closes_in(channel: &mut EmbeddedChannel, seconds: u32) {
    channel.advance(seconds * SECOND - SECOND / 100);
    assert_eq!(channel.close_reason(), None);
    channel.advance(SECOND / 100);
    assert_eq!(channel.close_reason(), IDLE);
}

#[test]
fn read_counts_from_the_last_read_whatever_is_written_and_says_why_it_closed() {
    let lines = logged(|| {
        let mut channel = idle(r#"read = "10s""#);
        channel.advance(7 * SECOND);
        channel.feed(b"line\n");
        channel.advance(7 * SECOND);
        channel.write(Message::Bytes(b"news"));
        assert_closes_in(&mut channel, 3);
    });
    assert!(lines[0].ends_with("nothing was read on=embedded peer=192.0.2.1:40000"), "{lines:?}");
}

#[test]
fn all_counts_from_the_last_read_or_write() {
    let mut channel = idle(r#"all = "10s""#);
    channel.advance(7 * SECOND);
    channel.feed(b"line\n");
    channel.advance(7 * SECOND);
    channel.write(Message::Bytes(b"news"));
    assert_closes_in(&mut channel, 10);
}

#[test]
fn heartbeats_are_frames_that_fill_silence_and_do_not_hold_off_all() {
    let mut channel = idle(r#"write = "3s", heartbeat = "PING", all = "10s""#);
    channel.advance(5 * SECOND);
    channel.write(Message::Bytes(b"news"));
    channel.advance(2 * SECOND);
    assert_eq!(channel.take_output(), b"PING\nnews\n");
    assert_closes_in(&mut channel, 8);
    assert_eq!(channel.take_output(), b"PING\nPING\nPING\n");
}

#[test]
fn heartbeats_do_not_pile_up_behind_a_stalled_peer() {
    let mut channel = idle(r#"write = "1s", heartbeat = "PING""#);
    channel.set_stalled(true);
    channel.advance(100 * SECOND);
    channel.set_stalled(false);
    assert_eq!(channel.take_output(), b"PING\n");
    channel.advance(SECOND);
    assert_eq!(channel.take_output(), b"PING\n");
}

#[test]
fn no_heartbeat_follows_the_end_of_output() {
    let mut channel = idle(r#"write = "1s", heartbeat = "PING""#);
    channel.event_loop.shutdown_output(channel.id(), CloseReason::ServerClosed);
    channel.advance(3 * SECOND);
    assert_eq!((channel.take_output(), channel.close_reason()), (vec![], None));
    assert_eq!(channel.counters().get(crate::stats::Dropped::Closed), 0);
}

#[test]
fn paused_time_is_not_silence() {
    let mut channel = idle(r#"read = "10s""#);
    channel.event_loop.pause(channel.id(), Pause::QUEUE);
    channel.advance(35 * SECOND);
    channel.event_loop.resume(channel.id(), Pause::QUEUE);
    assert_closes_in(&mut channel, 10);
}

#[test]
fn the_time_that_a_partner_waits_for_this_peer_is_not_silence() {
    let mut channel = idle(r#"read = "10s""#);
    let (client, server) = (channel.id(), channel.add_neighbour(Pipeline::default()));
    channel.event_loop.couple(client, server);
    for stalled in [true, false] {
        channel.set_stalled(stalled);
        channel.write(Message::Bytes(&[b'x'; 100_000]));
        channel.event_loop.apply_backpressure(server, client);
        channel.advance(if stalled { 35 * SECOND } else { Duration::ZERO });
    }
    assert_closes_in(&mut channel, 10);
}

#[test]
fn a_session_gets_heartbeats_as_datagrams_and_is_closed() {
    let mut channel =
        session(r#"[{ type = "idle", read = "5s", write = "2s", heartbeat = "" }, "discard"]"#);
    assert_closes_in(&mut channel, 5);
    assert_eq!(channel.take_writes(), [b"", b""]);
}

#[test]
fn it_starts_when_a_header_has_been_read() {
    let mut channel = stream(
        r#"[{ type = "proxy_protocol", trusted = "192.0.2.0/24" },
            { type = "idle", read = "2s" }, "echo"]"#,
    );
    channel.advance(4 * SECOND);
    channel.feed(b"PROXY UNKNOWN\r\n");
    assert_closes_in(&mut channel, 2);
}
