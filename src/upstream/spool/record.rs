//! The records of a segment: how one is encoded, and how they are found again in a damaged file.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::block::{Block, Framing};
use super::lane::Destination;
use super::lengths;
use crate::engine::Span;
use crate::upstream::hashing::Slot;

const MAGIC: [u8; 4] = *b"\xf1PWS";
const HEADER: usize = 28;
/// How much is searched at a time for the next header.
const WINDOW: u64 = 64 << 10;

pub fn checksum(bytes: &[u8], seed: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, bytes)
}

/// The start of a record's index. The frames' lengths follow it, and then their origins.
#[derive(Serialize, Deserialize)]
struct Index {
    first: u64,
    time: u64,
    destination: Destination,
    inherited: Arc<str>,
    framing: Framing,
    frames: usize,
}

/// Runs of frames from one client slot.
type Origins = Vec<(u32, Slot)>;

/// What a record says besides its frames.
pub struct Label {
    /// The number of its first frame within the segment.
    pub first: u64,
    pub destination: Destination,
    pub inherited: Arc<str>,
}

/// Returns the header with the index, and the bytes that follow them. `salt` differs for each segment,
/// so that a payload cannot pass for a record.
pub fn encode(
    label: Label,
    block: &Block,
    frames: Range<usize>,
    salt: u64,
) -> io::Result<(Vec<u8>, &[u8])> {
    let data = block.wire(frames.clone());
    let mut head = encode_index(label, block, frames).map_err(io::Error::other)?;
    let header = Header {
        index: (head.len() - HEADER) as u32,
        data: data.len() as u32,
        checksum: checksum(data, checksum(&head[HEADER..], salt)),
    };
    head[..HEADER].copy_from_slice(&header.encode(salt));
    Ok((head, data))
}

/// It leaves room for the header in front.
fn encode_index(label: Label, block: &Block, frames: Range<usize>) -> postcard::Result<Vec<u8>> {
    let Label { first, destination, inherited } = label;
    let (time, framing) = (block.time, block.framing.clone());
    let index = Index { first, time, destination, inherited, framing, frames: frames.len() };
    let mut head = Vec::with_capacity(256 + 4 * frames.len());
    head.resize(HEADER, 0);
    let mut head = postcard::to_extend(&index, head)?;
    for span in &block.spans[frames.clone()] {
        let (wire, payload) = (span.wire(), span.payload());
        let lengths = [payload.start - wire.start, payload.len(), wire.end - payload.end];
        lengths::put(lengths.map(|length| length as u32), &mut head)?;
    }
    let known = block.origins.len();
    let runs = block.origins[frames.start.min(known)..frames.end.min(known)].chunk_by(Slot::eq);
    postcard::to_extend(&Origins::from_iter(runs.map(|run| (run.len() as u32, run[0]))), head)
}

/// It has a checksum of its own, so that a damaged length is never trusted.
struct Header {
    index: u32,
    data: u32,
    checksum: u64,
}

impl Header {
    fn encode(&self, salt: u64) -> Vec<u8> {
        let lengths = [MAGIC, self.index.to_le_bytes(), self.data.to_le_bytes()];
        let fields = [lengths.as_flattened(), &self.checksum.to_le_bytes()].concat();
        [&fields[..], &checksum(&fields, salt).to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8], salt: u64) -> Option<Self> {
        let (index, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (data, rest) = rest.split_first_chunk()?;
        let (body, rest) = rest.split_first_chunk()?;
        let own = u64::from_le_bytes(*rest.first_chunk()?);
        (own == checksum(&bytes[..HEADER - 8], salt)).then(|| Self {
            index: u32::from_le_bytes(*index),
            data: u32::from_le_bytes(*data),
            checksum: u64::from_le_bytes(*body),
        })
    }
}

pub struct Record {
    /// Where it lies in the file.
    pub bytes: Range<u64>,
    pub label: Label,
    /// It has at least one frame.
    pub block: Block,
}

impl Record {
    /// The numbers of its frames within the segment.
    pub fn frames(&self) -> Range<u64> {
        self.label.first..self.label.first + self.block.spans.len() as u64
    }

    fn decode(bytes: Range<u64>, index: &[u8], block: Block) -> Option<Self> {
        let Block { data, mut spans, mut origins, .. } = block;
        let (Index { first, time, destination, inherited, framing, frames }, mut rest) =
            postcard::take_from_bytes(index).ok()?;
        let mut end = 0;
        spans.clear();
        spans.reserve(frames.min(rest.len() / 3));
        for _ in 0..frames {
            let lengths;
            (lengths, rest) = lengths::take(rest)?;
            if lengths.iter().map(|&it| u64::from(it)).sum::<u64>() > (data.len() - end) as u64 {
                return None;
            }
            let (start, [before, payload, after]) = (end, lengths.map(|length| length as usize));
            end += before + payload + after;
            spans.push(Span::new(start..end, start + before..end - after));
        }
        let runs: Origins = postcard::from_bytes(rest).ok()?;
        let with_origin: u64 = runs.iter().map(|&(frames, _)| u64::from(frames)).sum();
        if frames == 0 || end != data.len() || with_origin > frames as u64 || first >> 32 > 0 {
            return None;
        }
        origins.clear();
        for (frames, origin) in runs {
            origins.resize(origins.len() + frames as usize, origin);
        }
        let block = Block { data, spans, origins, framing, time, lease: None };
        Some(Self { bytes, label: Label { first, destination, inherited }, block })
    }
}

/// Yields the whole records of a file, and passes over all else.
pub struct Reader<R> {
    file: BufReader<R>,
    offset: u64,
    length: u64,
    salt: u64,
    /// Its memory is for the next record.
    spare: Block,
}

impl<R: Read + Seek> Reader<R> {
    pub fn new(mut file: R, offset: u64, salt: u64) -> io::Result<Self> {
        let length = file.seek(SeekFrom::End(0))?;
        let mut reader =
            Self { file: BufReader::new(file), offset, length, salt, spare: Block::default() };
        reader.seek(offset)?;
        Ok(reader)
    }

    pub fn reusing(self, spare: Block) -> Self {
        Self { spare, ..self }
    }

    pub fn seek(&mut self, offset: u64) -> io::Result<()> {
        self.offset = self.file.seek(SeekFrom::Start(offset.min(self.length)))?;
        Ok(())
    }

    pub fn next_record(&mut self) -> io::Result<Option<Record>> {
        while self.offset < self.length {
            if let Some(record) = self.read_here()? {
                self.offset = record.bytes.end;
                return Ok(Some(record));
            }
            let next = self.find_header(self.offset + 1)?;
            self.seek(next)?;
        }
        Ok(None)
    }

    /// The size of the index and the frames that lie next, if their header is whole.
    pub(super) fn next_size(&mut self) -> io::Result<Option<usize>> {
        let header = self.read(HEADER as u64)?;
        self.file.seek_relative(-(header.len() as i64))?;
        let header = Header::decode(&header, self.salt);
        Ok(header.map(|header| header.index as usize + header.data as usize))
    }

    fn read_here(&mut self) -> io::Result<Option<Record>> {
        let Some(header) = Header::decode(&self.read(HEADER as u64)?, self.salt) else {
            return Ok(None);
        };
        let end = self.offset + HEADER as u64 + u64::from(header.index) + u64::from(header.data);
        if end > self.length {
            return Ok(None);
        }
        let (index, mut block) = (self.read(header.index.into())?, std::mem::take(&mut self.spare));
        block.data = self.read_into(block.data, header.data.into())?;
        let is_whole = header.checksum == checksum(&block.data, checksum(&index, self.salt));
        Ok(is_whole.then(|| Record::decode(self.offset..end, &index, block)).flatten())
    }

    /// The offset of the first valid header from `offset` on, or else the end.
    fn find_header(&mut self, mut offset: u64) -> io::Result<u64> {
        while offset < self.length {
            self.file.seek(SeekFrom::Start(offset))?;
            let window = self.read(WINDOW + HEADER as u64)?;
            let is_header = |&at: &usize| Header::decode(&window[at..], self.salt).is_some();
            if let Some(at) = memchr::memmem::find_iter(&window, &MAGIC).find(is_header) {
                return Ok(offset + at as u64);
            }
            offset += WINDOW;
        }
        Ok(self.length)
    }

    /// Fewer at the end of the file.
    fn read(&mut self, bytes: u64) -> io::Result<Vec<u8>> {
        self.read_into(Vec::new(), bytes)
    }

    fn read_into(&mut self, mut buffer: Vec<u8>, bytes: u64) -> io::Result<Vec<u8>> {
        buffer.clear();
        buffer.reserve_exact(bytes as usize);
        self.file.by_ref().take(bytes).read_to_end(&mut buffer)?;
        Ok(buffer)
    }
}
