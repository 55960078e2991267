//! A valid segment, and damage to it. Exactly the records that stay whole must be read.

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use pipewright::engine::Span;
use pipewright::upstream::spool::record::{Label, encode};
use pipewright::upstream::spool::{Block, Destination, Framing};

use crate::format::{self, HEADER, MAGIC, SALT, SUMMARY};
use crate::reading::{self, Frame, frames_of};

/// The reader searches 64KiB at a time. Gaps from this long on put a header across that edge.
const LONG_GAP: usize = (64 << 10) - 200;

#[derive(Arbitrary, Debug)]
pub struct Segment {
    damage: [Option<Damage>; 4],
    records: Vec<Record>,
}

#[derive(Arbitrary, Debug)]
struct Record {
    time: u8,
    is_inherited: bool,
    first: Framed,
    more: Vec<Framed>,
}

#[derive(Arbitrary, Debug)]
struct Framed {
    before: Option<u8>,
    payload: Vec<u8>,
    after: Option<u8>,
    origin: u8,
}

/// None takes its bytes from the input, since libFuzzer could learn to repair a checksum so.
#[derive(Arbitrary, Debug)]
enum Damage {
    Flip { at: u16, bit: u8 },
    Zero { at: u16, length: u8 },
    Cut { at: u16 },
    Insert { at: u16, length: u8, is_long: bool, is_magic: bool },
    Remove { at: u16, length: u8 },
    Duplicate { at: u16, length: u8, to: u16 },
}

impl Damage {
    fn apply(&self, file: &mut Vec<u8>) {
        let size = file.len();
        // From the end, so that small numbers hit records and not the summary.
        let place = |at: u16| size - usize::from(at) % (size + 1);
        let range = |at, length: u8| place(at)..size.min(place(at) + usize::from(length));
        let (range, bytes) = match *self {
            Self::Flip { at, bit } => {
                (range(at, 1), file[range(at, 1)].iter().map(|it| it ^ (1 << (bit % 8))).collect())
            }
            Self::Zero { at, length } => (range(at, length), vec![0; range(at, length).len()]),
            Self::Cut { at } => (place(at)..size, Vec::new()),
            Self::Insert { at, length, is_long, is_magic } => {
                let mut gap = vec![0xaa; usize::from(length) + if is_long { LONG_GAP } else { 0 }];
                gap.extend(if is_magic { MAGIC } else { &[] });
                (range(at, 0), gap)
            }
            Self::Remove { at, length } => (range(at, length), Vec::new()),
            Self::Duplicate { at, length, to } => (range(to, 0), file[range(at, length)].to_vec()),
        };
        *file = [&file[..range.start], &bytes, &file[range.end..]].concat();
    }
}

struct Written {
    first: u64,
    block: Block,
    bytes: Vec<u8>,
}

impl Record {
    fn write(&self, first: u64) -> Written {
        let framing = if self.is_inherited { Framing::Inherited } else { Framing::None };
        let mut block = Block { framing, time: self.time.into(), ..Block::default() };
        for Framed { before, payload, after, origin } in [&self.first].into_iter().chain(&self.more)
        {
            let start = block.data.len();
            block.data.extend([before.as_slice(), payload, after.as_slice()].concat());
            let (end, inner) = (block.data.len(), start + before.as_slice().len());
            block.spans.push(Span::new(start..end, inner..inner + payload.len()));
            block.origins.push((*origin).into());
        }
        let label = Label { first, destination: Destination::Any, inherited: "'line'".into() };
        let (head, data) = encode(label, &block, 0..block.spans.len(), SALT).unwrap();
        let bytes = [&head, data].concat();
        // Otherwise no forged record would get as far as the decoder.
        assert_eq!(bytes, format::record(&head[HEADER..], data));
        Written { first, block, bytes }
    }
}

impl Segment {
    pub fn check(&self) {
        let (mut written, mut body, mut frames) = (Vec::new(), Vec::new(), 0);
        for record in &self.records {
            let record = record.write(frames);
            frames += record.block.spans.len() as u64;
            body.extend(&record.bytes);
            written.push(record);
        }
        // The last two are the time, and an empty list of released runs.
        let summary = format::summary(format::fields(&(SUMMARY + body.len(), frames, 0, 0)));
        let mut file = [&summary[..], &body].concat();
        self.damage.iter().flatten().for_each(|damage| damage.apply(&mut file));

        let whole = whole_records(&file, &written);
        let read = reading::records(&file);
        let offsets: Vec<_> = read.iter().map(|record| record.bytes.start as usize).collect();
        assert_eq!(offsets, whole.iter().map(|&(at, _)| at).collect::<Vec<_>>());
        for (read, (_, written)) in read.iter().zip(&whole) {
            let content = |block: &Block| (frames_of(block), block.framing.clone(), block.time);
            assert_eq!(read.label.first, written.first);
            assert_eq!(content(&read.block), content(&written.block));
        }

        let has_summary = file.starts_with(&summary);
        let expected = in_order(&whole);
        let (read, lost) = reading::lane(&[file]);
        assert_eq!(read, expected);
        if has_summary {
            assert_eq!(read.len() as u64 + lost, frames);
        }
    }
}

/// Each place that holds a written record byte for byte. It needs no checksum to tell.
fn whole_records<'a>(file: &[u8], written: &'a [Written]) -> Vec<(usize, &'a Written)> {
    let (mut whole, mut end) = (Vec::new(), SUMMARY);
    for at in memchr::memmem::find_iter(file, MAGIC) {
        let record = written.iter().find(|record| file[at..].starts_with(&record.bytes));
        if let Some(record) = record.filter(|_| at >= end) {
            end = at + record.bytes.len();
            whole.push((at, record));
        }
    }
    whole
}

/// A lane never goes back, so it passes over a record that follows itself or a later one.
fn in_order(whole: &[(usize, &Written)]) -> Vec<Frame> {
    let (mut frames, mut last) = (Vec::new(), None);
    for (_, record) in whole {
        if Some(record.first) > last {
            last = Some(record.first);
            frames.extend(frames_of(&record.block));
        }
    }
    frames
}
