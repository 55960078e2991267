//! A spool's folder: its lock, its version, the names of its segments, and what is yet to be synced.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// It is in the name of an empty file, where no damage to a file's bytes can reach it.
const VERSION: u64 = 1;
const VERSION_PREFIX: &str = "version-";
const LOCK: &str = "lock";

/// Segments are read in the order of their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentName {
    pub lane: u64,
    pub number: u64,
    pub salt: u64,
}

impl SegmentName {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.strip_suffix(".seg")?.split('-');
        let mut next = || u64::from_str_radix(parts.next()?, 16).ok();
        let name = Self { lane: next()?, number: next()?, salt: next()? };
        (name.to_string() == text && name.lane >> 63 == 0).then_some(name)
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}-{:016x}-{:016x}.seg", self.lane, self.number, self.salt)
    }
}

struct Listing {
    version: Option<u64>,
    /// In order.
    segments: Vec<SegmentName>,
}

fn list(path: &Path) -> io::Result<Listing> {
    let mut listing = Listing { version: None, segments: Vec::new() };
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        let version = name.strip_prefix(VERSION_PREFIX).and_then(|it| it.parse().ok());
        listing.version = listing.version.max(version);
        listing.segments.extend(SegmentName::parse(&name));
    }
    listing.segments.sort_unstable();
    Ok(listing)
}

fn list_supported(path: &Path) -> io::Result<Listing> {
    match list(path)? {
        Listing { version: Some(version), .. } if version > VERSION => Err(io::Error::other(
            format!("it is of version {version}, and this pipewright reads version {VERSION}"),
        )),
        listing => Ok(listing),
    }
}

pub(super) fn is_spool(path: &Path) -> bool {
    list(path).is_ok_and(|listing| listing.version.is_some() || !listing.segments.is_empty())
}

/// Whether there is a spool at `path` that may hold frames. Of a later version, that is not known.
pub fn holds_frames(path: &Path) -> bool {
    list(path).is_ok_and(|it| !it.segments.is_empty() || it.version > Some(VERSION))
}

fn private() -> OpenOptions {
    let mut options = File::options();
    options.write(true).mode(0o600);
    options
}

fn lock(file: File) -> io::Result<File> {
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err(io::Error::other("a daemon or a `pipewright spool` command has locked it"))
        }
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// It keeps no segment open, so that its descriptors do not grow with its lanes.
pub struct Folder {
    path: PathBuf,
    _lock: Option<File>,
    unsynced: HashSet<SegmentName>,
    has_unsynced_names: bool,
    /// Its own name is synced with its first segment, so that a start need not wait for the disk.
    is_new: bool,
}

impl Folder {
    /// For the daemon, which makes what is missing. Returns the segments too.
    pub fn create(path: &Path) -> io::Result<(Self, Vec<SegmentName>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        list_supported(path)?;
        let lock = lock(private().create(true).open(path.join(LOCK))?)?;
        let Listing { version, segments } = list_supported(path)?;
        let is_new = version != Some(VERSION);
        if is_new {
            private().create(true).open(path.join(format!("{VERSION_PREFIX}{VERSION}")))?;
        }
        Ok((Self { is_new, ..Self::new(path, Some(lock)) }, segments))
    }

    /// For a command. It makes no file, since it may not run as the daemon's user.
    pub fn open(path: &Path) -> io::Result<(Self, Vec<SegmentName>)> {
        let lock = match private().open(path.join(LOCK)).or_else(|_| File::open(path.join(LOCK))) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            file => Some(lock(file?)?),
        };
        Ok((Self::new(path, lock), list_supported(path)?.segments))
    }

    fn new(path: &Path, _lock: Option<File>) -> Self {
        Self {
            path: path.into(),
            _lock,
            unsynced: HashSet::new(),
            has_unsynced_names: false,
            is_new: false,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn path_of(&self, name: SegmentName) -> PathBuf {
        self.path.join(name.to_string())
    }

    pub fn read(&self, name: SegmentName) -> io::Result<File> {
        File::open(self.path_of(name))
    }

    pub fn write(&mut self, name: SegmentName) -> io::Result<File> {
        let file = private().open(self.path_of(name))?;
        self.unsynced.insert(name);
        Ok(file)
    }

    pub fn add(&mut self, name: SegmentName) -> io::Result<()> {
        let add = |folder: &Self| private().create_new(true).open(folder.path_of(name));
        match add(self) {
            // Somebody has removed the folder.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                *self = Self::create(&self.path)?.0;
                add(self)?
            }
            file => file?,
        };
        self.has_unsynced_names = true;
        Ok(())
    }

    pub fn remove(&mut self, name: SegmentName) -> io::Result<()> {
        self.unsynced.remove(&name);
        self.has_unsynced_names = true;
        unless_missing(fs::remove_file(self.path_of(name)))
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty() && !self.has_unsynced_names
    }

    /// What fails stays unsynced.
    pub fn sync(&mut self) -> io::Result<()> {
        for name in self.unsynced.clone() {
            unless_missing(self.read(name).and_then(|file| file.sync_data()))?;
            self.unsynced.remove(&name);
        }
        if self.has_unsynced_names {
            unless_missing(File::open(&self.path).and_then(|folder| folder.sync_all()))?;
            self.has_unsynced_names = false;
        }
        // The parent need not be readable.
        if std::mem::take(&mut self.is_new)
            && let Ok(parent) = File::open(self.path.join(".."))
        {
            parent.sync_all()?;
        }
        Ok(())
    }
}

fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
