//! Random upstream settings.

use fastrand::Rng;

use crate::upstream::key::Key;
use crate::upstream::{
    Balance, Failback, HealthOptions, OnDown, QueuePolicy, Ring, ServerOptions, Unavailable,
    UpstreamOptions,
};
use crate::values::{List, Size, SocketOptions, Timeout};

pub const SERVERS: usize = 4;
/// Small, so that queues fill within a few steps.
pub const LARGEST_QUEUE: usize = 600;
const BALANCES: [Balance; 5] =
    [Balance::RoundRobin, Balance::LeastConnections, Balance::Hash, Balance::All, Balance::First];
const RINGS: [Ring; 3] = [Ring::CarbonCh, Ring::Fnv1aCh, Ring::JumpFnv1aCh];
const POLICIES: [QueuePolicy; 3] =
    [QueuePolicy::Pause, QueuePolicy::DropNewest, QueuePolicy::DropOldest];

pub fn random_options(rng: &mut Rng, resend: Option<bool>, may_drop: bool) -> UpstreamOptions {
    thread_local! {
        static FIRST_WORD: Key = crate::upstream::send::tests::options("a", "key = { until = ' ' }").key;
    }
    let first = rng.usize(..SERVERS);
    let servers = (0..rng.usize(1..=SERVERS)).map(|position| {
        let number = (first + position) % SERVERS;
        let mut server = ServerOptions::parse(&format!("127.0.0.1:{}", number + 1)).unwrap();
        server.name = Some(number.to_string());
        server.weight = if rng.bool() { 1 } else { rng.u32(1..4) };
        server.backup = position > 0 && rng.u8(..4) == 0;
        server
    });
    let servers = List(servers.collect());
    let balance = BALANCES[rng.usize(..BALANCES.len())];
    let is_hash = balance == Balance::Hash;
    let checks = HealthOptions { rise: rng.u32(1..3), fall: rng.u32(1..3), ..Default::default() };
    let ring =
        if is_hash && rng.bool() { RINGS[rng.usize(..RINGS.len())] } else { Ring::Rendezvous };
    UpstreamOptions {
        replicas: if is_hash && rng.bool() { rng.u32(1..=servers.len() as u32) } else { 1 },
        servers,
        balance,
        ring,
        when_full: if may_drop {
            POLICIES[rng.usize(..POLICIES.len())]
        } else {
            QueuePolicy::Pause
        },
        key: if ring.is_graphite() || (is_hash && rng.bool()) {
            FIRST_WORD.with(Key::clone)
        } else {
            Key::ClientIp
        },
        unavailable: if is_hash && rng.bool() { Unavailable::Queue } else { Unavailable::Rehash },
        failback: if rng.bool() { Failback::Manual } else { Failback::default() },
        on_down: if rng.bool() { OnDown::Close } else { OnDown::Keep },
        health: rng.bool().then_some(checks),
        queue: Size(rng.usize(1..=LARGEST_QUEUE)),
        resend: resend.unwrap_or_else(|| rng.bool()),
        socket: SocketOptions {
            ack_timeout: [None, None, Some(Timeout::seconds(1)), Some(Timeout::OFF)]
                [rng.usize(..4)],
            ..SocketOptions::default()
        },
        ..UpstreamOptions::default()
    }
}
