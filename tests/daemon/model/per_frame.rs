//! `per = "frame"`. Each frame arrives once and unaltered, or is counted as dropped, or was written
//! to the server that is killed. With `resend` or a spool, a frame may arrive twice, and a dark server costs none.
//! In scenarios without server faults, order is checked too.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::Scenario;
use super::collector::{Collector, datagram_client};
use super::control::SharedControl;
use super::payload::{Framing, origin, payload, put_in_pieces, random_pause};
use super::route::Handling::{Converted, Framed};
use super::route::Route;
use super::route::Transport::{Local, Tcp, Tls, Udp, Unix};
use crate::support::*;

struct PerFrame {
    route: Route,
    /// The first is in every config. With server faults it gets killed or goes dark, and reloads add and remove
    /// the others.
    collectors: [Collector; 3],
}

pub fn scenarios(sockets: &Path) -> impl Iterator<Item = Box<dyn Scenario>> {
    let fronts = [Tcp, Unix, Local, Udp];
    let routes = [
        Route::all("stable", &fronts, &[Tcp, Udp], &[Framed]),
        Route::all("faulty", &fronts, &[Tcp, Unix], &[Framed, Converted]),
        Route::all("dark", &[Tcp, Udp], &[Tcp], &[Framed]),
        Route::all("resend", &[Tcp, Local], &[Tcp], &[Converted]),
        Route::all("spooled", &[Tcp, Udp], &[Tcp], &[Framed, Converted]),
        Route::all("stable", &[Tls], &[Tcp], &[Framed]),
        Route::all("dark", &[Tcp], &[Tls], &[Framed]),
        Route::all("spooled", &[Tls], &[Tls], &[Converted]),
    ];
    routes.concat().into_iter().map(|route| {
        let start = |nth| Collector::start(route, &sockets.join(format!("{}-{nth}", route.name())));
        Box::new(PerFrame { route, collectors: [0, 1, 2].map(start) }) as _
    })
}

/// The daemon's counts of frames.
#[derive(Debug)]
struct FrameCounts {
    written_to_first: u64,
    written: u64,
    queued: u64,
    unfinished: u64,
    unacknowledged: u64,
    dropped: u64,
}

impl PerFrame {
    fn has_server_faults(&self) -> bool {
        self.route.kind != "stable"
    }

    fn goes_dark(&self) -> bool {
        matches!(self.route.kind, "dark" | "resend" | "spooled")
    }

    fn resends(&self) -> bool {
        matches!(self.route.kind, "resend" | "spooled")
    }

    /// The most frames per sender, and the longest frame. For UDP servers, a round must fit in a
    /// socket's buffer.
    fn bounds(&self) -> (usize, usize) {
        match (self.route.front, self.route.back) {
            (_, Udp) => (40, 400),
            (Udp, _) => (400, 8 * KIB),
            _ => (1500, 16 * KIB),
        }
    }

    fn frame_counts(&self, control: &SharedControl<'_>) -> FrameCounts {
        let (status, inner) = (control.status(), self.route.inner_name());
        let listener = status.listeners.iter().find(|listener| listener.name == inner).unwrap();
        let upstream = status.upstreams.iter().find(|up| up.name == self.name()).unwrap();
        let drops = listener.frames_dropped.values().chain(upstream.frames_dropped.values());
        FrameCounts {
            written_to_first: upstream.servers[0].frames_written,
            written: upstream.frames_written,
            queued: upstream.frames_queued,
            unfinished: count(&listener.frames_dropped, "unfinished"),
            unacknowledged: count(&upstream.frames_dropped, "unacknowledged"),
            dropped: drops.sum(),
        }
    }

    /// Returns how many frames it started. A stream may end in the middle of its last frame.
    fn send(&self, address: &str, sender: u64) -> u64 {
        let (mut rng, (most, longest)) = (Rng::with_seed(sender), self.bounds());
        let payloads: Vec<_> =
            (0..rng.usize(1..=most)).map(|n| payload(sender, n, longest)).collect();
        if self.route.front == Udp {
            let socket = datagram_client(address);
            for payload in &payloads {
                socket.send(payload).unwrap();
                thread::sleep(random_pause(&mut rng));
            }
        } else {
            let lines = Framing::Lines.encode(&payloads);
            let length = lines.len() - rng.usize(..2) * rng.usize(1..4);
            put_in_pieces(address, &lines[..length], &mut rng);
        }
        payloads.len() as u64
    }

    /// Returns how many different frames arrived.
    fn check_frames(&self, senders: &[u64]) -> u64 {
        let mut seen = HashSet::new();
        for (nth, collector) in self.collectors.iter().enumerate() {
            for received in collector.take() {
                assert!(
                    !received.is_truncated || (self.has_server_faults() && nth == 0),
                    "a frame was truncated"
                );
                let mut latest = HashMap::new();
                for got in received.payloads {
                    let (sender, number) = origin(&got).expect("a frame with no origin");
                    assert!(senders.contains(&sender), "a frame from another scenario or round");
                    assert!(got == payload(sender, number, self.bounds().1), "an altered frame");
                    assert!(
                        seen.insert((sender, number)) || self.resends(),
                        "frame {number} came twice"
                    );
                    let is_in_order = latest.insert(sender, number) < Some(number);
                    assert!(is_in_order || self.has_server_faults(), "frame {number} came late");
                }
            }
        }
        seen.len() as u64
    }
}

impl Scenario for PerFrame {
    fn name(&self) -> String {
        self.route.name()
    }

    fn config(&self, rng: &mut Rng) -> String {
        let mut servers: Vec<_> = self.collectors.iter().map(|each| &*each.address).collect();
        servers.retain(|&server| {
            !self.has_server_faults() || server == self.collectors[0].address || rng.bool()
        });
        let spool = match self.route.kind {
            "spooled" => {
                format!("spool = {{ size = '{}MiB', dir = '{}' }}\n", rng.u8(32..35), self.name())
            }
            _ => String::new(),
        };
        // A reload to `first` takes servers out of use, which moves their queued frames as a fault does.
        let balances = if self.has_server_faults() { 4 } else { 3 };
        self.route.config("frame", &servers, rng)
            + &spool
            + if self.goes_dark() { "socket.ack_timeout = '500ms'\n" } else { "" }
            + if self.resends() { "resend = true\n" } else { "" }
            + ["", "queue = '64KiB'\n"][rng.usize(..2)]
            + ["", "balance = 'least_connections'\n", "balance = 'hash'\n", "balance = 'first'\n"]
                [rng.usize(..balances)]
    }

    fn run(&self, control: &SharedControl<'_>, address: &str, rng: &mut Rng) {
        let (before, senders) = (self.frame_counts(control), [(); 3].map(|()| rng.u64(..)));
        let [first, others @ ..] = &self.collectors;
        let sent: u64 = thread::scope(|scope| {
            let sending = senders.map(|sender| scope.spawn(move || self.send(address, sender)));
            if self.has_server_faults() {
                control.take_out(&self.name(), &others[rng.usize(..2)].address, rng);
            }
            let mut pause = || thread::sleep(Duration::from_millis(rng.u64(..200)));
            for _ in 0..if self.has_server_faults() { 2 } else { 0 } {
                pause();
                match self.goes_dark() {
                    // Sometimes for longer than `ack_timeout`, and sometimes not.
                    true => first.go_dark(|| (0..7).for_each(|_| pause())),
                    false => first.kill(&mut pause),
                }
            }
            sending.into_iter().map(|sender| sender.join().unwrap()).sum()
        });

        let now = wait_for(&format!("the counters to explain {sent} frames"), || {
            let now = self.frame_counts(control);
            let explained = now.written + now.dropped - before.written - before.dropped;
            (explained >= sent && now.queued == 0).then(|| self.frame_counts(control))
        });
        let (written, dropped) = (now.written - before.written, now.dropped - before.dropped);
        assert_eq!(written + dropped, sent, "from {before:?} to {now:?}");
        let unacknowledged = now.unacknowledged - before.unacknowledged;
        let may_lose =
            self.has_server_faults() && matches!(self.route.back, Tcp | Tls) && !self.resends();
        assert!(may_lose || unacknowledged == 0, "{now:?}");
        if self.route.front != Udp {
            assert_eq!(
                dropped,
                now.unfinished - before.unfinished + unacknowledged,
                "a stream is paused, not dropped"
            );
        }
        let to_first = now.written_to_first - before.written_to_first;
        let at_others = || others.iter().map(Collector::count).sum::<u64>();
        wait_until("the written frames to arrive", || {
            at_others() >= written - to_first
                && (self.route.kind == "faulty" || first.count() >= to_first)
        });
        if self.has_server_faults() {
            // So that nothing of this round can arrive in the next.
            first.kill(|| ());
        }
        // A frame may have arrived though its acknowledgement did not.
        assert!(first.count() <= to_first + unacknowledged || self.resends(), "{now:?}");
        assert_eq!(at_others(), written - to_first, "{now:?}");
        let arrived = self.check_frames(&senders);
        if self.goes_dark() {
            assert!((written..=written + unacknowledged).contains(&arrived), "{arrived}: {now:?}");
        }
        if self.route.front == Udp {
            control.kill_all(&self.name());
        }
    }
}
