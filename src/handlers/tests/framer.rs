//! Framers in a pipeline, on the embedded channel.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::Duration;

use crate::engine::Frames;
use crate::engine::{
    CloseMode, Context, Edit, EmbeddedChannel, Event, HandlerRole, Inbound, Message, Pause,
    Pipeline,
};
use crate::framing::tests::framer;
use crate::handlers::frames::bad_frame::BadFrame;
use crate::handlers::frames::install::install;
use crate::stats::{CloseReason, Dropped, Stat};

const SECOND: Duration = Duration::from_secs(1);

/// The last handler: does `on_read` with each message, and flushes when a read is complete.
struct Tail<F>(F);

impl<F: FnMut(&mut Context<'_>, Message<'_>)> Inbound for Tail<F> {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        self.0(ctx, message);
    }

    fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
        if let Event::ReadComplete = event {
            ctx.flush();
        }
    }
}

fn echo(ctx: &mut Context<'_>, message: Message<'_>) {
    ctx.write(message);
}

/// Echoes the payloads, so that they are encoded.
fn echo_bare(ctx: &mut Context<'_>, message: Message<'_>) {
    let Message::Frames(frames) = message else { panic!("expected frames") };
    ctx.write(Message::Frames(Frames::bare(frames.data, frames.spans)));
}

fn stream(
    text: &str,
    on_read: impl FnMut(&mut Context<'_>, Message<'_>) + 'static,
) -> EmbeddedChannel {
    EmbeddedChannel::stream(|pipeline| {
        install(&framer(text), pipeline, false);
        pipeline.add("tail", Tail(on_read));
    })
}

fn datagram_echo(text: &str) -> EmbeddedChannel {
    EmbeddedChannel::datagram(|pipeline| {
        install(&framer(text), pipeline, true);
        pipeline.add("tail", Tail(echo));
    })
}

/// Echoes, and makes `edit` on the first frame.
fn edited(text: &str, edit: Edit) -> EmbeddedChannel {
    let mut edit = Some(edit);
    stream(text, move |ctx, message| {
        ctx.write(message);
        edit.take().into_iter().for_each(|edit| ctx.edit(edit));
    })
}

fn drops(channel: &EmbeddedChannel) -> String {
    let all = channel.counters().by_label::<Dropped>();
    let some = all.iter().filter(|(_, count)| **count > 0);
    Vec::from_iter(some.map(|(reason, count)| format!("{count} {reason}"))).join(", ")
}

#[test]
fn inherited_frames_pass_as_they_came_and_others_are_encoded() {
    for (mut channel, output) in
        [(stream("line", echo), &b"a\r\nb\nc\r\n"[..]), (stream("line", echo_bare), b"a\nb\nc\n")]
    {
        channel.feed(b"a\r\nb\nc\r");
        channel.feed(b"\n");
        assert_eq!(channel.take_output(), output);
        assert_eq!(
            [Stat::FramesIn, Stat::FramesOut].map(|stat| channel.counters().get(stat)),
            [3, 3]
        );
    }
}

#[test]
fn unframed_bytes_are_one_payload() {
    let mut channel = stream("varint", echo);
    channel.write(Message::Bytes(b"ping"));
    assert_eq!(channel.take_output(), b"\x04ping");
}

#[test]
fn the_first_frame_goes_alone_and_batches_are_bounded() {
    let sizes = Rc::new(RefCell::new(Vec::new()));
    let seen = sizes.clone();
    let mut channel =
        stream("line", move |_, message| seen.borrow_mut().push(message.payload_len()));
    channel.feed(&b"x\n".repeat(2000));
    assert_eq!(*sizes.borrow(), [1, 1024, 975]);
}

#[test]
fn a_batch_larger_than_the_encoders_buffer_arrives_whole() {
    let mut channel = stream("line", echo);
    let (data, lines) = ([b'x'; 100_000], Vec::from_iter((0..1000).map(|n| n * 100..n * 100 + 99)));
    let spans = Vec::from_iter(lines.into_iter().map(crate::engine::Span::bare));
    channel.write(Message::Frames(Frames::bare(&data, &spans)));
    assert_eq!(channel.take_output(), [&data[..99], b"\n"].concat().repeat(1000));
}

#[test]
fn a_framer_replaced_in_mid_buffer_hands_on_the_rest() {
    let input = b"hello\n\x03a\nb\x02\n\n\x05ab";
    for at in 1..input.len() {
        let mut successor = Pipeline::default();
        install(&framer("varint"), &mut successor, false);
        let mut channel = edited("line", Edit::Replace(HandlerRole::Framer.into(), successor));
        channel.feed(&input[..at]);
        channel.feed(&input[at..]);
        assert_eq!(channel.take_output(), b"hello\n\x03a\nb\x02\n\n");
        channel.feed(b"cde");
        assert_eq!(channel.take_output(), b"\x05abcde");
    }
}

#[test]
fn a_removed_framer_hands_on_its_unfinished_frame() {
    let mut channel = stream("line", echo);
    channel.feed(b"a\nbc");
    channel.event_loop.edit(channel.id(), Edit::Remove(HandlerRole::Framer.into()));
    channel.run();
    assert_eq!(channel.take_output(), b"a\nbc");
    assert_eq!(channel.channel().unwrap().held(), 0);
}

#[test]
fn a_framer_goes_on_after_an_edit_elsewhere() {
    let mut addition = Pipeline::default();
    addition.add(
        "twice",
        Tail(|ctx: &mut Context<'_>, message: Message<'_>| {
            ctx.write(message);
            ctx.write(message);
        }),
    );
    let mut channel = edited("line", Edit::AddAfter(HandlerRole::Framer.into(), addition));
    channel.feed(b"a\nb\nc");
    assert_eq!(channel.take_output(), b"a\nb\nb\n");
    channel.feed(b"\n");
    assert_eq!(channel.take_output(), b"c\nc\n");
}

#[test]
fn an_unencodable_payload_closes_from_inside_the_write_after_the_frames_before_it() {
    let mut channel = stream("line", echo_bare);
    channel.feed(&[&b"a\nb\nc\r\r\n"[..], &b"d\n".repeat(1500)].concat());
    assert_eq!(channel.take_output(), b"a\nb\n");
    assert_eq!(channel.close_reason(), Some(CloseReason::Unencodable));
    assert_eq!(drops(&channel), "1500 closed, 1 unencodable");
    assert_eq!(
        [Stat::FramesIn, Stat::FramesOut].map(|stat| channel.counters().get(stat)),
        [1503, 2]
    );
}

#[test]
fn a_bad_frame_closes_after_the_replies_to_earlier_ones() {
    for (text, reason, dropped) in [
        ("json max_frame = 3", CloseReason::Oversize, "1 oversize"),
        ("json max_frame = 3, on_oversize = 'skip'", CloseReason::Corrupt, "1 corrupt, 1 oversize"),
    ] {
        let mut channel = stream(text, echo);
        channel.set_stalled(true);
        channel.feed(b"[1][22],[3]");
        channel.set_stalled(false);
        assert_eq!(channel.take_output(), b"[1]\n");
        assert_eq!((channel.close_reason(), &*drops(&channel)), (Some(reason), dropped));
    }
}

#[test]
fn an_unfinished_frame_is_counted_once_however_the_connection_ends() {
    let endings: [fn(&mut EmbeddedChannel); 3] = [
        EmbeddedChannel::end_input,
        |channel| channel.advance(60 * SECOND),
        |channel| channel.event_loop.close(channel.id(), CloseReason::Killed, CloseMode::Immediate),
    ];
    for end in endings {
        let mut channel = stream("line", echo);
        channel.feed(b"a\nb");
        end(&mut channel);
        channel.run();
        assert_eq!(drops(&channel), "1 unfinished");
        channel.event_loop.close(channel.id(), CloseReason::Killed, CloseMode::Immediate);
        channel.run();
        assert_eq!((&*channel.take_output(), &*drops(&channel)), (&b"a\n"[..], "1 unfinished"));
    }
}

#[test]
fn flush_partial_passes_on_the_senders_last_line_but_not_a_truncated_one() {
    let mut channel = stream("line flush_partial = true", echo);
    channel.feed(b"a\r\nb");
    channel.end_input();
    assert_eq!((&*channel.take_output(), &*drops(&channel)), (&b"a\r\nb\n"[..], ""));

    let mut channel = stream("line flush_partial = true", echo);
    channel.feed(b"a\nb");
    channel.event_loop.end_input_early(channel.id());
    channel.run();
    assert_eq!((&*channel.take_output(), &*drops(&channel)), (&b"a\n"[..], "1 unfinished"));
}

#[test]
fn frame_timeout_counts_only_unpaused_silence_inside_a_frame() {
    let mut channel = stream("line frame_timeout = '10s'", echo);
    channel.feed(b"a");
    channel.feed(b"\n");
    channel.advance(100 * SECOND);
    for _ in 0..3 {
        channel.feed(b"b");
        channel.advance(9 * SECOND);
    }
    channel.event_loop.pause(channel.id(), Pause::QUEUE);
    channel.advance(100 * SECOND);
    channel.event_loop.resume(channel.id(), Pause::QUEUE);
    channel.advance(9 * SECOND);
    assert_eq!(channel.close_reason(), None);
    channel.advance(SECOND);
    assert_eq!(channel.close_reason(), Some(CloseReason::FrameTimeout));
}

#[test]
fn frame_timeout_can_be_turned_off() {
    let mut channel = stream("line frame_timeout = 'off'", echo);
    channel.feed(b"a");
    channel.advance(10_000 * SECOND);
    assert_eq!(channel.close_reason(), None);
}

#[test]
fn memory_is_held_and_declared_only_inside_a_frame() {
    let mut channel = stream("line", |_, _| {});
    channel.feed(&[b'x'; 5000]);
    assert_eq!(channel.channel().unwrap().held(), 8192);
    channel.feed(b"\n");
    assert_eq!(channel.channel().unwrap().held(), 0);
}

#[test]
fn a_fault_is_logged_with_peer_offset_and_reason() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let log = Mutex::new(file.reopen().unwrap());
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(log).finish();
    // With only one dispatcher alive, another test's thread can disable a log call for all threads.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(subscriber, || {
        let mut channel = stream("mllp", echo);
        channel.feed(b"\x0bA\x1c\r");
        channel.feed(b"\x0bB\x1c\rMSH");
    });
    let log = std::fs::read_to_string(file).unwrap();
    let expected = format!("peer={} offset=8 reason=stray bytes", EmbeddedChannel::PEER);
    assert!(log.contains(&expected), "{log}");
}

#[test]
fn a_datagram_is_one_frame() {
    let mut channel = datagram_echo("syslog max_frame = 8");
    for datagram in ["3 a\nb\n", "too long!", "", "c"] {
        channel.feed(datagram.as_bytes());
    }
    assert_eq!(channel.take_writes(), [&b"3 a\nb\n"[..], b"", b"c"]);
    assert_eq!((channel.close_reason(), &*drops(&channel)), (None, "1 oversize"));
}

#[test]
fn line_splits_a_datagram_whose_end_closes_the_last_frame() {
    let mut channel = datagram_echo("line max_frame = 3");
    for datagram in ["a\r\nlong\nb", "c\n", "d\nlong", "e"] {
        channel.feed(datagram.as_bytes());
    }
    assert_eq!(channel.take_writes(), [b"a", b"b", b"c", b"d", b"e"]);
    assert_eq!((channel.close_reason(), &*drops(&channel)), (None, "2 oversize"));
}

#[test]
fn corrupt_framing_drops_only_the_rest_of_its_datagram() {
    let mut channel = datagram_echo("delimiter start = '<', delimiters = '>'");
    channel.feed(b"<a>?<b>");
    channel.feed(b"<c");
    assert_eq!(channel.take_writes(), [b"a", b"c"]);
    assert_eq!((channel.close_reason(), &*drops(&channel)), (None, "1 corrupt"));
}

#[test]
fn skipping_goes_on_in_a_datagram_too() {
    let mut channel = datagram_echo("delimiter start = '<', delimiters = '>', on_corrupt = 'skip'");
    channel.feed(b"<a>??<b>?");
    assert_eq!(channel.take_writes(), [b"a", b"b"]);
    assert_eq!(drops(&channel), "2 corrupt");
}

#[test]
fn silence_after_padding_or_skipped_bytes_is_no_timeout() {
    for (text, parts, dropped) in [
        ("syslog", ["<1>a\n\0", " ", " "], ""),
        ("json on_corrupt = 'skip'", ["[1]st", "r", "ay"], "1 corrupt"),
    ] {
        let mut channel = stream(text, echo);
        for part in parts {
            channel.feed(part.as_bytes());
            channel.advance(100 * SECOND);
        }
        assert_eq!(channel.close_reason(), None);
        channel.end_input();
        assert_eq!(drops(&channel), dropped);
    }
}

#[test]
fn a_handler_that_awaits_replies_takes_over_the_close_and_gets_no_more_frames() {
    struct AwaitsReplies;
    impl Inbound for AwaitsReplies {
        fn event(&mut self, ctx: &mut Context<'_>, event: Event<'_>) {
            if let Event::User(event) = event {
                assert_eq!(
                    event.downcast_ref().map(BadFrame::take_over),
                    Some(CloseReason::Corrupt)
                );
            }
            ctx.fire(event);
        }
    }
    let mut channel = EmbeddedChannel::stream(|pipeline| {
        install(&framer("json"), pipeline, false);
        pipeline.add("awaits", AwaitsReplies).add("tail", Tail(echo));
    });
    channel.feed(b"[1]?[2]");
    channel.feed(b"[3]");
    channel.advance(100 * SECOND);
    channel.write(Message::Bytes(b"[4]"));
    assert_eq!((&*channel.take_output(), channel.close_reason()), (&b"[1]\n[4]\n"[..], None));
    assert_eq!((&*drops(&channel), channel.counters().get(Stat::LostBytes)), ("1 corrupt", 3));
}
