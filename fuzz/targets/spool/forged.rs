//! Segments with right checksums around any summary, index or lengths.

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use serde::Serialize;

use crate::format::{self, SUMMARY};
use crate::reading::{self, frames_of};

/// Each is a file, which is slow to make.
const MOST_SEGMENTS: usize = 2;

#[derive(Arbitrary, Debug)]
pub struct Segment {
    summary: Summary,
    records: Vec<Record>,
}

#[derive(Arbitrary, Debug)]
enum Summary {
    Missing,
    Bytes(Vec<u8>),
    Fields { end: Number, frames: Number, time: Number, released: Vec<[Number; 3]> },
}

#[derive(Arbitrary, Debug)]
enum Record {
    Header {
        lengths: [u32; 2],
    },
    Bytes {
        index: Vec<u8>,
        data: Vec<u8>,
    },
    /// Its data is as long as its frames say.
    Fields {
        first: Number,
        time: Number,
        destination: Destination,
        framing: Option<bool>,
        frames: Vec<[u8; 3]>,
        origins: Vec<(Number, u16)>,
    },
}

#[derive(Arbitrary, Debug, Serialize)]
enum Destination {
    Any,
    Chosen(String),
    Only(String),
}

/// Only small numbers and real offsets get far, and random ones are seldom either.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Number {
    Small(u8),
    OffsetOfRecord(u8),
    Near32Bits(i8),
    Any(u64),
}

impl Number {
    fn value(self, offsets: &[usize]) -> u64 {
        match self {
            Self::Small(number) => (number % 16).into(),
            Self::OffsetOfRecord(index) => offsets[usize::from(index) % offsets.len()] as u64,
            Self::Near32Bits(distance) => (1_u64 << 32).wrapping_add_signed(distance.into()),
            Self::Any(number) => number,
        }
    }
}

impl Record {
    fn bytes(&self, offsets: &[usize]) -> Vec<u8> {
        match self {
            Self::Header { lengths } => format::header(*lengths, 0),
            Self::Bytes { index, data } => format::record(index, data),
            Self::Fields { first, time, destination, framing, frames, origins } => {
                let [first, time] = [first, time].map(|number| number.value(offsets));
                let framing = match framing {
                    Some(is_inherited) => vec![u8::from(*is_inherited)],
                    None => format::fields(&(2_u8, "'line'")),
                };
                let frames: Vec<_> = frames.iter().map(|it| it.map(u32::from)).collect();
                let origins: Vec<_> =
                    origins.iter().map(|(count, slot)| (count.value(offsets), slot)).collect();
                let label = format::fields(&(first, time, destination, ""));
                let index = [label, framing, format::fields(&(&frames, origins))].concat();
                let length: u32 = frames.as_flattened().iter().sum();
                format::record(&index, &vec![first as u8; length as usize])
            }
        }
    }
}

impl Segment {
    fn bytes(&self) -> Vec<u8> {
        let (mut body, mut offsets) = (Vec::new(), vec![SUMMARY]);
        for record in &self.records {
            body.extend(record.bytes(&offsets));
            offsets.push(SUMMARY + body.len());
        }
        let value = |number: Number| number.value(&offsets);
        let summary = match self.summary {
            Summary::Missing => vec![0; SUMMARY],
            Summary::Bytes(ref bytes) => format::summary(bytes.clone()),
            Summary::Fields { end, frames, time, ref released } => {
                let released: Vec<_> = released.iter().map(|run| run.map(value)).collect();
                format::summary(format::fields(&([end, frames, time].map(value), released)))
            }
        };
        [summary, body].concat()
    }
}

/// A lane must yield only frames of its records.
pub fn check(segments: &[Segment]) {
    let files: Vec<_> = segments.iter().take(MOST_SEGMENTS).map(Segment::bytes).collect();
    let mut stored = Vec::new();
    for record in files.iter().flat_map(|file| reading::records(file)) {
        let frames = frames_of(&record.block);
        assert!(!frames.is_empty());
        let wire: Vec<_> = frames.iter().map(|frame| &frame.wire[..]).collect();
        assert_eq!(wire.concat(), record.block.data);
        stored.extend(frames);
    }
    let (read, _) = reading::lane(&files);
    for frame in &read {
        assert!(stored.contains(frame), "{frame:?} is in no record");
    }
}
