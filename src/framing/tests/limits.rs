//! Lengths at the edges of prefixes and of `max_frame`, the memory held, and the options' bounds.

use std::time::Duration;

use nix::time::ClockId;

use super::*;

const VARIABLE_LENGTH: [&str; 14] = [
    "line ending = 'lf'",
    "line ending = 'crlf'",
    "delimiter delimiters = ['<END>', '##'], start = '<<'",
    "length_field width = 2",
    "length_field width = 8, byte_order = 'little', adjustment = -8",
    "varint on_oversize = 'close'",
    "json on_oversize = 'close'",
    "syslog output = 'octet_count'",
    "syslog output = 'line'",
    "mllp on_oversize = 'close'",
    "mllp on_corrupt = 'skip'",
    "json compact = true",
    "length_field encoding = 'bcd', width = 3",
    "syslog output = 'line', on_newline = 'escape', delimiters = [\"\\n\", 'END']",
];

/// A payload that every framer can encode, if it has at least two bytes.
fn payload(len: usize) -> Vec<u8> {
    (0..len)
        .map(|at| {
            if at == 0 {
                b'['
            } else if at == len - 1 {
                b']'
            } else {
                b'x'
            }
        })
        .collect()
}

fn limited(text: &str, max_frame: usize, on_oversize: &str) -> Arc<dyn Codec> {
    let mut entry = entry(text);
    entry["max_frame"] = max_frame.into();
    entry["on_oversize"] = on_oversize.into();
    try_build(entry).unwrap()
}

#[test]
fn lengths_at_the_edges_survive_every_split() {
    const MAX_FRAME: usize = 20_000;
    for len in [0, 127, 128, 16_383, 16_384, MAX_FRAME] {
        let fixed = format!("fixed_length length = {}", len.max(1));
        for text in VARIABLE_LENGTH.into_iter().chain([&*fixed]) {
            let codec = limited(text, MAX_FRAME, "close");
            let Some(wire) = encode(&*codec, &payload(len)) else {
                let never_empty = ["json", "syslog", "fixed_length"];
                assert!(len == 0 && never_empty.iter().any(|name| text.starts_with(name)));
                continue;
            };
            let outcome = decode_every_way(&*codec, &wire);
            assert_eq!(
                outcome,
                Outcome { payloads: vec![payload(len)], faults: vec![], inherited: wire }
            );
        }
    }
}

#[test]
fn a_byte_over_max_frame_closes_or_is_skipped_exactly() {
    for text in VARIABLE_LENGTH {
        for too_long in [10, 300] {
            let frames = [9, too_long, 4].map(|len| encode(&*framer(text), &payload(len)).unwrap());
            let oversize = Fault { offset: frames[0].len() as u64, kind: FaultKind::Oversize };
            for (on_oversize, lengths) in [("close", &[9][..]), ("skip", &[9, 4])] {
                let outcome = decode_every_way(&*limited(text, 9, on_oversize), &frames.concat());
                assert_eq!(outcome.payloads, Vec::from_iter(lengths.iter().copied().map(payload)));
                assert_eq!(outcome.faults, [(1, oversize)], "{text}");
            }
        }
        assert_eq!(encode(&*limited(text, 9, "close"), &payload(10)), None);
    }
}

/// Feeds reads that complete no frame, and returns the most memory that was held.
fn most_held<'a>(codec: &dyn Codec, reads: impl IntoIterator<Item = &'a [u8]>) -> usize {
    let (mut decoder, mut batch) = (Decoder::default(), Batch::new(1));
    let held = reads.into_iter().map(|mut read| {
        while let Some(decoded) = codec.decode(&mut decoder, &mut read, &mut batch) {
            assert_eq!(decoded.unwrap_err().kind, FaultKind::Oversize);
        }
        decoder.held_bytes()
    });
    held.max().unwrap()
}

#[test]
fn a_declared_length_reserves_nothing() {
    let headers: [(_, &[u8]); 3] = [
        ("length_field", b"\x3f\xff\xff\xffabc"),
        ("varint", b"\xff\xff\xff\xff\x03abc"),
        ("syslog", b"1000000000 abc"),
    ];
    for (text, header) in headers {
        assert_eq!(most_held(&*limited(text, 1 << 30, "close"), [header]), 256);
    }
}

#[test]
fn skipping_holds_only_the_edges_of_a_frame() {
    for text in VARIABLE_LENGTH {
        let wire = encode(&*framer(text), &payload(60_000)).unwrap();
        assert_eq!(most_held(&*limited(text, 100, "skip"), wire.chunks(1000)), 256, "{text}");
    }
}

#[test]
fn only_the_frame_that_straddles_two_reads_is_copied() {
    let (codec, mut decoder, mut batch) = (framer("line"), Decoder::default(), Batch::new(100));
    assert!(codec.decode(&mut decoder, &mut &b"on"[..], &mut batch).is_none());
    let mut read = &b"e\ntwo\nthree\n"[..];
    assert_eq!(codec.decode(&mut decoder, &mut read, &mut batch).unwrap().unwrap().data, b"one\n");
    let rest = read;
    let frames = codec.decode(&mut decoder, &mut read, &mut batch).unwrap().unwrap();
    assert!(std::ptr::eq(frames.data, rest));
    assert_eq!((frames.len(), decoder.held_bytes()), (2, 0));
}

#[test]
fn absurd_options_are_refused() {
    let long = format!("delimiter delimiters = '{}'", "x".repeat(65));
    let many = format!("delimiter delimiters = {:?}", ["x"; 17]);
    for (text, complaint) in [
        ("line max_frame = 0", "`max_frame`"),
        ("line max_frame = '2GiB'", "`max_frame`"),
        ("mllp flush_partial = true", "unknown field"),
        ("delimiter delimiters = []", "1 to 16"),
        (&many, "1 to 16"),
        ("delimiter delimiters = ''", "1 to 64 bytes"),
        ("delimiter delimiters = 'x', start = ''", "1 to 64 bytes"),
        (&long, "1 to 64 bytes"),
        ("fixed_length length = 0", "`length`"),
        ("fixed_length length = 9, max_frame = 8", "`length`"),
        ("length_field width = 5", "`width`"),
        ("length_field offset = 70000", "70000"),
        ("length_field offset = 8, max_frame = 11", "longer than `max_frame`"),
        ("length_field adjustment = 2000000", "longer than `max_frame`"),
        ("length_field width = 1, adjustment = -256", "too short"),
        ("length_field width = 1, strip = 257", "too short"),
    ] {
        let error = try_build(entry(text)).err().unwrap_or_else(|| panic!("{text} was accepted"));
        assert!(error.contains(complaint), "{text}: {error}");
    }
}

/// The CPU time taken to decode these frames, fed one byte at a time.
fn cost_of_trickling(codec: &dyn Codec, frames: usize, length: usize) -> Option<Duration> {
    let cpu_time = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    let wire = encode(codec, &payload(length))?.repeat(frames);
    let (mut decoder, mut batch, mut found) = (Decoder::default(), Batch::new(1), 0);
    let start = cpu_time();
    for mut read in wire.chunks(1) {
        while let Some(decoded) = codec.decode(&mut decoder, &mut read, &mut batch) {
            found += decoded.unwrap().len();
        }
    }
    assert_eq!(found, frames);
    Some(cpu_time() - start)
}

/// If each byte caused a rescan or a copy of the frame so far, the long frame would cost 200 times
/// as much.
#[test]
fn a_long_frame_that_trickles_in_costs_no_more_than_many_short_ones() {
    for text in VARIABLE_LENGTH {
        let codec = framer(text);
        let Some(long) = cost_of_trickling(&*codec, 1, 200_000) else { continue };
        let short = cost_of_trickling(&*codec, 200, 1000).unwrap();
        assert!(long < 4 * short, "{text}: {long:?} against {short:?}");
    }
}
