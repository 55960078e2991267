//! Clients that connect, make one round trip, close, and start again.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use mio::{Interest, Poll, Token};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::backends::{self, Backends};
use super::connection::Connection;
use super::message::Exchange;
use super::{Load, Run, Work, watch};
use crate::Result;
use crate::scenario::Addresses;

pub struct Churn {
    poll: Poll,
    backends: Backends,
    listeners: Vec<SocketAddr>,
    is_tls: bool,
    sources: Vec<SocketAddr>,
    message: Vec<u8>,
    clients: Vec<Client>,
    dialled: usize,
}

struct Client {
    stream: Option<Connection>,
    exchange: Exchange,
    has_sent: bool,
}

impl Churn {
    pub fn new(addresses: &Addresses, message: Vec<u8>) -> Result<Self> {
        let poll = Poll::new()?;
        Ok(Self {
            backends: Backends::bind(&addresses.backends, poll.registry())?,
            poll,
            listeners: addresses.listeners.clone(),
            is_tls: addresses.is_tls,
            sources: addresses.sources.clone(),
            message,
            clients: Vec::new(),
            dialled: 0,
        })
    }

    fn dial(&mut self, index: usize) -> Result<()> {
        self.dialled += 1;
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        // Leaves the choice of port to connect, which can reuse one that is in TIME_WAIT.
        setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        socket.bind(&self.sources[self.dialled % self.sources.len()].into())?;
        match socket.connect(&self.listeners[self.dialled % self.listeners.len()].into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                return Err(error.into());
            }
            _ => {}
        }
        let stream = TcpStream::from(socket);
        watch(
            self.poll.registry(),
            &stream,
            Token(index),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let client = &mut self.clients[index];
        (client.stream, client.has_sent) = (Some(Connection::new(stream, self.is_tls)?), false);
        Ok(())
    }
}

impl Client {
    /// Takes the next step, and says whether the connection is finished.
    fn advance(&mut self) -> Result<bool> {
        let Some(stream) = &mut self.stream else { return Ok(false) };
        if !std::mem::replace(&mut self.has_sent, true) {
            self.exchange.send(stream)?;
        } else if self.exchange.receive(stream)? {
            self.stream = None;
        }
        Ok(self.stream.is_none())
    }
}

impl Load for Churn {
    fn connect(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let exchange = Exchange::new(self.message.clone(), self.clients.len());
            self.clients.push(Client { stream: None, exchange, has_sent: false });
        }
        Ok(())
    }

    fn run(&mut self, duration: Duration) -> Result<Work> {
        let mut run = Run::start(duration);
        let mut work = Work::default();
        (0..self.clients.len()).try_for_each(|index| self.dial(index))?;
        while self.clients.iter().any(|client| client.stream.is_some()) {
            let keep_going = run.poll(&mut self.poll, true)?;
            for event in &run.events {
                if backends::owns(event) {
                    self.backends.echo(event, self.poll.registry())?;
                } else if self.clients[event.token().0].advance()? {
                    work.units += 1;
                    if keep_going {
                        self.dial(event.token().0)?;
                    }
                }
            }
        }
        Ok(work)
    }
}
