//! Reads segments to their end, by `Reader` and by `Offline`.

use std::fs;
use std::io::Cursor;

use pipewright::upstream::spool::record::{Reader, Record};
use pipewright::upstream::spool::{Block, Offline};

use crate::format::{SALT, SUMMARY};

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub wire: Vec<u8>,
    pub payload: Vec<u8>,
    pub origin: u16,
}

pub fn frames_of(block: &Block) -> Vec<Frame> {
    let frame = |(at, payload): (usize, &[u8])| Frame {
        wire: block.data[block.spans[at].wire()].to_vec(),
        payload: payload.to_vec(),
        origin: block.origins.get(at).copied().unwrap_or(0),
    };
    block.payloads().enumerate().map(frame).collect()
}

pub fn records(file: &[u8]) -> Vec<Record> {
    let mut reader = Reader::new(Cursor::new(file), SUMMARY as u64, SALT).unwrap();
    std::iter::from_fn(|| reader.next_record().unwrap()).collect()
}

/// The frames of a lane of these segments, and how many it reports as lost. Together they must be
/// as many as it claimed to hold.
pub fn lane(files: &[Vec<u8>]) -> (Vec<Frame>, u64) {
    let folder = tempfile::tempdir().unwrap();
    for (number, file) in files.iter().enumerate() {
        let name = format!("{:016x}-{number:016x}-{SALT:016x}.seg", 0);
        fs::write(folder.path().join(name), file).unwrap();
    }
    let spool = Offline::open(folder.path()).unwrap();
    let (mut frames, mut lost, mut claimed) = (Vec::new(), 0, 0);
    for mut backlog in spool.backlogs().unwrap() {
        claimed += backlog.frames();
        assert_eq!(backlog.oldest().is_some(), backlog.frames() > 0);
        while let Some(blocks) = spool.read(&mut backlog, &mut |it| lost += it.frames).unwrap() {
            frames.extend(blocks.iter().flat_map(frames_of));
        }
    }
    assert_eq!(frames.len() as u64 + lost, claimed, "{lost} were reported as lost");
    (frames, lost)
}
