//! A proxy between two sockets that the test holds, for each combination of transports and modes.

use std::io::ErrorKind;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Tcp,
    Unix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// No handler needs the bytes.
    Splice,
    Copy,
    Lines,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub client: Family,
    pub server: Family,
    /// Whether a second listener, on a `local:` address, lies in between.
    pub is_chained: bool,
    pub mode: Mode,
    /// Which side sends.
    pub sender: Side,
}

impl Case {
    pub const PLAIN: Self = Self {
        client: Family::Tcp,
        server: Family::Tcp,
        is_chained: false,
        mode: Mode::Splice,
        sender: Side::Client,
    };

    pub fn all() -> impl Iterator<Item = Self> {
        use Family::*;
        let direct = [(Tcp, Tcp), (Tcp, Unix), (Unix, Tcp), (Unix, Unix)].map(|ends| (ends, false));
        direct.into_iter().chain([((Tcp, Tcp), true)]).flat_map(|((client, server), is_chained)| {
            [Mode::Splice, Mode::Copy, Mode::Lines].into_iter().flat_map(move |mode| {
                [Side::Client, Side::Server].map(|sender| Self {
                    client,
                    server,
                    is_chained,
                    mode,
                    sender,
                })
            })
        })
    }

    pub fn sender_family(self) -> Family {
        self.by_role(self.client, self.server).0
    }

    pub fn receiver_family(self) -> Family {
        self.by_role(self.client, self.server).1
    }

    pub fn sender_name(self) -> &'static str {
        self.by_role("client", "server").0
    }

    /// Orders the two values as (sender's, receiver's).
    pub fn by_role<T>(self, client: T, server: T) -> (T, T) {
        match self.sender {
            Side::Client => (client, server),
            Side::Server => (server, client),
        }
    }
}

impl Mode {
    /// The start of a pipeline.
    pub fn handlers(self) -> &'static str {
        match self {
            Self::Splice => "",
            Self::Copy => r#"{ type = "logging", payload = "none" },"#,
            Self::Lines => r#""line","#,
        }
    }
}

/// Runs `test` on `at_once` cases at a time, each on a thread named after its case.
pub fn each(cases: impl Iterator<Item = Case> + Send, at_once: usize, test: impl Fn(Case) + Sync) {
    let cases = Mutex::new(cases);
    let next = || cases.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| {
                while let Some(case) = next() {
                    let (named, test) = (thread::Builder::new().name(format!("{case:?}")), &test);
                    named.spawn_scoped(scope, move || test(case)).unwrap().join().unwrap();
                }
            });
        }
    });
}

/// More lines for the tables of the config.
#[derive(Clone, Copy, Default)]
pub struct Settings<'a> {
    pub listener: &'a str,
    pub upstream: &'a str,
}

impl Settings<'_> {
    /// Keeps the kernel from taking megabytes before a stall reaches the daemon.
    pub const SMALL_BUFFERS: Settings<'static> = {
        let socket = r#"socket = { recv_buffer = "128KiB", send_buffer = "128KiB" }"#;
        Settings { listener: socket, upstream: socket }
    };
}

/// The listener is `front`, and the upstream is `back`.
pub struct Fixture {
    pub case: Case,
    pub daemon: Daemon,
    pub server: Server,
    pub address: String,
}

impl Fixture {
    pub fn start(case: Case) -> Self {
        Self::with(case, Settings::default())
    }

    pub fn with(case: Case, Settings { listener, upstream }: Settings<'_>) -> Self {
        let (server, handlers) = (server(case.server), case.mode.handlers());
        let forward =
            |to| format!(r#"pipeline = [{handlers} {{ type = "forward", to = "{to}" }}]"#);
        let mut config = format!(
            "[runtime]\nworker_threads = 1\n\
             [upstream.back]\nservers = {:?}\nconnect_timeout = '1m'\n{upstream}\n\
             [listener.front]\nbind = {:?}\n{listener}\n",
            server.address(),
            bind_address(case.client),
        );
        if case.is_chained {
            config += &forward("local:inner");
            config += "\n[listener.inner]\nbind = 'local:inner'\n";
        }
        let daemon = Daemon::start(&(config + &forward("back")));
        Self { case, address: daemon.address("front"), daemon, server }
    }

    /// Opens a connection, and returns the sender's end and then the receiver's.
    pub fn open(&self) -> (Stream, Stream) {
        self.case.by_role(connect(&self.address), self.server.accept())
    }

    /// Like [`Self::open`], with a receiver whose TCP window is 4 KiB.
    pub fn open_with_small_window(&self) -> (Stream, Stream) {
        let narrow = |socket: &socket2::Socket| socket.set_recv_buffer_size(4 * KIB);
        if self.case.sender == Side::Client {
            narrow(self.server.socket()).unwrap();
            return self.open();
        }
        let client = connect_with(&self.address, narrow);
        (self.server.accept(), client)
    }

    /// Sends in bulk until the daemon splices, if it ever will.
    pub fn warm_up(&self, sender: &Stream, receiver: &Stream) {
        let (bulk, before) = (random_lines(7, 512 * KIB), self.spliced());
        wait_until("splicing to start", || {
            transfer(sender, receiver, &bulk);
            self.case.mode != Mode::Splice || self.spliced() > before
        });
    }

    pub fn spliced(&self) -> u64 {
        self.daemon.listener("front").bytes_spliced
    }

    #[track_caller]
    pub fn assert_spliced_only_if_it_may(&self) {
        assert_eq!(self.spliced() > 0, self.case.mode == Mode::Splice, "whether it spliced");
    }

    #[track_caller]
    pub fn wait_until_empty(&self) {
        wait_until_empty(&self.daemon);
    }
}

pub fn server(family: Family) -> Server {
    match family {
        Family::Tcp => Server::tcp(),
        Family::Unix => Server::unix(),
    }
}

pub fn bind_address(family: Family) -> &'static str {
    match family {
        Family::Tcp => "127.0.0.1:0",
        Family::Unix => "unix:${DIR}/front.sock",
    }
}

/// Waits until no connection and no payload is left.
#[track_caller]
pub fn wait_until_empty(daemon: &Daemon) {
    wait_until("the daemon to let go of everything", || {
        let status = daemon.status();
        let mut servers = status.upstreams.iter().flat_map(|upstream| &upstream.servers);
        status.bytes_buffered == 0
            && status.listeners.iter().all(|listener| listener.connections_open == 0)
            && servers.all(|server| server.connections_open == 0)
    });
}

pub fn transfer(sender: &Stream, receiver: &Stream, bytes: &[u8]) {
    thread::scope(|scope| {
        scope.spawn(|| sender.put(bytes));
        receiver.expect(bytes);
    });
}

/// Makes connects to `server` hang, until the result is given to [`let_through`].
pub fn hold_connects(server: &Server) -> Stream {
    server.socket().listen(0).unwrap();
    connect(server.address())
}

pub fn let_through(server: &Server, _filler: Stream) {
    server.socket().listen(128).unwrap();
    drop(server.accept());
}

/// Sends `block` repeatedly, up to 1 GiB, and returns how many bytes were sent before `sender`
/// stalled.
pub fn send_until_stalled(
    sender: &Stream,
    block: &[u8],
    mut is_stalled: impl FnMut() -> bool,
) -> usize {
    sender.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
    let mut sent = 0;
    wait_until("the sender to stall", || {
        loop {
            assert!(sent < 1024 * MIB, "nothing held the sender back");
            match sender.send(&block[sent % block.len()..]) {
                Ok(taken) => sent += taken,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return is_stalled(),
                Err(error) => panic!("after {sent} bytes: {error}"),
            }
        }
    });
    sender.set_write_timeout(Some(TIMEOUT)).unwrap();
    sent
}

/// Whether the daemon reports a side that does not read.
pub fn has_stall(daemon: &Daemon) -> bool {
    daemon.connections().iter().any(|connection| connection.stalled.is_some())
}

/// Continues after [`send_until_stalled`]: finishes the block, sends `more` blocks, and checks all
/// that arrives.
pub fn finish_transfer(sender: &Stream, receiver: &Stream, block: &[u8], sent: usize, more: usize) {
    thread::scope(|scope| {
        scope.spawn(|| {
            sender.put(&block[sent % block.len()..]);
            (0..more).for_each(|_| sender.put(block));
            sender.finish();
        });
        (0..=sent / block.len() + more).for_each(|_| receiver.expect(block));
        assert_eq!(receiver.rest(), b"");
    });
}
