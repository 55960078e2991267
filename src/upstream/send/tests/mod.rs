//! The sending side with a fake clock and no sockets.

mod connection_copy;
mod fake_io;
mod frame_queue;
mod link;
mod outages;
mod sender;
mod simulation;
mod spool_simulation;
mod when_full;
mod worker;

use std::sync::{Arc, LazyLock};

use crate::engine::{EventLoopGroup, Frames, FramingId, Span};
use crate::framing::tests::framer;
use crate::stats::{Counter, Dropped, Stat};
use crate::upstream::{Network, Pool, ServerProtocol, UpstreamOptions};

/// A pool whose changes reach no loop.
fn new_pool(options: &UpstreamOptions) -> Arc<Pool> {
    static NETWORK: LazyLock<Arc<Network>> =
        LazyLock::new(|| Network::new(EventLoopGroup::of(Vec::new())).unwrap());
    Pool::new("test", options, None, &NETWORK)
}

/// The keys of an upstream, with a server for each letter of `names`.
fn options(names: &str, keys: &str) -> UpstreamOptions {
    let server = |name| format!("{{ name = '{name}', address = '127.0.0.1:{}' }}", name as u32);
    let servers: Vec<_> = names.chars().map(server).collect();
    toml::from_str(&format!("servers = [{}]\n{keys}", servers.join(","))).unwrap()
}

fn protocol(framing: &str) -> ServerProtocol {
    ServerProtocol {
        encoder: Some(framer(framing)),
        framer: framing.into(),
        handlers: Arc::new(|_, _| {}),
        rules: framer(framing).payload_rules(),
    }
}

/// Lines as a framer hands them on.
struct Lines {
    data: Vec<u8>,
    spans: Vec<Span>,
}

impl Lines {
    fn new(payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut lines = Self { data: Vec::new(), spans: Vec::new() };
        for payload in payloads {
            let start = lines.data.len();
            lines.data.extend_from_slice(payload.as_ref());
            lines.data.push(b'\n');
            lines.spans.push(Span::new(start..lines.data.len(), start..lines.data.len() - 1));
        }
        lines
    }

    fn frames(&self, framing: FramingId) -> Frames<'_> {
        Frames { data: &self.data, spans: &self.spans, framing }
    }
}

/// Received, written and dropped frames.
fn counts(pool: &Pool) -> (usize, usize, usize) {
    let dropped: u64 = Dropped::ALL.iter().map(|&reason| pool.counters.get(reason)).sum();
    let get = |stat: Stat| pool.counters.get(stat) as usize;
    (get(Stat::FramesReceived), get(Stat::FramesWritten), dropped as usize)
}
