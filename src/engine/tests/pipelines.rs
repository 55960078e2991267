//! Dispatch, edits and panics.

use super::*;
use crate::engine::channel::buffers::READ_BUFFER;

#[test]
fn events_run_to_the_tail_and_writes_back_from_their_handler() {
    let journal = Journal::default();
    let mut channel = EmbeddedChannel::stream(|pipeline| {
        *pipeline = journal.probes(&["a", "b"]);
        pipeline.add("echo", on_read(echo));
        pipeline.apply(Edit::AddAfter("echo".into(), journal.probes(&["c"])));
    });
    assert_eq!(journal.take(), "a added, b added, c added, a Active, b Active, c Active");
    channel.feed(b"x");
    assert_eq!(journal.take(), "a read, b read, b write, a write");
    channel.event_loop.notify(channel.id(), "news");
    channel.run();
    assert_eq!(journal.take(), "a news, b news, c news");
}

#[test]
fn edits_make_their_lifecycle_calls_and_move_both_halves() {
    let journal = Journal::default();
    let mut channel = journal.channel(&["a", "b"]);
    for (edit, expected) in [
        (Edit::AddAfter("a".into(), journal.probes(&["c"])), "c added, b write, c write, a write"),
        (
            Edit::AddBefore("a".into(), journal.probes(&["d"])),
            "d added, b write, c write, a write, d write",
        ),
        (Edit::Remove("a".into()), "a removed, b write, c write, d write"),
        (
            Edit::Replace("c".into(), journal.probes(&["e"])),
            "e added, c removed, b write, e write, d write",
        ),
        (Edit::Replace("none".into(), journal.probes(&["f"])), "b write, e write, d write"),
    ] {
        channel.event_loop.edit(channel.id(), edit);
        channel.run();
        channel.write(Message::Bytes(b"x"));
        assert_eq!(journal.take(), expected);
    }
}

#[test]
fn an_edit_waits_for_the_end_of_the_dispatch() {
    let journal = Journal::default();
    let mut channel = EmbeddedChannel::stream(|pipeline| {
        let editor = on_read(|ctx, message| {
            ctx.edit(Edit::Remove("a".into()));
            ctx.fire_read(message);
        });
        pipeline
            .add("editor", editor)
            .apply(Edit::AddAfter("editor".into(), journal.probes(&["a"])));
    });
    channel.feed(b"x");
    assert_eq!(journal.take(), "a added, a Active, a read, a removed");
}

#[test]
fn a_removed_handler_takes_its_timer_and_its_held_bytes_along() {
    let mut channel = EmbeddedChannel::stream(|pipeline| {
        let holder = on_read(|ctx, _| {
            ctx.set_held(100);
            ctx.set_timer(ctx.now() + SECOND);
        });
        pipeline.add("holder", holder);
    });
    let state = |channel: &EmbeddedChannel| {
        let event_loop = &channel.event_loop;
        let held = (channel.channel().unwrap().held(), event_loop.core.budget.shared().used());
        (held, event_loop.core.timers.next_deadline().is_some())
    };
    channel.feed(b"x");
    assert_eq!(state(&channel), ((100, 100), true));
    channel.event_loop.edit(channel.id(), Edit::Remove("holder".into()));
    channel.run();
    assert_eq!(state(&channel), ((0, 0), false));
}

#[test]
fn a_close_from_inside_a_write_keeps_what_was_written() {
    struct Last;
    impl Outbound for Last {
        fn write(&mut self, ctx: &mut OutboundContext<'_>, message: Message<'_>) {
            ctx.write(message);
            ctx.close(CloseReason::Finished, CloseMode::Graceful);
        }
    }
    let journal = Journal::default();
    let mut channel = EmbeddedChannel::stream(|pipeline| {
        pipeline.add_duplex("last", Probe("a", journal.clone()), Last).add("echo", on_read(echo));
    });
    channel.feed(b"x");
    channel.feed(b"y");
    assert_eq!(journal.take(), "a added, a Active, a read, a Inactive(Finished)");
    assert_eq!(channel.take_output(), b"x");
}

#[test]
fn a_panic_costs_only_the_channel_of_its_handler() {
    struct Faulty;
    impl Inbound for Faulty {}
    impl Outbound for Faulty {
        fn write(&mut self, _ctx: &mut OutboundContext<'_>, _message: Message<'_>) {
            panic!("on purpose");
        }
    }
    let mut channel = EmbeddedChannel::stream(|_| ());
    let mut faulty = Pipeline::default();
    faulty.add_duplex("faulty", Faulty, Faulty);
    let victim = channel.add_neighbour(faulty);
    let mut healthy = Pipeline::default();
    healthy.add(
        "healthy",
        on_read(move |ctx, message| {
            ctx.event_loop.write(victim, message);
            ctx.event_loop.defer(|_| panic!("on purpose"));
            echo(ctx, message);
        }),
    );
    channel.event_loop.start(channel.id(), healthy);
    channel.feed(b"x");
    channel.feed(b"y");
    assert!(channel.event_loop.channel(victim).is_none());
    assert_eq!(channel.counters().get(CloseReason::Panic), 1);
    assert_eq!((channel.take_output(), channel.close_reason()), (b"xy".into(), None));
}

#[test]
fn a_panic_in_a_read_leaves_the_loop_able_to_read() {
    let mut channel = EmbeddedChannel::stream(|pipeline| {
        pipeline.add("faulty", on_read(|_, _| panic!("on purpose")));
    });
    let neighbour = channel.add_neighbour(Pipeline::default());
    channel.feed(b"x");
    assert_eq!(channel.close_reason(), Some(CloseReason::Panic));
    assert!(channel.event_loop.channel(neighbour).is_some_and(|channel| !channel.is_closing()));
    assert_eq!(channel.event_loop.read_buffer.len(), READ_BUFFER);
}

/// A channel whose last handler answers each read with `action`, which goes through the loop.
fn writing_to_itself(
    journal: &Journal,
    action: impl Fn(&mut EventLoop, ChannelId, Message<'_>) + 'static,
) -> EmbeddedChannel {
    let channel = EmbeddedChannel::stream(|pipeline| {
        *pipeline = journal.probes(&["a"]);
        pipeline.add("self", on_read(move |ctx, message| action(ctx.event_loop, ctx.id, message)));
    });
    journal.take();
    channel
}

#[test]
fn a_write_to_a_running_pipeline_follows_the_dispatch() {
    let journal = Journal::default();
    let mut channel = writing_to_itself(&journal, |event_loop, id, message| {
        event_loop.write(id, message);
        event_loop.write(id, Message::Frames(Frames::bare(b"-y-z", &[1..2, 3..4].map(Span::bare))));
        event_loop.flush(id);
    });
    channel.feed(b"x");
    assert_eq!(journal.take(), "a read, a write, a write");
    assert_eq!(channel.take_output(), b"xyz");
}

#[test]
fn a_flush_promise_and_a_graceful_close_wait_for_a_postponed_write() {
    let journal = Journal::default();
    let noted = journal.clone();
    let mut channel = writing_to_itself(&journal, move |event_loop, id, message| {
        let noted = noted.clone();
        event_loop.write(id, message);
        event_loop.on_flushed(id, move |_, done| noted.note(format!("flushed {done}")));
        event_loop.close(id, CloseReason::Finished, CloseMode::Graceful);
    });
    channel.feed(b"x");
    assert_eq!(journal.take(), "a read, a write, a Inactive(Finished), flushed true");
    assert_eq!(channel.take_output(), b"x");
}

#[test]
fn a_half_close_waits_for_a_postponed_write() {
    let mut channel = writing_to_itself(&Journal::default(), |event_loop, id, message| {
        event_loop.write(id, message);
        event_loop.shutdown_output(id, CloseReason::ClientClosed);
    });
    channel.feed(b"x");
    assert_eq!(channel.take_output(), b"x");
    assert!(!channel.channel().unwrap().accepts_writes());
}
