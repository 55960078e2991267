//! One file of a lane. Its records are only ever appended, and it is removed when all have left.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::account::Damage;
use super::block::Block;
use super::folder::{Folder, SegmentName};
use super::record::{Label, Reader, Record};
use super::summary::{Run, SUMMARY, Summary};

/// A read takes records while their bytes fit in this.
const READ_SIZE: usize = 576 << 10;
/// Records are joined into one block while that stays below this size.
const JOIN_SIZE: usize = 256 << 10;

pub struct Segment {
    pub name: SegmentName,
    summary: Summary,
    /// The size of the file. Damage can make it differ from the summary's.
    length: u64,
    /// The first frame that has not been read, and the offset of its record.
    next: (u64, u64),
    /// False once it has seen a restart or a failed write.
    is_open: bool,
}

/// Frames that have been read. They stay in the segment until `run` is released.
pub struct Read {
    pub blocks: Vec<Block>,
    pub run: Run,
}

impl Segment {
    pub fn create(folder: &mut Folder, name: SegmentName, time: u64) -> io::Result<Self> {
        folder.add(name)?;
        Ok(Self { is_open: true, ..Self::new(name, Summary::new(time), 0) })
    }

    /// Reads only the summary, unless that is damaged or a crash has left records beyond it.
    pub fn recover(folder: &Folder, name: SegmentName) -> io::Result<Self> {
        let file = folder.read(name)?;
        let (length, mut sector) = (file.metadata()?.len(), [0; SUMMARY]);
        if length >= SUMMARY as u64 {
            file.read_exact_at(&mut sector, 0)?;
        }
        let mut summary = Summary::decode(&sector, name.salt).unwrap_or_else(|| Summary::new(0));
        let mut reader = Reader::new(file, summary.end, name.salt)?;
        while let Some(record) = reader.next_record()? {
            if summary.frames == 0 {
                summary.time = record.block.time;
            }
            summary.frames = summary.frames.max(record.frames().end);
            summary.end = record.bytes.end;
        }
        Ok(Self::new(name, summary, length))
    }

    fn new(name: SegmentName, summary: Summary, length: u64) -> Self {
        Self { name, summary, length, next: (0, SUMMARY as u64), is_open: false }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn time(&self) -> u64 {
        self.summary.time
    }

    /// The frames that have not been released.
    pub fn frames(&self) -> u64 {
        self.summary.kept(0..self.summary.frames)
    }

    pub fn unread(&self) -> u64 {
        self.summary.kept(self.next.0..self.summary.frames)
    }

    /// The number for the next frame, if it takes more records.
    pub fn next_frame(&self, most: u64) -> Option<u64> {
        (self.is_open && self.length < most).then_some(self.summary.frames)
    }

    /// What follows the last whole record.
    pub fn torn_tail(&self, folder: &Folder) -> Option<Damage> {
        let whole = if self.summary.frames == 0 { 0 } else { self.summary.end };
        let bytes = self.length.saturating_sub(whole);
        (bytes > 0).then(|| self.damage(folder, 0, bytes))
    }

    pub fn cut_torn_tail(&mut self, folder: &mut Folder) -> io::Result<()> {
        folder.write(self.name)?.set_len(self.summary.end)?;
        self.length = self.summary.end;
        Ok(())
    }

    /// What its first whole record says of its lane.
    pub fn label(&self, folder: &Folder) -> io::Result<Option<Label>> {
        let mut reader = Reader::new(folder.read(self.name)?, self.next.1, self.name.salt)?;
        Ok(reader.next_record()?.map(|record| record.label))
    }

    /// Adds whole records of `frames` frames, or nothing.
    pub fn append(
        &mut self,
        folder: &mut Folder,
        pieces: &mut [IoSlice<'_>],
        frames: u64,
    ) -> io::Result<()> {
        self.is_open = false;
        let (file, start) = (folder.write(self.name)?, self.summary.end);
        let mut summary = self.summary.clone();
        summary.end += pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        summary.frames += frames;
        write_all_at(&file, pieces, start)
            .and_then(|()| file.write_all_at(&summary.encode(self.name.salt), 0))
            // Should this fail too, the next start cuts the tail off.
            .inspect_err(|_| drop(file.set_len(self.length)))?;
        (self.length, self.summary, self.is_open) = (summary.end, summary, true);
        Ok(())
    }

    /// The next frames, which are consecutive. `None` if there are no more. Frames that cannot be read
    /// are released, and told to `report`.
    pub fn read(
        &mut self,
        folder: &Folder,
        mut spare: impl FnMut() -> Block,
        report: &mut impl FnMut(Damage),
    ) -> io::Result<Option<Read>> {
        let first = match folder.read(self.name) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            file => self.first_unread(
                Reader::new(file?, self.next.1, self.name.salt)?.reusing(spare()),
                folder,
                report,
            )?,
        };
        let Some((first, mut reader)) = first else {
            self.skip_to((self.summary.frames, self.summary.end), folder, report);
            return Ok(None);
        };
        let mut run = Run { frames: first.frames(), end: first.bytes.end };
        let mut size = first.block.size();
        self.summary.time = first.block.time;
        let mut blocks = vec![first.block];
        // The next read meets whatever ends this one early.
        while let Ok(Some(bytes)) = reader.next_size()
            && size + bytes <= READ_SIZE
        {
            let last = blocks.last_mut().filter(|last| last.size() + bytes < JOIN_SIZE);
            if last.is_none() {
                reader = reader.reusing(spare());
            }
            let follows =
                |it: &Record| it.label.first == run.frames.end && self.is_kept(it.frames());
            let Some(record) = reader.next_record().ok().flatten().filter(follows) else { break };
            (run.frames.end, run.end) = (record.frames().end, record.bytes.end);
            size += record.block.size();
            match last {
                Some(last) if last.framing == record.block.framing => last.append(&record.block),
                _ => blocks.push(record.block),
            }
        }
        self.next = (run.frames.end, run.end);
        Ok(Some(Read { blocks, run }))
    }

    pub fn release(&mut self, run: Run) {
        self.summary.release(run);
    }

    pub fn write_summary(&self, folder: &mut Folder) -> io::Result<()> {
        folder.write(self.name)?.write_all_at(&self.summary.encode(self.name.salt), 0)
    }

    /// For a segment that has no whole record.
    pub fn as_damage(&self, folder: &Folder) -> Damage {
        self.damage(folder, self.frames(), self.length)
    }

    fn first_unread(
        &mut self,
        mut reader: Reader<File>,
        folder: &Folder,
        report: &mut impl FnMut(Damage),
    ) -> io::Result<Option<(Record, Reader<File>)>> {
        while self.unread() > 0 {
            if let Some(run) = self.summary.run_with(self.next.0) {
                self.next = (run.frames.end, run.end);
                reader.seek(run.end)?;
            }
            let Some(record) = reader.next_record()? else { break };
            if record.label.first >= self.next.0 && record.frames().end <= self.summary.frames {
                self.skip_to((record.label.first, record.bytes.start), folder, report);
                if self.is_kept(record.frames()) {
                    return Ok(Some((record, reader)));
                }
            }
        }
        Ok(None)
    }

    fn is_kept(&self, frames: Range<u64>) -> bool {
        frames.end <= self.summary.frames
            && self.summary.kept(frames.clone()) == frames.end - frames.start
    }

    fn skip_to(
        &mut self,
        (frame, end): (u64, u64),
        folder: &Folder,
        report: &mut impl FnMut(Damage),
    ) {
        let lost = self.summary.kept(self.next.0..frame);
        if lost > 0 {
            report(self.damage(folder, lost, end.saturating_sub(self.next.1)));
            self.summary.release(Run { frames: self.next.0..frame, end });
            self.is_open = false;
        }
        self.next = (frame, end);
    }

    fn damage(&self, folder: &Folder, frames: u64, bytes: u64) -> Damage {
        Damage { file: folder.path_of(self.name).display().to_string(), frames, bytes }
    }
}

fn write_all_at(mut file: &File, mut pieces: &mut [IoSlice<'_>], offset: u64) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    while !pieces.is_empty() {
        match file.write_vectored(pieces)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut pieces, written),
        }
    }
    Ok(())
}

/// The segments of one lane as a start finds them, without those that `fail`. The label is `None` if
/// no record is whole.
pub fn recover_lane(
    folder: &Folder,
    names: &[SegmentName],
    mut fail: impl FnMut(io::Error),
) -> (Option<Label>, Vec<Segment>) {
    let (mut label, mut segments) = (None, Vec::new());
    for &name in names {
        let recovered = Segment::recover(folder, name).and_then(|segment| {
            if label.is_none() {
                label = segment.label(folder)?;
            }
            Ok(segment)
        });
        match recovered {
            Ok(segment) => segments.push(segment),
            Err(error) => fail(io::Error::new(error.kind(), format!("{name}: {error}"))),
        }
    }
    (label, segments)
}
