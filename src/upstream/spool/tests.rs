//! The files of a spool, without a sender.

use std::io::Cursor;

use fastrand::Rng;

use super::block::{Block, Framing};
use super::lane::Destination;
use super::record::{Label, Reader, encode};
use super::summary::{Run, SUMMARY, Summary};
use crate::engine::Span;

const SALT: u64 = 7;

fn record(first: u64, payload: &[u8], salt: u64) -> Vec<u8> {
    let data = [b"<", payload, b">"].concat();
    let spans = vec![Span::new(0..data.len(), 1..data.len() - 1)];
    let block = Block {
        data,
        spans,
        origins: vec![300],
        framing: Framing::Inherited,
        time: 5,
        lease: None,
    };
    let label = Label { first, destination: Destination::Only("a".into()), inherited: "x".into() };
    let (head, data) = encode(label, &block, 0..1, salt).unwrap();
    [&head, data].concat()
}

fn payloads(file: &[u8]) -> Vec<Vec<u8>> {
    let mut reader = Reader::new(Cursor::new(file), 0, SALT).unwrap();
    let records = std::iter::from_fn(|| reader.next_record().unwrap());
    records.flat_map(|it| Vec::from_iter(it.block.payloads().map(<[u8]>::to_vec))).collect()
}

/// These bytes are what the page on the format describes, and what spools of version 1 hold.
#[test]
fn the_layout_is_pinned() {
    let record = record(2, b"hi", SALT);
    assert_eq!(record[..12], *b"\xf1PWS\x10\0\0\0\x04\0\0\0");
    assert_eq!(record[28..], *b"\x02\x05\x02\x01a\x01x\x01\x01\x01\x02\x01\x01\x01\xac\x02<hi>");
    let mut summary = Summary::new(5);
    summary.frames = 9;
    summary.release(Run { frames: 1..3, end: 600 });
    assert_eq!(summary.encode(SALT)[8..18], *b"\x80\x04\x09\x05\x01\x01\x03\xd8\x04\0");
}

#[test]
fn any_altered_byte_costs_its_own_record_and_no_other() {
    let records = [0, 1, 2].map(|number| record(number, &[number as u8; 9], SALT));
    for at in 0..records[1].len() {
        let mut file = records.concat();
        file[records[0].len() + at] ^= 0x10;
        assert_eq!(payloads(&file), [[0; 9], [2; 9]], "{at}");
    }
}

#[test]
fn a_header_is_found_at_any_place_in_the_search_window() {
    for junk in (64 << 10) - 40..(64 << 10) + 40 {
        let file = [b"\xf1PWS".repeat(junk)[..junk].to_vec(), record(0, b"found", SALT)].concat();
        assert_eq!(payloads(&file), [b"found"], "{junk}");
    }
}

#[test]
fn a_record_inside_a_payload_is_not_taken_for_one() {
    let mut file = record(0, &record(0, b"forged", SALT + 1), SALT);
    file[5] ^= 1;
    assert_eq!(payloads(&file), [[0; 0]; 0]);
}

#[test]
fn a_summary_keeps_the_frames_that_were_not_released_in_any_order() {
    for seed in 0..200 {
        let (mut rng, mut summary) = (Rng::with_seed(seed), Summary::new(u64::MAX));
        let (base, mut is_kept) = (u64::from(u32::MAX) - 100, [true; 100]);
        (summary.frames, summary.end) = (base + 100, u32::MAX.into());
        for _ in 0..rng.usize(..60) {
            let start = rng.usize(..100);
            let end = (start + rng.usize(1..3)).min(100);
            is_kept[start..end].fill(false);
            summary.release(Run {
                frames: base + start as u64..base + end as u64,
                end: base + end as u64,
            });
        }
        let sector: [u8; SUMMARY] = summary.encode(SALT);
        let stored = Summary::decode(&sector, SALT).unwrap();
        for (frame, is_kept) in (base..).zip(is_kept) {
            assert_eq!(summary.kept(frame..frame + 1), u64::from(is_kept), "seed {seed}");
            assert!(stored.kept(frame..frame + 1) >= is_kept.into(), "seed {seed}");
            assert!(summary.run_with(frame).is_none_or(|run| run.end == run.frames.end));
        }
        assert_eq!(Summary::decode(&sector, SALT + 1), None);
    }
}
