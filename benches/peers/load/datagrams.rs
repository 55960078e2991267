//! UDP clients, each sending its next datagram when the last has come back.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use mio::{Interest, Poll, Token};

use super::message::{self, Exchange};
use super::{Load, Run, Work, if_ready, watch};
use crate::Result;
use crate::scenario::Addresses;

const BACKEND: Token = Token(usize::MAX);

pub struct Datagrams {
    poll: Poll,
    server: SocketAddr,
    source: SocketAddr,
    backend: UdpSocket,
    clients: Vec<(UdpSocket, Exchange)>,
}

impl Datagrams {
    pub fn new(addresses: &Addresses) -> Result<Self> {
        let poll = Poll::new()?;
        let backend = UdpSocket::bind(addresses.backends[0])?;
        watch(poll.registry(), &backend, BACKEND, Interest::READABLE)?;
        Ok(Self {
            poll,
            server: addresses.listeners[0],
            source: addresses.sources[0],
            backend,
            clients: Vec::new(),
        })
    }
}

impl Load for Datagrams {
    fn connect(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let index = self.clients.len();
            let socket = UdpSocket::bind(self.source)?;
            socket.connect(self.server)?;
            watch(self.poll.registry(), &socket, Token(index), Interest::READABLE)?;
            self.clients.push((socket, Exchange::new(message::plain(), index)));
        }
        Ok(())
    }

    /// Never retransmits: so few datagrams cannot fill a buffer, and a lost one fails the run.
    fn run(&mut self, duration: Duration) -> Result<Work> {
        let mut run = Run::start(duration);
        let mut work = Work::default();
        let mut buffer = [0; 256];
        for (socket, exchange) in &mut self.clients {
            socket.send(exchange.next_message())?;
        }
        let mut in_flight = self.clients.len();
        while in_flight > 0 {
            let keep_going = run.poll(&mut self.poll, true)?;
            for event in &run.events {
                if event.token() == BACKEND {
                    while let Some((length, sender)) =
                        if_ready(self.backend.recv_from(&mut buffer))?
                    {
                        self.backend.send_to(&buffer[..length], sender)?;
                    }
                    continue;
                }
                let (socket, exchange) = &mut self.clients[event.token().0];
                let Some(length) = if_ready(socket.recv(&mut buffer))? else { continue };
                if !exchange.check(&buffer[..length])? {
                    return Err(format!("a reply was cut to {length} bytes").into());
                }
                work.units += 1;
                if keep_going {
                    socket.send(exchange.next_message())?;
                } else {
                    in_flight -= 1;
                }
            }
        }
        Ok(work)
    }
}
