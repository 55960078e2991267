//! `per = "connection"` with UDP on either side. Each client gets its own answers, and all of them.

use std::thread;

use fastrand::Rng;

use super::Scenario;
use super::collector::{DatagramServer, datagram_client};
use super::control::SharedControl;
use super::payload::{Framing, payload, random_pause};
use super::route::Handling::{Converted, Framed, Spliced};
use super::route::Route;
use super::route::Transport::{Local, Tcp, Udp, Unix};
use crate::support::*;

struct Sessions {
    route: Route,
    address: String,
    _server: Box<dyn Sync>,
}

pub fn scenarios() -> impl Iterator<Item = Box<dyn Scenario>> {
    let routes = [
        Route::all("session", &[Udp], &[Udp], &[Spliced]),
        Route::all("session", &[Udp], &[Tcp, Unix], &[Framed, Converted]),
        Route::all("session", &[Tcp, Unix, Local], &[Udp], &[Framed]),
    ];
    routes.concat().into_iter().map(|route| {
        let (address, _server): (_, Box<dyn Sync>) = if route.back == Udp {
            let server = DatagramServer::start(|socket, got, from| drop(socket.send_to(got, from)));
            (server.address(), Box::new(server))
        } else {
            let server =
                if route.back == Tcp { Server::tcp() } else { Server::unix() }.serving(echo);
            (server.address().into(), Box::new(server))
        };
        Box::new(Sessions { route, address, _server }) as _
    })
}

impl Sessions {
    /// One question at a time, so that no socket's buffer can overflow.
    fn ask(&self, address: &str, sender: u64) {
        let mut rng = Rng::with_seed(sender);
        let questions = (0..rng.usize(1..100)).map(|number| {
            thread::sleep(random_pause(&mut rng) * 4);
            payload(sender, number, 8 * KIB)
        });
        if self.route.front == Udp {
            let (socket, mut answer) = (datagram_client(address), vec![0; 64 * KIB]);
            for question in questions {
                socket.send(&question).unwrap();
                let length = socket.recv(&mut answer).expect("no answer");
                assert!(answer[..length] == question, "a wrong answer");
            }
        } else {
            let client = connect(address);
            questions.for_each(|question| client.round_trip(Framing::Lines.encode(&[question])));
        }
    }
}

impl Scenario for Sessions {
    fn name(&self) -> String {
        self.route.name()
    }

    fn config(&self, rng: &mut Rng) -> String {
        self.route.config("connection", &[&self.address], rng)
    }

    fn run(&self, control: &SharedControl<'_>, address: &str, rng: &mut Rng) {
        thread::scope(|scope| {
            for sender in [(); 3].map(|()| rng.u64(..)) {
                let ask = move || self.ask(address, sender);
                thread::Builder::new().name(self.name()).spawn_scoped(scope, ask).unwrap();
            }
        });
        control.kill_all(&self.route.inner_name());
    }
}
