//! The Graphite lines of the load, and the patterns that route them.

use fastrand::Rng;

/// Each has a name of its own, and ends in its number, as the last four digits of the timestamp.
pub const LINES: usize = 10_000;

const SERVICES: [&str; 8] =
    ["accounts", "billing", "catalog", "checkout", "gateway", "inventory", "search", "shipping"];
const ZONES: [&str; 4] = ["central-1", "east-2", "north-1", "west-3"];
const MEASURES: [&str; 8] = [
    "cpu.total.user.percent",
    "disk.nvme0n1.write_bytes",
    "http.requests.status_200.count",
    "http.responses.latency.p99",
    "jvm.memory.heap.used_bytes",
    "network.eth0.packets_received",
    "postgres.pool.connections.idle",
    "queue.orders.oldest_age_seconds",
];

/// Whether the last route takes this line. It takes half, in no short rhythm. The last line is
/// among them, so its arrival shows that the server has read them all.
pub fn is_routed(number: usize) -> bool {
    number.count_ones() % 2 == (LINES - 1).count_ones() % 2
}

/// `prod.SERVICE.REGION.HOST.MEASURE VALUE TIMESTAMP`, of this length without its LF.
pub fn line(number: usize, length: usize) -> Vec<u8> {
    let mut random = Rng::with_seed(number as u64);
    let [service, zone, measure] =
        [&SERVICES[..], &ZONES, &MEASURES].map(|words| words[random.usize(..words.len())]);
    let continent = if is_routed(number) { "eu" } else { "us" };
    let start = format!("prod.{service}.{continent}-{zone}.web{number}-");
    let end = format!(".{measure} {}.{:02} 170000{number:04}", random.u16(..), random.u8(..100));
    let host_id: String = (start.len() + end.len()..length).map(|_| random.digit(16)).collect();
    [start, host_id, end].concat().into_bytes()
}

/// Routes of which only the last matches any line.
#[derive(Clone, Copy, PartialEq)]
pub struct Rules {
    pub count: usize,
    pub anchored: bool,
}

impl Rules {
    pub const FIFTY_MISSES: Self = Self { count: 51, anchored: true };
    /// The backend of the last route. The others lead to a backend that must get nothing.
    pub const TAKER: usize = 0;

    /// Each pattern with its backend. All have a character class, since carbon-c-relay compares a
    /// plain string without its regex engine.
    pub fn patterns(self) -> impl Iterator<Item = (String, usize)> {
        let start = if self.anchored { "^prod" } else { "" };
        let mut random = Rng::with_seed(1);
        let misses = (1..self.count).map(move |_| {
            let service: String = (0..10).map(|_| random.lowercase()).collect();
            (format!(r"{start}\.{service}\.[^.]+\.db[0-9]+"), Self::TAKER + 1)
        });
        misses.chain([(format!(r"{start}\.[a-z]+\.eu-"), Self::TAKER)])
    }
}
