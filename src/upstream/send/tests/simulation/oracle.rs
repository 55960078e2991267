//! Knows every frame of a run, and compares the daemon's counters with what the servers really got.

use std::collections::HashMap;
use std::sync::Arc;

use super::config::{LARGEST_QUEUE, SERVERS};
use super::world::{LARGEST_SEND, WORKERS};
use crate::upstream::send::batch::{Content, FRAME_OVERHEAD};
use crate::upstream::send::io::LinkId;
use crate::upstream::send::tests::counts;
use crate::upstream::send::tests::fake_io::{Socket, SocketState};
use crate::upstream::send::tests::worker::Worker;
use crate::upstream::{Balance, Pool, Server};

const LARGEST_FRAME: usize = 32 + FRAME_OVERHEAD;

/// A worker's number, and a client's on that worker.
type Client = (usize, usize);

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

#[derive(Default)]
struct Frame {
    client: Client,
    /// Whether `balance` was `all` at some time before any server had it.
    may_be_copied: bool,
    is_delivered: [bool; SERVERS],
    /// The link that it was last seen in, and for each server the link of that server's copy.
    link: Option<LinkId>,
    copy_links: [Option<LinkId>; SERVERS],
    is_requeued: bool,
}

/// What has been read of one connection.
#[derive(Default)]
struct Reader {
    offset: usize,
    last_frames: HashMap<Client, usize>,
}

pub struct Oracle {
    frames: Vec<Frame>,
    readers: [Vec<Reader>; WORKERS],
    /// Whole frames that servers got, each copy counted.
    delivered: usize,
    /// Frames in queues at the last check.
    queued: usize,
    balance: Balance,
    has_hashed: bool,
}

pub fn number_of(server: &Arc<Server>) -> usize {
    usize::from(server.identity().as_bytes()[0] - b'0')
}

/// A key, the frame's number, and padding to vary the length.
fn payload(number: usize) -> String {
    format!("{} {number:04}{}", number % 7, &"........................"[..number % 24])
}

fn number_in(payload: &[u8]) -> Option<usize> {
    str::from_utf8(payload.get(2..6)?).ok()?.parse().ok()
}

impl Oracle {
    pub fn new(balance: Balance) -> Self {
        let has_hashed = balance == Balance::Hash;
        let readers = Default::default();
        Self { frames: Vec::new(), readers, delivered: 0, queued: 0, balance, has_hashed }
    }

    pub fn new_frame(&mut self, client: Client) -> String {
        let may_be_copied = self.balance == Balance::All;
        self.frames.push(Frame { client, may_be_copied, ..Frame::default() });
        payload(self.frames.len() - 1)
    }

    pub fn set_balance(&mut self, balance: Balance) {
        self.balance = balance;
        self.has_hashed |= balance == Balance::Hash;
        for frame in self.frames.iter_mut().filter(|frame| !frame.is_delivered.contains(&true)) {
            frame.may_be_copied |= balance == Balance::All;
        }
    }

    pub fn requeued(&self) -> usize {
        self.frames.iter().filter(|frame| frame.is_requeued).count()
    }

    pub fn check(&mut self, pool: &Pool, workers: &[Worker]) -> Result<(), String> {
        let (mut size, mut gauged_frames) = (0, pool.unassigned.frames());
        let mut servers = Vec::new();
        self.queued = 0;
        for (index, worker) in workers.iter().enumerate() {
            self.readers[index].resize_with(worker.io.sockets.len(), Reader::default);
            for (number, socket) in worker.io.sockets.iter().enumerate() {
                self.read(socket, index, number)?;
            }
            let held = self.inspect(worker, &mut servers);
            require!(held == worker.io.charged, "{held} bytes held, {} charged", worker.io.charged);
            size += held;
        }
        let (queued, delivered) = (self.queued, self.delivered);
        let (received, written, dropped) = counts(pool);
        require!(
            received == written + queued + dropped,
            "frames are unaccounted for: {received} != {written} + {queued} + {dropped}"
        );
        // Frames in flight count as queued until the kernel has taken their whole batch.
        require!(
            (written..=written + queued).contains(&delivered),
            "{written} frames count as written, and the servers got {delivered}"
        );
        gauged_frames += servers.iter().map(|server| server.queued.frames()).sum::<usize>();
        require!(gauged_frames == queued, "the gauges show {gauged_frames} of {queued} frames");
        require!(size <= self.memory_bound(), "{size} bytes are held");
        Ok(())
    }

    pub fn check_end(&self, pool: &Pool) -> Result<(), String> {
        let (received, _, dropped) = counts(pool);
        require!(self.queued == 0, "{} frames are still queued", self.queued);
        let missing =
            self.frames.iter().filter(|frame| !frame.is_delivered.contains(&true)).count();
        require!(
            missing <= dropped,
            "{missing} frames are missing, and {dropped} count as dropped"
        );
        let (sent, has_copies) = (self.frames.len(), self.frames.iter().any(|it| it.may_be_copied));
        require!(
            received == sent || (has_copies && received > sent),
            "{received} of {sent} received"
        );
        Ok(())
    }

    /// The queues, as much again for frames that wait for a server, and as much for each worker's
    /// requeued frames. Under `hash`, kept frames may exceed their queue by more than a run sends.
    fn memory_bound(&self) -> usize {
        let queues = SERVERS * (LARGEST_QUEUE + WORKERS * LARGEST_FRAME);
        let excess = if self.has_hashed { 4 << 20 } else { 0 };
        (2 + WORKERS) * queues + 3 * LARGEST_SEND * LARGEST_FRAME + excess
    }

    /// Notes where each queued frame is, and which servers have any. Returns the bytes held.
    fn inspect(&mut self, worker: &Worker, servers: &mut Vec<Arc<Server>>) -> usize {
        let mut size = 0;
        for (link, batch) in worker.shared.sender.borrow().batches() {
            size += batch.size();
            self.queued += batch.count();
            if let Some(server) = link.map(|link| link.server())
                && !servers.iter().any(|known| Arc::ptr_eq(known, server))
            {
                servers.push(server.clone());
            }
            for number in batch.frames().payloads().filter_map(number_in) {
                let frame = &mut self.frames[number];
                // A frame becomes copies only on its way out of the unassigned frames.
                frame.is_requeued |=
                    matches!(batch.content(), Content::Copies(_)) && frame.link.is_some();
                let last = match (batch.content(), link) {
                    (Content::Copies(_), Some(link)) => {
                        &mut frame.copy_links[number_of(link.server())]
                    }
                    _ => &mut frame.link,
                };
                let now = link.map(|link| link.id());
                frame.is_requeued |=
                    std::mem::replace(last, now).is_some_and(|last| Some(last) != now);
            }
        }
        size
    }

    fn read(&mut self, socket: &Socket, worker: usize, number: usize) -> Result<(), String> {
        let reader = &mut self.readers[worker][number];
        while let Some(length) = memchr::memchr(b'\n', &socket.written[reader.offset..]) {
            let line = &socket.written[reader.offset..][..length];
            reader.offset += length + 1;
            self.delivered += 1;
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            let number = number_in(line).filter(|&number| payload(number).as_bytes() == line);
            let number = number.ok_or_else(|| format!("a torn frame: {}", line.escape_ascii()))?;
            let (frame, server) = (&mut self.frames[number], number_of(&socket.server));
            let is_repeat = match frame.may_be_copied {
                true => frame.is_delivered[server],
                false => frame.is_delivered.contains(&true),
            };
            require!(!is_repeat, "frame {number} was sent twice");
            frame.is_delivered[server] = true;
            frame.is_requeued |=
                frame.copy_links[server].or(frame.link).is_some_and(|link| link != socket.link);
            if !frame.is_requeued {
                let last = reader.last_frames.insert(frame.client, number);
                require!(last < Some(number), "frame {number} came after frame {last:?}");
            }
        }
        let is_whole = reader.offset == socket.written.len();
        require!(is_whole || socket.state != SocketState::Closed, "a clean close inside a frame");
        Ok(())
    }
}
