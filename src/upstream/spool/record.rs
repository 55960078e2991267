//! The records of a segment: how one is encoded, and how they are found again in a damaged file.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use twox_hash::XxHash3_64;

use super::block::{Block, Framing};
use super::lane::Destination;
use crate::engine::Span;
use crate::upstream::hashing::Slot;

const MAGIC: [u8; 4] = *b"\xf1PWS";
const HEADER: usize = 28;
/// How much is searched at a time for the next header.
const WINDOW: u64 = 64 << 10;

pub fn checksum(bytes: &[u8], seed: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, bytes)
}

/// All that a record holds but the bytes of its frames.
#[derive(Serialize, Deserialize)]
struct Index<Frames> {
    first: u64,
    time: u64,
    destination: Destination,
    inherited: Arc<str>,
    framing: Framing,
    /// For each frame, the lengths of what precedes the payload, of the payload, and of what follows.
    frames: Frames,
    /// Runs of frames from one client slot.
    origins: Vec<(u32, Slot)>,
}

/// Writes spans as a `Vec<[u32; 3]>` is written, but faster.
struct Lengths<'a>(&'a [Span]);

impl Serialize for Lengths<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|span| {
            let (wire, payload) = (span.wire(), span.payload());
            (
                Length(payload.start - wire.start),
                Length(payload.len()),
                Length(wire.end - payload.end),
            )
        }))
    }
}

struct Length(usize);

impl Serialize for Length {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            // The same byte, without a call of `memcpy` for it.
            ..128 => serializer.serialize_u8(self.0 as u8),
            _ => serializer.serialize_u32(self.0 as u32),
        }
    }
}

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
    let (spans, data) = (&block.spans[frames.clone()], block.wire(frames.clone()));
    let known = block.origins.len();
    let origins = block.origins[frames.start.min(known)..frames.end.min(known)].chunk_by(Slot::eq);
    let Label { first, destination, inherited } = label;
    let index = Index {
        first,
        time: block.time,
        destination,
        inherited,
        framing: block.framing.clone(),
        frames: Lengths(spans),
        origins: origins.map(|run| (run.len() as u32, run[0])).collect(),
    };
    let mut head = Vec::with_capacity(256 + 4 * spans.len());
    head.resize(HEADER, 0);
    let mut head = postcard::to_extend(&index, head).map_err(io::Error::other)?;
    let header = Header {
        index: (head.len() - HEADER) as u32,
        data: data.len() as u32,
        checksum: checksum(data, checksum(&head[HEADER..], salt)),
    };
    head[..HEADER].copy_from_slice(&header.encode(salt));
    Ok((head, data))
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
        let Index { first, time, destination, inherited, framing, frames, origins: runs } =
            postcard::from_bytes::<Index<Vec<[u32; 3]>>>(index).ok()?;
        let framed: u64 = frames.as_flattened().iter().map(|&length| u64::from(length)).sum();
        let with_origin: u64 = runs.iter().map(|&(frames, _)| u64::from(frames)).sum();
        let count = frames.len() as u64;
        if count == 0 || framed != data.len() as u64 || with_origin > count || first >> 32 > 0 {
            return None;
        }
        let mut end = 0;
        let span = |lengths: &[u32; 3]| {
            let [before, payload, after] = lengths.map(|length| length as usize);
            let start = end;
            end += before + payload + after;
            Span::new(start..end, start + before..end - after)
        };
        spans.clear();
        spans.extend(frames.iter().map(span));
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

    /// False if that cannot be told without moving on.
    pub(super) fn is_next_larger(&mut self, bytes: usize) -> bool {
        let header = self.file.fill_buf().ok().and_then(|next| Header::decode(next, self.salt));
        header.is_some_and(|header| header.data as usize > bytes)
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
