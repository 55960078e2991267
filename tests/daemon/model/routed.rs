//! Per-frame routes after a rewrite, to a ring with two replicas and to a single server. One of the
//! ring's servers is killed. Each frame reaches the destinations of its routes and no other, once,
//! and a copy that is missing is counted for a reason that `when_full` allows.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use pipewright::daemon::admin::report::{Status, UpstreamStatus};

use super::collector::{Collector, datagram_client};
use super::control::SharedControl;
use super::payload::{Framing, origin, payload, put_in_pieces, random_pause};
use super::route::Handling::{Converted, Framed};
use super::route::Route;
use super::route::Transport::{Tcp, Udp};
use super::{Check, Scenario};
use crate::support::*;

const REPLICAS: usize = 2;
/// The position of the single server among the collectors. Those before it are the ring's.
const SINGLE: usize = 3;

/// A frame's number decides its routes, by its last digit. 0 is dropped, and 9 has no route.
fn is_for_ring(number: usize) -> bool {
    matches!(number % 10, 1..=6)
}

fn is_for_single(number: usize) -> bool {
    matches!(number % 10, 3..=8)
}

/// The listener puts the number first, where it is the ring's key. One route adds a mark.
fn rewritten(sender: u64, number: usize, longest: usize) -> Vec<u8> {
    let start = format!("{number} {sender} ");
    let mark = if number % 10 == 8 { "marked " } else { "" };
    [start.as_bytes(), mark.as_bytes(), &payload(sender, number, longest)[start.len()..]].concat()
}

struct Routed {
    /// Its kind is the upstreams' `when_full`.
    route: Route,
    ring: &'static str,
    collectors: [Collector; 4],
    /// The servers that each key has ever reached.
    homes: Mutex<HashMap<usize, BTreeSet<usize>>>,
}

pub fn scenarios() -> impl Iterator<Item = Box<dyn Scenario>> {
    let rings = ["carbon_ch", "fnv1a_ch", "jump_fnv1a_ch", "rendezvous"].into_iter().cycle();
    let kinds = ["pause", "drop_newest", "drop_oldest"];
    let routes = kinds.map(|when_full| Route::all(when_full, &[Tcp, Udp], &[Tcp], &[Framed]));
    routes.concat().into_iter().zip(rings).map(|(route, ring)| {
        let collectors = [Framed, Framed, Framed, Converted]
            .map(|handling| Collector::start(Route { handling, ..route }, Path::new("")));
        Box::new(Routed { route, ring, collectors, homes: Mutex::default() }) as _
    })
}

/// What some senders send: each the frames numbered from 0 to `frames`.
struct Batch {
    senders: Vec<u64>,
    frames: usize,
    longest: usize,
}

impl Batch {
    fn count(&self, is_counted: impl Fn(usize) -> bool) -> u64 {
        ((0..self.frames).filter(|&number| is_counted(number)).count() * self.senders.len()) as u64
    }

    /// What the ring and the single server are to receive.
    fn copies(&self) -> [u64; 2] {
        [REPLICAS as u64 * self.count(is_for_ring), self.count(is_for_single)]
    }
}

/// The daemon's counts for one scenario.
#[derive(Debug)]
struct Counts {
    /// The ring, and the single server.
    upstreams: [UpstreamStatus; 2],
    /// The listener's `filtered` and `no_route`.
    unrouted: [u64; 2],
}

impl Counts {
    fn written(&self, collector: &Collector) -> u64 {
        let mut servers = self.upstreams.iter().flat_map(|upstream| &upstream.servers);
        servers.find(|server| server.address == collector.address).unwrap().frames_written
    }
}

impl Routed {
    fn counts(&self, status: &Status) -> Counts {
        let name = self.name();
        let listener = status.listeners.iter().find(|listener| listener.name == name).unwrap();
        let upstream = |role| {
            let name = format!("{name}-{role}");
            status.upstreams.iter().find(|upstream| upstream.name == name).unwrap().clone()
        };
        Counts {
            upstreams: ["ring", "single"].map(upstream),
            unrouted: ["filtered", "no_route"].map(|why| count(&listener.frames_dropped, why)),
        }
    }

    /// The same decisions, in a random order and among routes that match nothing.
    fn routes(&self, rng: &mut Rng) -> String {
        let (ring, single) =
            (format!("'{}-ring'", self.name()), format!("'{}-single'", self.name()));
        let route = |digits, rest: &str| format!("{{ regex = '^[0-9]*[{digits}] ', {rest} }},\n");
        let mark = "{ type = 'replace', regex = '^([0-9]+ [0-9]+) ', with = '$1 marked ' }";
        let mut groups = vec![
            route("0", "drop = true"),
            // 3 and 4 name the ring twice, and 5 and 6 match the last route too late.
            route("1-4", &format!("to = {ring}, continue = true"))
                + &route("3-6", &format!("to = [{single}, {ring}]"))
                + &route("5-6", "drop = true"),
            route("7", &format!("to = {single}")),
            route("8", &format!("to = {single}, pipeline = [{mark}]")),
        ];
        groups.extend((0..rng.u8(..4)).map(|n| format!("{{ prefix = 'x{n}', to = {ring} }},\n")));
        rng.shuffle(&mut groups);
        groups.concat()
    }

    fn send(&self, address: &str, sender: u64, batch: &Batch) {
        let mut rng = Rng::with_seed(sender);
        let payloads = Vec::from_iter((0..batch.frames).map(|n| payload(sender, n, batch.longest)));
        if self.route.front == Tcp {
            return put_in_pieces(address, &Framing::Lines.encode(&payloads), &mut rng);
        }
        let socket = datagram_client(address);
        for datagram in payloads.chunks(batch.frames.div_ceil(10)) {
            socket.send(&Framing::Lines.encode(datagram)).unwrap();
            thread::sleep(random_pause(&mut rng) * 4);
        }
    }

    /// Waits until the upstreams have received the batch, and `is_settled` holds for each.
    fn wait_for_batch(
        &self,
        control: &SharedControl<'_>,
        before: &Counts,
        batch: &Batch,
        is_settled: impl Fn(&UpstreamStatus) -> bool,
    ) -> Counts {
        let unrouted = [0, 9].map(|digit| batch.count(|number| number % 10 == digit));
        let since = |now: &Counts| {
            let received =
                |i: usize| now.upstreams[i].frames_received - before.upstreams[i].frames_received;
            ([0, 1].map(received), [0, 1].map(|i| now.unrouted[i] - before.unrouted[i]))
        };
        let expected = (batch.copies(), unrouted);
        let total = |(copies, unrouted): ([u64; 2], [u64; 2])| -> u64 {
            copies.iter().chain(&unrouted).sum()
        };
        let now =
            wait_for(&format!("the counters to grow by {expected:?} from {before:?}"), || {
                let now = self.counts(&control.status());
                let is_done = total(since(&now)) >= total(expected);
                (is_done && now.upstreams.iter().all(&is_settled))
                    .then(|| self.counts(&control.status()))
            });
        assert_eq!(since(&now), expected, "{now:?}");
        now
    }

    fn may_drop_for(&self, reason: &str) -> bool {
        match self.route.kind {
            "drop_oldest" => reason == "evicted",
            "drop_newest" => reason == "queue_full",
            _ => reason == "queue_full" && self.route.front == Udp,
        }
    }

    fn check_frames(&self, batch: &Batch) {
        let mut homes = self.homes.lock().unwrap();
        for (nth, collector) in self.collectors.iter().enumerate() {
            let mut seen = BTreeSet::new();
            for received in collector.take() {
                assert!(!received.is_truncated || nth == 0, "a frame was truncated");
                let mut latest = HashMap::new();
                for got in received.payloads {
                    let (number, sender) = origin(&got).expect("a frame with no origin");
                    let (number, sender) = (number as usize, sender as u64);
                    assert!(batch.senders.contains(&sender), "a frame from elsewhere");
                    assert!(got == rewritten(sender, number, batch.longest), "a wrong rewrite");
                    assert!(seen.insert((sender, number)), "frame {number} came twice");
                    let is_in_order = latest.insert(sender, number) < Some(number);
                    assert!(is_in_order || nth == 0, "frame {number} came late");
                    if nth == SINGLE {
                        assert!(is_for_single(number), "frame {number} took a wrong route");
                    } else {
                        assert!(is_for_ring(number), "frame {number} took a wrong route");
                        let home = homes.entry(number).or_default();
                        home.insert(nth);
                        assert!(home.len() <= REPLICAS, "key {number} has moved");
                    }
                }
            }
        }
    }
}

impl Scenario for Routed {
    fn name(&self) -> String {
        self.route.name()
    }

    fn config(&self, rng: &mut Rng) -> String {
        let (name, routes, ring) = (self.name(), self.routes(rng), self.ring);
        let scheme = if self.route.front == Udp { "udp" } else { "tcp" };
        let identity = if ring == "rendezvous" { "name" } else { "instance" };
        let server = |(nth, collector): (usize, &Collector)| {
            format!("{{ address = '{}', {identity} = 'cache{nth}' }}", collector.address)
        };
        // No ring depends on the order of servers that have identities.
        let mut servers = Vec::from_iter(self.collectors[..SINGLE].iter().enumerate().map(server));
        rng.shuffle(&mut servers);
        let mut queueing = || {
            let (queue, when_full) = (["4KiB", "64KiB", "4MiB"][rng.usize(..3)], self.route.kind);
            format!("queue = '{queue}'\nwhen_full = '{when_full}'\nsocket.send_buffer = '64KiB'")
        };
        format!(
            "[listener.{name}]\nbind = '{scheme}://127.0.0.1:0'\npipeline = ['line',\n\
             {{ type = 'replace', regex = '^([0-9]+) ([0-9]+) ', with = '$2 $1 ' }},\n\
             {{ type = 'route', per = 'frame', routes = [\n{routes}] }}]\n\
             [upstream.{name}-ring]\nservers = [{}]\nbalance = 'hash'\nkey = {{ until = ' ' }}\n\
             ring = '{ring}'\nreplicas = {REPLICAS}\nunavailable = 'queue'\n{}\n\
             [upstream.{name}-single]\nservers = '{}'\npipeline = ['length_field']\n{}\n",
            servers.join(", "),
            queueing(),
            self.collectors[SINGLE].address,
            queueing(),
        )
    }

    fn run(&self, control: &SharedControl<'_>, address: &str, rng: &mut Rng) {
        // All of a round's datagrams must fit in the listener's buffer.
        let (most, longest) = if self.route.front == Udp { (300, 400) } else { (1500, 16 * KIB) };
        let senders = vec![rng.u64(..), rng.u64(..), rng.u64(..)];
        let batch = &Batch { senders, frames: rng.usize(most / 4..most), longest };
        let (before, victim) = (self.counts(&control.status()), &self.collectors[0]);
        thread::scope(|scope| {
            for &sender in &batch.senders {
                scope.spawn(move || self.send(address, sender, batch));
            }
            let mut pause = || thread::sleep(Duration::from_millis(rng.u64(..200)));
            pause();
            victim.kill(pause);
        });

        let now = self.wait_for_batch(control, &before, batch, |each| each.frames_queued == 0);
        let mut unacknowledged = 0;
        for (nth, (now, before)) in now.upstreams.iter().zip(&before.upstreams).enumerate() {
            let dropped: u64 = now.frames_dropped.values().sum();
            assert_eq!(now.frames_written + dropped, now.frames_received, "{now:?}");
            for (reason, total) in &now.frames_dropped {
                let new = total - count(&before.frames_dropped, reason);
                match reason.as_str() {
                    "unacknowledged" if nth == 0 => unacknowledged = new,
                    _ => assert!(new == 0 || self.may_drop_for(reason), "{now:?}"),
                }
            }
        }
        for collector in &self.collectors[1..] {
            let written = now.written(collector) - before.written(collector);
            wait_until("the written frames to arrive", || collector.count() >= written);
            assert_eq!(collector.count(), written, "{now:?}");
        }
        // So that nothing of this round can arrive in the next.
        victim.kill(|| ());
        assert!(victim.count() <= now.written(victim) - before.written(victim) + unacknowledged);
        self.check_frames(batch);
        if self.route.front == Udp {
            control.kill_all(&self.name());
        }
    }

    fn before_sigterm(&self, daemon: &Daemon, rng: &mut Rng) -> Check<'_> {
        let (control, address) = (&SharedControl::new(daemon), &daemon.address(&self.name()));
        let down = [&self.collectors[0], &self.collectors[SINGLE]];
        down.iter().for_each(|collector| collector.stop());
        let before = wait_for("the daemon to miss the servers", || {
            let counts = self.counts(&control.status());
            let mut servers = counts.upstreams.iter().flat_map(|upstream| &upstream.servers);
            let is_connected = servers.any(|server| {
                server.connections_open > 0 && down.iter().any(|at| at.address == server.address)
            });
            (!is_connected).then_some(counts)
        });
        // It fits in the smallest queue, so no copy may be lost.
        let batch = Batch { senders: vec![rng.u64(..), rng.u64(..)], frames: 30, longest: 0 };
        batch.senders.iter().for_each(|&sender| self.send(address, sender, &batch));
        let now = self.wait_for_batch(control, &before, &batch, |_| true);
        assert!(now.upstreams[1].frames_queued > 0, "{now:?}");
        Box::new(move || {
            down.iter().for_each(|collector| collector.restart());
            let arrived = || self.collectors.iter().map(Collector::count).sum::<u64>();
            wait_until("the queues to be flushed", || arrived() >= batch.copies().iter().sum());
            self.check_frames(&batch);
        })
    }
}
