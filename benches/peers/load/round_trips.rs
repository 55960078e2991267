//! Persistent TCP connections, each sending its next message when the last has come back.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::{Interest, Poll, Token};

use super::backends::{self, Backends};
use super::connection::Connection;
use super::message::{self, Exchange};
use super::{Load, Run, Work, watch};
use crate::Result;
use crate::scenario::Addresses;

/// Clients connect this many at a time, which overflows no backlog.
const CONNECT_BATCH: usize = 64;
/// Bounds the memory of a long run.
const MOST_LATENCIES: usize = 4 << 20;

pub struct RoundTrips {
    poll: Poll,
    server: SocketAddr,
    is_tls: bool,
    backends: Backends,
    clients: Vec<Client>,
}

struct Client {
    stream: Connection,
    exchange: Exchange,
    sent_at: Instant,
}

impl Client {
    fn send(&mut self, now: Instant) -> Result<()> {
        self.sent_at = now;
        self.exchange.send(&mut self.stream)
    }
}

impl RoundTrips {
    pub fn new(addresses: &Addresses) -> Result<Self> {
        let poll = Poll::new()?;
        let backends = Backends::bind(&addresses.backends, poll.registry())?;
        Ok(Self {
            poll,
            server: addresses.listeners[0],
            is_tls: addresses.is_tls,
            backends,
            clients: Vec::new(),
        })
    }

    /// Drives the clients from `first` on. Each makes at least one round trip.
    fn drive(&mut self, first: usize, duration: Duration) -> Result<Work> {
        let mut run = Run::start(duration);
        let mut work = Work::default();
        self.clients[first..].iter_mut().try_for_each(|client| client.send(Instant::now()))?;
        let mut in_flight = self.clients.len() - first;
        while in_flight > 0 {
            let keep_going = run.poll(&mut self.poll, true)?;
            for event in &run.events {
                if backends::owns(event) {
                    self.backends.echo(event, self.poll.registry())?;
                    continue;
                }
                let client = &mut self.clients[event.token().0];
                if !client.exchange.receive(&mut client.stream)? {
                    continue;
                }
                let now = Instant::now();
                work.units += 1;
                if work.latencies.len() < MOST_LATENCIES {
                    work.latencies.push(now - client.sent_at);
                }
                if keep_going {
                    client.send(now)?;
                } else {
                    in_flight -= 1;
                }
            }
        }
        Ok(work)
    }
}

impl Load for RoundTrips {
    /// Each new client makes one round trip.
    fn connect(&mut self, count: usize) -> Result<()> {
        let total = self.clients.len() + count;
        for first in (self.clients.len()..total).step_by(CONNECT_BATCH) {
            for index in first..total.min(first + CONNECT_BATCH) {
                let stream = Connection::dial(self.server, self.is_tls)?;
                watch(self.poll.registry(), &stream.socket, Token(index), Interest::READABLE)?;
                let exchange = Exchange::new(message::plain(), index);
                self.clients.push(Client { stream, exchange, sent_at: Instant::now() });
            }
            self.drive(first, Duration::ZERO)?;
        }
        Ok(())
    }

    fn run(&mut self, duration: Duration) -> Result<Work> {
        self.drive(0, duration)
    }
}
