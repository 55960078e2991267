use std::sync::Arc;

use super::Lines;
use super::fake_io::FakeIo;
use crate::engine::{FramingId, Message};
use crate::upstream::gauge::Gauge;
use crate::upstream::send::FrameQueue;
use crate::upstream::send::batch::FRAME_OVERHEAD;

fn contents(queue: &FrameQueue) -> Vec<String> {
    let parts = queue.messages().flat_map(Message::parts);
    parts.map(|part| part.escape_ascii().to_string()).collect()
}

#[test]
fn bytes_and_frames_of_any_framing_keep_their_order() {
    let (mut queue, framing) = (FrameQueue::default(), FramingId::unique());
    queue.push_frames(Lines::new(["a", "b"]).frames(framing), 0);
    queue.push_message(Message::Bytes(b"c"));
    queue.push_frames(Lines::new(["d"]).frames(FramingId::BARE), 0);
    queue.push_frames(Lines::new(["e"]).frames(framing), 0);
    assert_eq!(contents(&queue), ["a", "b", "c", "d", "e"]);
    let framings: Vec<_> = queue.batches().map(|batch| batch.frames().framing == framing).collect();
    assert_eq!(framings, [true, false, false, true]);
}

#[test]
fn frames_that_are_not_taken_stay_with_their_origins() {
    let mut queue = FrameQueue::default();
    queue.push_frames(Lines::new(["a", "b"]).frames(FramingId::BARE), 7);
    queue.push_frames(Lines::new(["c"]).frames(FramingId::BARE), 9);
    queue.offer(|_| 1);
    assert_eq!(contents(&queue), ["b", "c"]);
    let batch = queue.pop().unwrap();
    assert_eq!((batch.origin(0), batch.origin(1)), (7, 9));
}

#[test]
fn the_charge_follows_the_queue_and_empty_frames_are_not_free() {
    let (mut io, gauge) = (FakeIo::new(), Arc::<Gauge>::default());
    let mut queue = FrameQueue::charged_to(&gauge);
    queue.push_frames(Lines::new(["", "", ""]).frames(FramingId::BARE), 0);
    queue.publish(&mut io);
    let size = 3 * (1 + FRAME_OVERHEAD);
    assert_eq!((gauge.bytes(), gauge.frames(), io.charged), (size, 3, size));
    assert_eq!(queue.clear(), 3);
    queue.publish(&mut io);
    assert_eq!((gauge.bytes(), gauge.frames(), io.charged), (0, 0, 0));
}

#[test]
fn a_large_read_is_cut_into_batches_between_frames() {
    let mut queue = FrameQueue::default();
    let length = |number| if number == 5000 { 300_000 } else { 99 };
    let lines =
        Vec::from_iter((0..10_000).map(|number| number.to_string() + &"x".repeat(length(number))));
    queue.push_frames(Lines::new(lines.iter().map(String::as_str)).frames(FramingId::BARE), 7);
    let payloads = queue.batches().flat_map(|batch| batch.frames().payloads());
    assert!(payloads.eq(lines.iter().map(String::as_bytes)));
    assert!(queue.batches().all(|batch| batch.origin(batch.count() - 1) == 7));
    assert_eq!(queue.batches().filter(|batch| batch.wire().len() > 256 << 10).count(), 1);
}
