//! From plaintext to a socket's records, and back from the socket's counts to plaintext.

use std::collections::VecDeque;
use std::io;

use crate::engine::buffer_pool;
use crate::engine::transport::stream::StreamSocket;
use crate::tls::LONGEST_PLAINTEXT;

/// So much is encrypted for one write, and a stalled connection may be left holding it.
const BATCH: usize = 7 * LONGEST_PLAINTEXT;
/// Room for the headers and tags of a batch.
const BATCH_OVERHEAD: usize = 512;
/// The kernel is asked which records are acknowledged once there are this many.
const FEW_RECORDS: usize = 32;

#[derive(Clone, Copy)]
struct Record {
    length: u32,
    plaintext: u32,
}

#[derive(Default)]
pub struct Output {
    /// What the kernel has yet to take.
    unsent: Vec<u8>,
    /// From the oldest that may be unacknowledged. The socket's send buffer bounds them.
    records: VecDeque<Record>,
    /// How many of `records` the kernel has whole, and how much of the next.
    written: usize,
    part: usize,
    /// Plaintext that is encrypted, and that the caller still has because `send` has not taken it.
    encrypted: usize,
    /// How much of that is in records that are written.
    takeable: usize,
    has_ended: bool,
}

impl Output {
    pub fn starting_with(prefix: &[u8]) -> Self {
        let mut output = Self::default();
        output.push_control(prefix);
        output
    }

    /// Adds bytes that carry no plaintext.
    pub fn push_control(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() && !self.has_ended {
            buffer_pool::extend_sized(&mut self.unsent, bytes);
            self.records.push_back(Record { length: bytes.len() as u32, plaintext: 0 });
        }
    }

    /// Takes less than all of `parts` only if the socket is full.
    pub fn send(
        &mut self,
        socket: &StreamSocket,
        parts: [&[u8]; 2],
        mut encrypt: impl FnMut(&[u8], &mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<usize> {
        let [first, second] = parts;
        let offered = first.len() + second.len();
        while self.flush(socket)? && self.encrypted < offered {
            let end = offered.min(self.encrypted + BATCH);
            self.unsent = buffer_pool::take_sized(end - self.encrypted + BATCH_OVERHEAD);
            while self.encrypted < end {
                let rest = first.get(self.encrypted..).filter(|rest| !rest.is_empty());
                let rest = rest.unwrap_or_else(|| &second[self.encrypted - first.len()..]);
                let plaintext = rest.len().min(LONGEST_PLAINTEXT).min(end - self.encrypted);
                let before = self.unsent.len();
                encrypt(&rest[..plaintext], &mut self.unsent)?;
                let length = (self.unsent.len() - before) as u32;
                self.records.push_back(Record { length, plaintext: plaintext as u32 });
                self.encrypted += plaintext;
            }
        }
        let taken = self.takeable.min(offered);
        (self.takeable, self.encrypted) = (self.takeable - taken, self.encrypted - taken);
        Ok(taken)
    }

    /// Returns whether the kernel has taken all. After an error the rest is dropped.
    pub fn flush(&mut self, socket: &StreamSocket) -> io::Result<bool> {
        if self.unsent.is_empty() {
            return Ok(true);
        }
        let length = match socket.send(&self.unsent, &[]) {
            Ok(length) => length,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => {
                (self.unsent, self.has_ended) = (Vec::new(), true);
                return Err(error);
            }
        };
        let rest = self.unsent[length..].to_vec();
        buffer_pool::give_sized(std::mem::replace(&mut self.unsent, rest));
        self.note_written(length);
        if self.written >= FEW_RECORDS.max(self.records.capacity() / 4 * 3) {
            self.forget_acknowledged(socket.unacknowledged());
        }
        Ok(self.unsent.is_empty())
    }

    fn note_written(&mut self, bytes: usize) {
        self.part += bytes;
        while let Some(record) =
            self.records.get(self.written).filter(|it| it.length as usize <= self.part)
        {
            self.part -= record.length as usize;
            self.takeable += record.plaintext as usize;
            self.written += 1;
        }
    }

    /// The written records that reach into the last `bytes` that the kernel has taken, the newest first.
    fn last_written(&self, bytes: usize) -> impl Iterator<Item = &Record> {
        let mut left = bytes.saturating_sub(self.part);
        self.records.range(..self.written).rev().take_while(move |record| {
            let after = left.saturating_sub(record.length as usize);
            std::mem::replace(&mut left, after) > 0
        })
    }

    /// It leaves room for as many records again, so that the cost is spread over them.
    fn forget_acknowledged(&mut self, unacknowledged: usize) {
        let kept = self.last_written(unacknowledged).count();
        self.records.drain(..self.written - kept);
        self.written = kept;
        self.records.shrink_to(FEW_RECORDS.max(4 * self.records.len()));
        self.records.reserve(self.records.len());
    }

    /// A peer can read nothing of a record until it has the whole, so each counts whole.
    pub fn plaintext_in_last(&self, bytes: usize) -> usize {
        let plaintext: usize =
            self.last_written(bytes).map(|record| record.plaintext as usize).sum();
        plaintext.saturating_sub(self.takeable)
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    pub fn end(&mut self) {
        self.has_ended = true;
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn memory(&self) -> usize {
        self.unsent.capacity()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::transport::SharedMemory;

    const TAG: [u8; 22] = [0; 22];

    fn seal(plaintext: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        out.extend([plaintext, &TAG].concat());
        Ok(())
    }

    #[test]
    fn plaintext_is_taken_once_and_only_with_its_whole_record() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let memory = SharedMemory::default();
            let (socket, mut output) = (StreamSocket::Memory(memory.clone()), Output::default());
            let text = Vec::from_iter((0..random.usize(1..400_000)).map(|_| random.u8(1..)));
            let (mut taken, mut offered) = (0, 0);
            while taken < text.len() {
                memory.borrow_mut().room = Some(random.usize(..60_000));
                offered = text.len().min(offered + random.usize(..200_000));
                let (first, second) =
                    text[taken..offered].split_at(random.usize(..=offered - taken));
                taken += output.send(&socket, [first, second], seal).unwrap();
                let wire = memory.borrow().writes.concat();
                let whole = memchr::memmem::rfind(&wire, &TAG).unwrap_or(0);
                let readable =
                    Vec::from_iter(wire[..whole].iter().copied().filter(|&byte| byte != 0));
                assert!(readable == text[..taken], "seed {seed}");
            }
        }
    }

    #[test]
    fn a_record_counts_as_unacknowledged_until_its_last_byte_is() {
        let memory = SharedMemory::default();
        let (socket, mut output) =
            (StreamSocket::Memory(memory.clone()), Output::starting_with(b"PROXY"));
        memory.borrow_mut().room = Some(5 + 122 + 222 + 10);
        assert_eq!(output.send(&socket, [&[1; 100], &[1; 200]], seal).unwrap(), 300);
        assert_eq!(output.send(&socket, [&[1; 400], &[]], seal).unwrap(), 0);
        let unacknowledged =
            [0, 10, 11, 232, 233, 359].map(|bytes| output.plaintext_in_last(bytes));
        assert_eq!(unacknowledged, [0, 0, 200, 200, 300, 300]);
    }

    #[test]
    fn acknowledged_records_are_forgotten() {
        let (socket, mut output) =
            (StreamSocket::Memory(SharedMemory::default()), Output::default());
        for _ in 0..10_000 {
            output.send(&socket, [b"x", b""], seal).unwrap();
        }
        assert!(output.records.capacity() <= 2 * FEW_RECORDS);
    }
}
