//! `per = "request"`. Every reply names its request, and none is crossed, repeated or missing. With
//! server faults a request may fail instead, and its client is told so in that reply's place.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::collector::{DatagramServer, datagram_client};
use super::control::SharedControl;
use super::payload::{Framing, payload, random_pause};
use super::route::Handling::{Converted, Framed};
use super::route::Transport::{Local, Tcp, Tls, Udp, Unix};
use super::route::{Duplex, Route, serve_stream};
use super::{Check, Scenario};
use crate::support::*;

/// Every client uses this one id.
const ID: &[u8] = b"same";
const FAILURE: &[u8] = b"same failed";

struct PerRequest {
    route: Route,
    addresses: Vec<String>,
    streams: Vec<Mutex<Server>>,
    _datagrams: Vec<DatagramServer>,
}

pub fn scenarios() -> impl Iterator<Item = Box<dyn Scenario>> {
    let routes = [
        Route::all("ordered", &[Tcp, Local], &[Tcp], &[Converted]),
        Route::all("numbered", &[Unix, Udp], &[Tcp, Udp], &[Framed]),
        Route::all("ordered-faulty", &[Tcp], &[Tcp], &[Framed]),
        Route::all("numbered-faulty", &[Tcp, Udp], &[Tcp], &[Converted]),
        Route::all("ordered", &[Tls], &[Tls], &[Framed]),
        Route::all("numbered-faulty", &[Tcp], &[Tls], &[Framed]),
    ];
    routes.concat().into_iter().map(|route| {
        let (mut streams, mut _datagrams, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..3 {
            if route.back == Udp {
                let server =
                    DatagramServer::start(|socket, got, from| drop(socket.send_to(got, from)));
                addresses.push(server.address());
                _datagrams.push(server);
            } else {
                let server = Server::start(move |stream| {
                    serve_stream(route, stream, |stream| answer(stream, route))
                });
                addresses.push(server.address().into());
                streams.push(server.into());
            }
        }
        Box::new(PerRequest { route, addresses, streams, _datagrams }) as _
    })
}

/// Sends each request back. With ids, those of one read go back in any order.
fn answer(stream: &mut dyn Duplex, route: Route) {
    let (mut rng, mut buffer, mut held) = (Rng::with_seed(0), vec![0; 64 * KIB], Vec::new());
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        held.extend_from_slice(&buffer[..length]);
        let (mut rest, mut replies) = (&held[..], Vec::new());
        while let Some((request, after)) = route.server_framing().decode(rest) {
            replies.push(request.to_vec());
            rest = after;
        }
        held.drain(..held.len() - rest.len());
        if route.kind.starts_with("numbered") {
            rng.shuffle(&mut replies);
        }
        thread::sleep(random_pause(&mut rng) / 4);
        let _ = stream.write_all(&route.server_framing().encode(&replies));
    }
}

impl PerRequest {
    fn has_server_faults(&self) -> bool {
        self.route.kind.ends_with("faulty")
    }

    fn requests(&self, sender: u64) -> Vec<Vec<u8>> {
        let (most, longest) = if [self.route.front, self.route.back].contains(&Udp) {
            (20, 400)
        } else {
            (400, 16 * KIB)
        };
        let count = Rng::with_seed(sender).usize(1..most);
        Vec::from_iter((0..count).map(|number| [ID, &payload(sender, number, longest)].concat()))
    }

    #[track_caller]
    fn check(&self, request: &[u8], reply: &[u8]) {
        assert!(
            reply == request || (self.has_server_faults() && reply == FAILURE),
            "a wrong reply: {}",
            reply.escape_ascii()
        );
    }

    fn ask(&self, address: &str, sender: u64) {
        let (requests, mut rng) = (self.requests(sender), Rng::with_seed(sender));
        if self.route.front == Udp {
            let (socket, mut reply) = (datagram_client(address), vec![0; 64 * KIB]);
            for request in requests {
                thread::sleep(random_pause(&mut rng) * 4);
                socket.send(&request).unwrap();
                let length = socket.recv(&mut reply).expect("no reply");
                self.check(&request, &reply[..length]);
            }
            return;
        }
        let client = connect(address);
        thread::scope(|scope| {
            scope.spawn(|| {
                for some in requests.chunks(rng.usize(1..60)) {
                    client.put(Framing::Lines.encode(some));
                    thread::sleep(random_pause(&mut rng) * 4);
                }
                client.finish();
            });
            self.check_replies(&client, &requests);
        });
    }

    fn check_replies(&self, client: &Stream, requests: &[Vec<u8>]) {
        let replies = client.rest();
        let replies = Vec::from_iter(
            replies.split_inclusive(|&byte| byte == b'\n').map(|line| &line[..line.len() - 1]),
        );
        assert_eq!(replies.len(), requests.len());
        requests.iter().zip(replies).for_each(|(request, reply)| self.check(request, reply));
    }
}

impl Scenario for PerRequest {
    fn name(&self) -> String {
        self.route.name()
    }

    fn config(&self, rng: &mut Rng) -> String {
        let servers = self.addresses.iter().enumerate().filter(|(nth, _)| *nth == 0 || rng.bool());
        let servers = Vec::from_iter(servers.map(|(_, address)| &**address));
        let timeout = if self.has_server_faults() { "400ms" } else { "1m" };
        // With an id, the client's own takes the place of the first four bytes.
        let is_numbered = self.route.kind.starts_with("numbered");
        let failure = if is_numbered { "xxxx failed" } else { "same failed" };
        let balances = [
            "",
            "balance = 'least_connections'\n",
            "balance = 'first'\n",
            "balance = 'hash'\nkey = { offset = 20, length = 8 }\n",
        ];
        // A changed listener's idle connections are closed, which the count of descriptors relies on.
        self.route.config("request", &servers, rng)
            + &format!("dns_refresh = '{}s'\n", rng.u32(1..1_000_000))
            + balances[rng.usize(..4)]
            + if self.route.back == Tcp && !self.has_server_faults() && rng.bool() {
                "health = { interval = '5s', timeout = '1m' }\n"
            } else {
                ""
            }
            + &format!("requests.timeout = '{timeout}'\nrequests.on_failure = '{failure}'\n")
            + &format!("requests.in_flight = {}\nrequests.retries = {}\n", rng.u8(1..), rng.u8(..2))
            + ["", "requests.connections = 1\n", "requests.connections = 3\n"][rng.usize(..3)]
            + if is_numbered { "requests.id.length = 4\n" } else { "" }
    }

    fn run(&self, control: &SharedControl<'_>, address: &str, rng: &mut Rng) {
        thread::scope(|scope| {
            for sender in [(); 3].map(|()| rng.u64(..)) {
                let ask = move || self.ask(address, sender);
                thread::Builder::new().name(self.name()).spawn_scoped(scope, ask).unwrap();
            }
            control.take_out(&self.name(), &self.addresses[rng.usize(1..3)], rng);
            for is_dark in [rng.bool(), rng.bool()].into_iter().filter(|_| self.has_server_faults())
            {
                let mut server = self.streams[rng.usize(..3)].lock().unwrap();
                thread::sleep(Duration::from_millis(rng.u64(..50)));
                if is_dark {
                    server.set_dark(true)
                } else {
                    server.stop()
                }
                thread::sleep(Duration::from_millis(rng.u64(..600)));
                if is_dark { server.set_dark(false) } else { server.restart() }
            }
        });
        control.kill_all(&self.route.inner_name());
    }

    fn before_sigterm(&self, daemon: &Daemon, rng: &mut Rng) -> Check<'_> {
        if self.route.front == Udp {
            return Box::new(|| ());
        }
        let (client, mut requests) = (daemon.connect(&self.name()), self.requests(rng.u64(..)));
        requests.truncate(10);
        let (before, lines) =
            (daemon.listener(&self.route.inner_name()).frames_in, Framing::Lines.encode(&requests));
        client.put(lines);
        wait_until("the requests to be read", || {
            daemon.listener(&self.route.inner_name()).frames_in == before + requests.len() as u64
        });
        Box::new(move || {
            // A client that is relayed to a local listener is waited for, like any other that is relayed.
            if matches!(self.route.front, Local | Tls) {
                client.finish();
            }
            self.check_replies(&client, &requests);
        })
    }
}
