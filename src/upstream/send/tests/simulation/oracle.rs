//! Knows every frame of a run, and compares the daemon's counters with what the servers really got.

use std::collections::HashMap;
use std::sync::Arc;

use super::config::{LARGEST_QUEUE, SERVERS};
use super::world::{LARGEST_SEND, WORKERS};
use crate::upstream::balancer::Balancer;
use crate::upstream::send::batch::{Batch, Content, FRAME_OVERHEAD};
use crate::upstream::send::io::LinkId;
use crate::upstream::send::link::Link;
use crate::upstream::send::tests::counts;
use crate::upstream::send::tests::fake_io::{Socket, SocketState};
use crate::upstream::send::tests::worker::Worker;
use crate::upstream::server_list::ServerList;
use crate::upstream::{Balance, Key, Pool, Server, Unavailable};

const LARGEST_FRAME: usize = 32 + FRAME_OVERHEAD;
const KEYS: usize = 7;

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
    /// Whether the upstream made copies at some time before any server had it.
    may_be_copied: bool,
    /// The servers that the settings since it was sent have allowed it to go to.
    may_go_to: [bool; SERVERS],
    is_delivered: [bool; SERVERS],
    is_acknowledged: [bool; SERVERS],
    /// The link that it was last seen in, and for each server the link of that server's copy.
    link: Option<LinkId>,
    copy_links: [Option<LinkId>; SERVERS],
    is_requeued: bool,
}

/// What has been read of one connection.
#[derive(Default)]
struct Reader {
    /// The ends of the last delivered frame, and of the last acknowledged one.
    offset: usize,
    acknowledged: usize,
    last_frames: HashMap<Client, usize>,
}

#[derive(Default)]
pub struct Oracle {
    frames: Vec<Frame>,
    readers: [Vec<Reader>; WORKERS],
    /// Whole frames that servers have acknowledged, each copy counted.
    acknowledged: usize,
    /// Frames in queues at the last check.
    queued: usize,
    makes_copies: bool,
    /// For each key, the servers that its frames may go to now.
    owners: [[bool; SERVERS]; KEYS],
    has_hashed: bool,
    may_resend: bool,
}

pub fn number_of(server: &Arc<Server>) -> usize {
    usize::from(server.identity().as_bytes()[0] - b'0')
}

/// A key, the frame's number, and padding to vary the length.
fn payload(number: usize) -> String {
    format!("{} {number:04}{}", number % KEYS, &"........................"[..number % 24])
}

fn number_in(payload: &[u8]) -> Option<usize> {
    str::from_utf8(payload.get(2..6)?).ok()?.parse().ok()
}

impl Frame {
    /// Marks it in `seen`, and says whether that makes it a repeat.
    fn is_repeat(may_be_copied: bool, seen: &mut [bool; SERVERS], server: usize) -> bool {
        let was_anywhere = seen.contains(&true);
        std::mem::replace(&mut seen[server], true) || (was_anywhere && !may_be_copied)
    }
}

impl Oracle {
    pub fn new(pool: &Pool, may_resend: bool) -> Self {
        let mut oracle = Self { may_resend, ..Self::default() };
        oracle.follow(pool);
        oracle
    }

    pub fn new_frame(&mut self, client: Client) -> String {
        let (may_be_copied, may_go_to) = (self.makes_copies, self.owners[self.frames.len() % KEYS]);
        self.frames.push(Frame { client, may_be_copied, may_go_to, ..Frame::default() });
        payload(self.frames.len() - 1)
    }

    /// Takes note of the pool's settings.
    pub fn follow(&mut self, pool: &Pool) {
        let server_list = pool.server_list();
        self.makes_copies = server_list.options.makes_copies();
        self.has_hashed |= server_list.options.balance == Balance::Hash;
        self.owners = std::array::from_fn(|key| owners_of(&server_list, key));
        for (number, frame) in self.frames.iter_mut().enumerate() {
            if !frame.is_acknowledged.contains(&true) {
                frame.may_be_copied |= self.makes_copies;
                (0..SERVERS).for_each(|at| frame.may_go_to[at] |= self.owners[number % KEYS][at]);
            }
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
            let (queued, held) = self.inspect(worker, &mut servers);
            require!(held == worker.io.charged, "{held} bytes held, {} charged", worker.io.charged);
            size += queued;
        }
        let (queued, acknowledged) = (self.queued, self.acknowledged);
        let (received, written, dropped) = counts(pool);
        require!(
            received == written + queued + dropped,
            "frames are unaccounted for: {received} != {written} + {queued} + {dropped}"
        );
        // An acknowledged frame counts as queued until the next check.
        require!(
            (written..=written + queued).contains(&acknowledged),
            "{written} frames count as written, and the servers acknowledged {acknowledged}"
        );
        gauged_frames += servers
            .iter()
            .map(|server| server.queued.frames() + server.unacknowledged.frames())
            .sum::<usize>();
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

    /// Notes where each queued frame is, and which servers have any. Returns the bytes that the kernel
    /// has yet to take, and the memory held.
    fn inspect(&mut self, worker: &Worker, servers: &mut Vec<Arc<Server>>) -> (usize, usize) {
        let sender = worker.shared.sender.borrow();
        let (links, unassigned) = sender.contents();
        let (mut size, mut memory) = (unassigned.size(), unassigned.size());
        self.queued += unassigned.count();
        unassigned.batches().for_each(|batch| self.note_place(batch, None));
        for link in links.filter(|link| !link.is_empty()) {
            let parts = link.delivery().parts();
            size += link.held();
            memory += link.queued().size() + parts[0].memory() + parts[1].memory();
            self.queued += link.queued().count() + parts[0].count() + parts[1].count();
            let batches =
                parts.into_iter().flat_map(|part| part.batches()).chain(link.queued().batches());
            batches.for_each(|batch| self.note_place(batch, Some(link)));
            if !servers.iter().any(|known| Arc::ptr_eq(known, link.server())) {
                servers.push(link.server().clone());
            }
        }
        (size, memory)
    }

    fn note_place(&mut self, batch: &Batch, link: Option<&Link>) {
        let is_copy = matches!(batch.content(), Content::Copies(_));
        for number in batch.frames().payloads().filter_map(number_in) {
            let frame = &mut self.frames[number];
            // A frame becomes copies only on its way out of the unassigned frames.
            frame.is_requeued |= is_copy && frame.link.is_some();
            let last = match link.filter(|_| is_copy) {
                Some(link) => &mut frame.copy_links[number_of(link.server())],
                None => &mut frame.link,
            };
            let now = link.map(Link::id);
            frame.is_requeued |= std::mem::replace(last, now).is_some_and(|last| Some(last) != now);
        }
    }

    fn read(&mut self, socket: &Socket, worker: usize, number: usize) -> Result<(), String> {
        let (reader, server) = (&mut self.readers[worker][number], number_of(&socket.server));
        let acknowledged = &socket.written[..socket.acknowledged];
        while let Some(number) = next_frame(acknowledged, &mut reader.acknowledged)? {
            let frame = &mut self.frames[number];
            let is_repeat =
                Frame::is_repeat(frame.may_be_copied, &mut frame.is_acknowledged, server);
            require!(!is_repeat, "frame {number} was sent twice, though it was acknowledged");
            self.acknowledged += 1;
        }
        while let Some(number) =
            next_frame(&socket.written[..socket.delivered], &mut reader.offset)?
        {
            let frame = &mut self.frames[number];
            let is_repeat = Frame::is_repeat(frame.may_be_copied, &mut frame.is_delivered, server);
            require!(!is_repeat || self.may_resend, "frame {number} was sent twice");
            require!(frame.may_go_to[server], "frame {number} went to the wrong server, {server}");
            frame.is_requeued |=
                frame.copy_links[server].or(frame.link).is_some_and(|link| link != socket.link);
            if !frame.is_requeued {
                let last = reader.last_frames.insert(frame.client, number);
                require!(last < Some(number), "frame {number} came after frame {last:?}");
            }
        }
        let is_whole = socket.written.last().is_none_or(|&last| last == b'\n');
        require!(is_whole || socket.state != SocketState::Closed, "a clean close inside a frame");
        Ok(())
    }
}

/// With `unavailable = "queue"` a key has its servers whatever their health. With backups, or other
/// settings, any server may be right.
fn owners_of(server_list: &ServerList, key: usize) -> [bool; SERVERS] {
    let ServerList { options, members, .. } = server_list;
    if options.unavailable == Unavailable::Rehash
        || options.key == Key::ClientIp
        || members.iter().any(|member| member.backup)
    {
        return [true; SERVERS];
    }
    let balancer = Balancer::new(server_list.strategy(false), server_list.candidates(|_| true));
    let (hash, mut indexes) = (options.hash_of(payload(key).as_bytes(), 0), Vec::new());
    balancer.replicas(&mut balancer.cursor_at(0), hash, &mut indexes);
    std::array::from_fn(|server| indexes.iter().any(|&at| number_of(&members[at].server) == server))
}

/// The number of the whole frame at `offset`, which it moves past that frame.
fn next_frame(stream: &[u8], offset: &mut usize) -> Result<Option<usize>, String> {
    let Some(length) = memchr::memchr(b'\n', &stream[*offset..]) else { return Ok(None) };
    let line = &stream[*offset..][..length];
    *offset += length + 1;
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let number = number_in(line).filter(|&number| payload(number).as_bytes() == line);
    number.map(Some).ok_or_else(|| format!("a torn frame: {}", line.escape_ascii()))
}
