//! Clients, dispatchers and servers, and the random things that happen to them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;

use super::client::{Channel, FAILURE, WORKERS, request};
use super::network::{Condition, Network};
use crate::engine::{ChannelId, EventLoopGroup, Frames, Span};
use crate::framing::tests::framer;
use crate::protocol::Opaque;
use crate::stats::{CloseReason, Counter, Failure, Stat};
use crate::upstream::requests::dispatcher::Dispatcher;
use crate::upstream::requests::io::LinkEvent;
use crate::upstream::requests::{Backend, Body, Command, Lane, Notice, Session};
use crate::upstream::{self, Mode, Pool, ServerProtocol, UpstreamOptions};

const SERVERS: [&str; 3] = ["a", "b", "c"];

struct Client {
    session: Session,
    channel: Channel,
    has_ended: bool,
    is_closed: bool,
}

enum Mail {
    Command(Arc<Backend>, Lane, Command),
    Notices(usize, Vec<Notice>),
}

/// What stays the same through the reloads of one run.
struct Traits {
    has_udp_servers: bool,
    has_one_server: bool,
    has_failure_reply: bool,
    retries: u32,
    /// `Some` if every config has this `connections`.
    connections: Option<usize>,
}

pub struct World {
    pub pool: Arc<Pool>,
    pub network: Network,
    rng: Rng,
    traits: Traits,
    has_reloaded: bool,
    backend: Arc<Backend>,
    /// In the order of their making, so that a seed always gives the same run.
    dispatchers: Vec<Dispatcher>,
    clients: Vec<Client>,
    /// For each worker. It is late by a random time, but in order.
    mail: [VecDeque<Mail>; WORKERS],
}

fn options(traits: &Traits, rng: &mut Rng) -> UpstreamOptions {
    let scheme = if traits.has_udp_servers { "udp://" } else { "" };
    let first = if traits.has_one_server { 0 } else { rng.usize(..3) };
    let servers = (0..3)
        .filter(|&index| index == first || (!traits.has_one_server && rng.u8(..4) > 0))
        .map(|index| {
            format!(
                "{{ name = '{}', address = '{scheme}127.0.0.1:{}' }}",
                SERVERS[index],
                index + 1
            )
        });
    let servers = Vec::from_iter(servers).join(",");
    let hash = "balance = 'hash'\nkey = { offset = 6, length = 1 }";
    let balances = [
        "",
        "balance = 'first'",
        "balance = 'least_connections'",
        hash,
        &format!("{hash}\nunavailable = 'queue'"),
    ];
    let connections = traits.connections.or(rng.bool().then(|| rng.usize(1..6)));
    let keys = [
        Some(format!("timeout = '{}ms'\nretries = {}", rng.u32(100..900), traits.retries)),
        (traits.has_udp_servers || rng.bool()).then(|| "id = { length = 1 }".into()),
        connections.map(|count| format!("connections = {count}")),
        rng.bool().then(|| format!("in_flight = {}", rng.u32(1..20))),
        (rng.u8(..5) == 0).then(|| "gap = '2ms'".into()),
        traits.has_failure_reply.then(|| format!("on_failure = '{FAILURE}'")),
    ];
    let keys = Vec::from_iter(keys.into_iter().flatten()).join("\n");
    toml::from_str(&format!(
        "servers = [{servers}]\n{}\n[requests]\n{keys}",
        balances[rng.usize(..5)]
    ))
    .unwrap()
}

fn backend(pool: &Arc<Pool>) -> Arc<Backend> {
    let (codec, handlers) = (framer("length_field"), Arc::new(|_: &mut _, _| {}));
    let rules = codec.payload_rules();
    Backend::new(
        pool,
        &ServerProtocol { encoder: Some(codec), framer: "length_field".into(), handlers, rules },
    )
}

impl World {
    pub fn new(seed: u64) -> Self {
        static NETWORK: LazyLock<Arc<upstream::Network>> =
            LazyLock::new(|| upstream::Network::new(EventLoopGroup::of(Vec::new())).unwrap());
        let mut rng = Rng::with_seed(seed);
        let traits = Traits {
            has_udp_servers: rng.u8(..4) == 0,
            has_one_server: rng.u8(..3) == 0,
            has_failure_reply: rng.u8(..4) > 0,
            retries: rng.choice([0, 0, 2]).unwrap(),
            connections: rng.bool().then(|| rng.usize(1..3)),
        };
        let pool = Pool::new("test", &options(&traits, &mut rng), None, &NETWORK);
        let (dispatchers, clients, mail) = Default::default();
        let mut network = Network::new();
        // A request that moves to another server can be overtaken by one that went there first.
        network.checks_order =
            traits.retries == 0 && traits.has_one_server && !traits.has_udp_servers;
        Self {
            backend: backend(&pool),
            pool,
            network,
            rng,
            traits,
            has_reloaded: false,
            dispatchers,
            clients,
            mail,
        }
    }

    pub fn step(&mut self) -> Result<(), String> {
        let channels = Vec::from_iter(self.network.open().map(|(channel, _)| channel));
        let open = (0..self.clients.len()).filter(|&index| !self.clients[index].is_closed);
        let open = Vec::from_iter(open);
        let (channel, client) = (self.rng.choice(channels), self.rng.choice(open.iter().copied()));
        match (self.rng.u16(..1000), channel, client) {
            (..40, ..) if open.len() < 6 => self.add_client(),
            (40..240, _, Some(client)) => self.send(client),
            (240..250, _, Some(client)) => {
                self.with_client(client, |it| it.channel.is_reading ^= true)
            }
            (250..254, _, Some(client)) => self.end_input(client),
            (254..258, _, Some(client)) => self.close(client),
            (260..560, Some(channel), _) => self.serve(channel, true),
            (560..568, Some(channel), _) => self.end(channel, io::ErrorKind::ConnectionReset),
            (568..576, Some(channel), _) => self.stall(channel, true),
            (576..590, Some(channel), _) => self.stall(channel, false),
            (590..602, ..) => {
                let conditions = [Condition::Refusing, Condition::Hung, Condition::Dark];
                let condition = conditions.get(self.rng.usize(..6)).copied().unwrap_or_default();
                self.network.conditions.insert(SERVERS[self.rng.usize(..3)].into(), condition);
            }
            (602..608, ..) => self.readmit(),
            (608..612, ..) => self.reload(),
            (612..616, ..) => {
                let mode = [Mode::Draining, Mode::Disabled]
                    .get(self.rng.usize(..4))
                    .copied()
                    .unwrap_or_default();
                self.pool.set_mode(&[SERVERS[self.rng.usize(..3)].into()], mode);
                self.dispatchers
                    .iter_mut()
                    .for_each(|dispatcher| dispatcher.wake(&mut self.network));
            }
            (620..780, ..) => {
                let worker = self.rng.usize(..WORKERS);
                self.deliver(worker);
            }
            (780..880, ..) => {
                let longest = if self.rng.u8(..20) == 0 { 600 } else { 10 };
                let time = Duration::from_millis(self.rng.u64(..longest));
                self.pass(time);
            }
            _ => {}
        }
        if self.rng.u8(..3) > 0 {
            self.end_turn();
        }
        self.check()
    }

    fn add_client(&mut self) {
        let (number, is_datagram) = (self.clients.len(), self.rng.u8(..4) == 0);
        let channel = Channel {
            number: number as u16,
            worker: self.rng.usize(..WORKERS),
            is_datagram,
            now: self.network.now,
            is_reading: true,
            sent: 0,
            unanswered: BTreeSet::new(),
            failures: 0,
            commands: Vec::new(),
            error: None,
        };
        let session = Session::new(ChannelId::numbered(number), None, &Opaque, is_datagram);
        self.clients.push(Client { session, channel, has_ended: false, is_closed: false });
    }

    fn send(&mut self, client: usize) {
        let most = if self.rng.u8(..12) == 0 { 150 } else { 4 };
        let (backend, count) = (self.backend.clone(), self.rng.u32(1..most));
        self.with_client(client, |Client { session, channel, has_ended, .. }| {
            for _ in 0..if *has_ended || session.wants_pause() { 0 } else { count } {
                let body = Body::bare(request(channel.number, channel.sent));
                channel.unanswered.insert(channel.sent);
                channel.sent += 1;
                session.request(channel, &backend, body);
            }
        });
    }

    fn end_input(&mut self, client: usize) {
        self.with_client(client, |client| {
            client.has_ended = true;
            client.session.end_input(CloseReason::ClientClosed);
        });
    }

    fn close(&mut self, client: usize) {
        let Client { session, channel, is_closed, .. } = &mut self.clients[client];
        session.close(channel);
        *is_closed = true;
        self.post_commands(client);
    }

    /// Does what the client's handler does around each event.
    fn with_client(&mut self, index: usize, task: impl FnOnce(&mut Client)) {
        let client = &mut self.clients[index];
        if client.is_closed {
            return;
        }
        client.channel.now = self.network.now;
        task(client);
        client.channel.is_reading |= client.channel.is_datagram;
        client.session.advance(&mut client.channel);
        let Channel { unanswered, failures, is_datagram, error, .. } = &mut client.channel;
        let is_answered = match is_datagram {
            true => unanswered.len() == *failures || !self.traits.has_failure_reply,
            false => unanswered.is_empty(),
        };
        match client.session.close_reason() {
            None => return self.post_commands(index),
            Some(CloseReason::ClientClosed) if is_answered => {}
            Some(CloseReason::RequestFailed) if !self.traits.has_failure_reply && !*is_datagram => {
            }
            Some(reason) => {
                *error =
                    Some(format!("client {index} was closed as {reason} without {unanswered:?}"))
            }
        }
        self.close(index);
    }

    fn post_commands(&mut self, client: usize) {
        for (backend, lane, command) in self.clients[client].channel.commands.drain(..) {
            self.mail[lane.worker].push_back(Mail::Command(backend, lane, command));
        }
    }

    fn deliver(&mut self, worker: usize) {
        for mail in std::mem::take(&mut self.mail[worker]) {
            match mail {
                Mail::Notices(client, notices) => {
                    self.with_client(client, |Client { session, channel, .. }| {
                        notices.into_iter().for_each(|notice| session.notice(channel, notice));
                    })
                }
                Mail::Command(backend, lane, command) => {
                    if matches!(command, Command::Submit(_))
                        && !self.dispatchers.iter().any(|it| it.lane() == lane)
                    {
                        self.dispatchers.push(Dispatcher::new(&backend, lane));
                    }
                    self.with_dispatcher(lane, |it, network| {
                        it.command(network, &backend, command)
                    });
                }
            }
        }
    }

    fn with_dispatcher(&mut self, lane: Lane, task: impl FnOnce(&mut Dispatcher, &mut Network)) {
        if let Some(dispatcher) = self.dispatchers.iter_mut().find(|it| it.lane() == lane) {
            task(dispatcher, &mut self.network);
        }
    }

    fn end_turn(&mut self) {
        for lane in std::mem::take(&mut self.network.due_soon) {
            let mut notices = Vec::new();
            self.with_dispatcher(lane, |dispatcher, network| {
                dispatcher.poll(network);
                notices.append(dispatcher.notices());
            });
            for (caller, notices) in notices {
                self.mail[caller.worker].push_back(Mail::Notices(caller.client.number(), notices));
            }
            self.dispatchers.retain(|dispatcher| !dispatcher.is_closed());
        }
    }

    fn pass(&mut self, time: Duration) {
        self.network.now += time;
        let now = self.network.now;
        for (_, lane) in Vec::from_iter(self.network.timers.extract_if(.., |timer| timer.0 <= now))
        {
            self.with_dispatcher(lane, Dispatcher::wake);
        }
        for client in 0..self.clients.len() {
            if self.clients[client].session.deadline().is_some_and(|deadline| deadline <= now) {
                self.with_client(client, |_| ());
            }
        }
    }

    fn report(&mut self, channel: usize, event: LinkEvent<'_>) {
        let connection = &self.network.connections[channel];
        let id = connection.id;
        self.with_dispatcher(connection.lane, |dispatcher, network| {
            dispatcher.handle(network, id, event)
        });
    }

    /// The server accepts, or answers.
    fn serve(&mut self, channel: usize, is_faulty: bool) {
        let (condition, connection) =
            (self.network.condition(channel), &mut self.network.connections[channel]);
        match (connection.connecting.is_some(), condition) {
            (true, Condition::Dark) if !connection.is_datagram => {}
            (true, Condition::Refusing) if !connection.is_datagram => {
                self.end(channel, io::ErrorKind::ConnectionRefused)
            }
            (true, _) => {
                connection.connecting = None;
                self.report(channel, LinkEvent::Opened(ChannelId::numbered(channel)));
            }
            (false, Condition::Refusing) => self.end(channel, io::ErrorKind::ConnectionRefused),
            (false, Condition::Hung | Condition::Dark) => {}
            (false, Condition::Healthy) => {
                let (framing, mut spans) = (connection.framing, Vec::new());
                let data = self.network.replies(channel, &mut self.rng, is_faulty).concat();
                spans.extend((0..data.len()).step_by(8).map(|start| Span::bare(start..start + 8)));
                self.report(
                    channel,
                    LinkEvent::Read(Frames { data: &data, spans: &spans, framing }),
                );
            }
        }
    }

    fn end(&mut self, channel: usize, kind: io::ErrorKind) {
        let connection = &mut self.network.connections[channel];
        connection.is_closed = true;
        // A server that refuses a datagram has not got it.
        if connection.is_datagram && connection.last_reply.is_none() {
            for request in connection.unanswered.drain(..) {
                self.network
                    .arrivals
                    .entry(super::client::name_of(&request))
                    .and_modify(|count| *count -= 1);
            }
        }
        let written = connection.written;
        self.report(channel, LinkEvent::Ended { written, error: Some(&kind.into()) });
    }

    fn stall(&mut self, channel: usize, is_stalled: bool) {
        let connection = &mut self.network.connections[channel];
        if connection.connecting.is_none() && !connection.is_datagram {
            connection.is_stalled = is_stalled;
            if !is_stalled {
                self.network.transmit(channel);
                self.report(channel, LinkEvent::Writable);
            }
        }
    }

    fn readmit(&mut self) {
        self.pool.set_mode(&SERVERS.map(Into::into), Mode::Enabled);
        for member in self.pool.members() {
            member.server.health.end_rest();
            self.pool.readmit(&member.server);
        }
    }

    fn reload(&mut self) {
        self.pool.configure(&options(&self.traits, &mut self.rng), None);
        self.backend = backend(&self.pool);
        self.has_reloaded = true;
        self.dispatchers.iter_mut().for_each(|dispatcher| dispatcher.wake(&mut self.network));
    }

    fn check(&mut self) -> Result<(), String> {
        let mut errors = self.clients.iter_mut().filter_map(|client| client.channel.error.take());
        errors.next().or(self.network.error.take()).map_or(Ok(()), Err)?;
        let mut open: HashMap<&str, usize> = HashMap::new();
        for (_, connection) in self.network.open().filter(|_| !self.traits.has_udp_servers) {
            *open.entry(&connection.server).or_default() += 1;
        }
        // A server that a reload removes and adds again is a new one, beside which the old one drains.
        match self.traits.connections.zip(open.into_values().max()) {
            Some((most, open)) if open > most && !self.has_reloaded => {
                Err(format!("{open} connections"))
            }
            _ => Ok(()),
        }
    }

    /// With every server well again, all is answered, and nothing is left.
    pub fn finish(&mut self) -> Result<(), String> {
        self.network.conditions.clear();
        for client in 0..self.clients.len() {
            self.with_client(client, |client| client.channel.is_reading = true);
            self.end_input(client);
        }
        for _ in 0..20_000 {
            if self.clients.iter().all(|client| client.is_closed) {
                self.dispatchers
                    .iter_mut()
                    .for_each(|dispatcher| dispatcher.stop(&mut self.network));
                if self.dispatchers.is_empty() && self.mail.iter().all(VecDeque::is_empty) {
                    return self.check_end();
                }
            }
            (0..WORKERS).for_each(|worker| self.deliver(worker));
            self.end_turn();
            for channel in Vec::from_iter(self.network.open().map(|(channel, _)| channel)) {
                self.stall(channel, false);
                self.serve(channel, false);
            }
            self.pass(Duration::from_millis(3));
            self.check()?;
        }
        Err("some requests were never answered".into())
    }

    fn check_end(&self) -> Result<(), String> {
        if self.network.open().next().is_some() {
            return Err("a connection was left open".into());
        }
        let most = if self.traits.retries == 0 { 1 } else { 1 + self.traits.retries + 64 };
        if let Some((request, times)) =
            self.network.arrivals.iter().find(|arrival| *arrival.1 > most)
        {
            return Err(format!("request {request:?} reached servers {times} times"));
        }
        let (counters, members) = (&self.pool.counters, self.pool.members());
        let sent: u64 = self.clients.iter().map(|client| u64::from(client.channel.sent)).sum();
        let failed: u64 = Failure::ALL.iter().map(|&failure| counters.get(failure)).sum();
        if counters.get(Stat::Requests) != sent || failed > sent {
            return Err(format!(
                "{sent} were sent, {} counted, {failed} failed",
                counters.get(Stat::Requests)
            ));
        }
        match members.iter().any(|it| it.server.requests.load() > 0 || it.server.queued.bytes() > 0)
        {
            true => Err("a gauge did not return to zero".into()),
            false => Ok(()),
        }
    }
}

#[test]
fn a_busy_dispatcher_has_its_loop_wait_unless_coalesce_is_off() {
    for (key, expected) in [("", true), ("coalesce = false", false)] {
        let mut world = World::new(0);
        let options = format!(
            "servers = {{ name = '{}', address = '127.0.0.1:1' }}\n[requests]\nconnections = 1\n{key}",
            SERVERS[0]
        );
        world.pool.configure(&toml::from_str(&options).unwrap(), None);
        world.backend = backend(&world.pool);
        for client in 0..1000 {
            world.add_client();
            world.send(client);
            while let Some(worker) = world.mail.iter().position(|mail| !mail.is_empty()) {
                world.deliver(worker);
            }
            world.end_turn();
            world.pass(Duration::from_micros(20));
        }
        assert_eq!(world.network.has_coalesced, expected, "{key}");
    }
}
