//! A spool that no daemon has open, for the `spool` commands.

use std::collections::VecDeque;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::account::Damage;
use super::block::Block;
use super::folder::{Folder, SegmentName, is_spool};
use super::lane::Destination;
use super::segment::{Segment, recover_lane};

/// `path` itself if it is a spool, and otherwise the spools in it.
pub fn find_spools(path: &Path) -> io::Result<Vec<PathBuf>> {
    if is_spool(path) {
        return Ok(vec![path.into()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        found.extend(Some(entry?.path()).filter(|it| is_spool(it)));
    }
    found.sort();
    Ok(found)
}

/// The frames of one lane.
pub struct Backlog {
    pub destination: Destination,
    pub inherited: Arc<str>,
    segments: VecDeque<Segment>,
}

impl Backlog {
    pub fn frames(&self) -> u64 {
        self.segments.iter().map(Segment::frames).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(Segment::length).sum()
    }

    /// When the oldest frame was spooled, in milliseconds since 1970.
    pub fn oldest(&self) -> Option<u64> {
        self.segments.iter().find(|segment| segment.frames() > 0).map(Segment::time)
    }
}

/// It holds the lock. Only [`Self::purge`] changes any file.
pub struct Offline {
    folder: Folder,
    names: Vec<SegmentName>,
}

impl Offline {
    pub fn open(path: &Path) -> io::Result<Self> {
        Folder::open(path).map(|(folder, names)| Self { folder, names })
    }

    /// Those whose server has been chosen come first, since their frames are the older.
    pub fn backlogs(&self) -> io::Result<Vec<Backlog>> {
        let mut backlogs = Vec::new();
        for names in self.names.chunk_by(|a, b| a.lane == b.lane) {
            let mut failure = None;
            let (label, segments) = recover_lane(&self.folder, names, |it| failure = Some(it));
            failure.map_or(Ok(()), Err)?;
            let (destination, inherited) =
                label.map_or((Destination::Any, "".into()), |it| (it.destination, it.inherited));
            backlogs.push(Backlog { destination, inherited, segments: segments.into() });
        }
        backlogs.sort_by_key(|backlog| backlog.destination == Destination::Any);
        Ok(backlogs)
    }

    /// The next frames of a backlog, or `None` after the last.
    pub fn read(
        &self,
        backlog: &mut Backlog,
        report: &mut impl FnMut(Damage),
    ) -> io::Result<Option<Vec<Block>>> {
        while let Some(segment) = backlog.segments.front_mut() {
            if let Some(read) = segment.read(&self.folder, Block::default, report)? {
                return Ok(Some(read.blocks));
            }
            segment.torn_tail(&self.folder).into_iter().for_each(&mut *report);
            backlog.segments.pop_front();
        }
        Ok(None)
    }

    pub fn purge(&mut self, backlog: &Backlog) -> io::Result<()> {
        backlog.segments.iter().try_for_each(|segment| self.folder.remove(segment.name))?;
        self.folder.sync()
    }
}
