//! Heap allocations per message, and heap memory per idle connection.
//!
//! Each test steps a real event loop on loopback sockets, and counts only its own thread's
//! allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipewright::config::Source;
use pipewright::engine::{
    Bound, ChannelGroup, EventLoop, EventLoopGroup, LoopDriver, Profile, ServerBootstrap,
};
use pipewright::handlers::{BuildContext, ReloadState, Target, Transport, prepare_listener};
use pipewright::stats::Stat;
use pipewright::upstream::send::ACK_INTERVAL;
use pipewright::upstream::{Network, Pool};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: both calls go to `System` unchanged, and the counters neither allocate nor have destructors.
#[expect(unsafe_code, reason = "an allocator cannot be written without it")]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        unsafe { System.dealloc(pointer, layout) }
    }
}

const ECHO: &str = r#""echo""#;
const FORWARD: &str = r#"{ type = "forward", to = "back" }"#;
const FORWARD_PER_FRAME: &str = r#"{ type = "forward", to = "back", per = "frame" }"#;
const LINES: &[u8] = b"one line\nand another\r\nand a third\n";

/// One listener, and the server of its upstream `back`.
struct Fixture {
    driver: LoopDriver,
    event_loop: EventLoop,
    clients: Arc<ChannelGroup>,
    address: SocketAddr,
    server: TcpListener,
    received: Vec<u8>,
}

fn listening() -> TcpListener {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

fn nonblocking(socket: TcpStream) -> TcpStream {
    socket.set_nonblocking(true).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

impl Fixture {
    fn new(handlers: &str) -> Self {
        let (front, server) = (listening(), listening());
        let address = front.local_addr().unwrap();
        let config = format!(
            "listener.front = {{ bind = '{address}', pipeline = [{handlers}] }}
             upstream.back.servers = '{}'",
            server.local_addr().unwrap()
        );
        let plan = Source::Embedded.parse(&config).unwrap();
        let (listener, options) = (&plan.listeners[0], &plan.upstreams[0].options);

        let (driver, mut event_loop) = LoopDriver::new("test".into(), Arc::default()).unwrap();
        let workers = EventLoopGroup::of(vec![event_loop.handle().clone()]);
        let pool = Pool::new("back", options, None, &Network::new(workers.clone()).unwrap());
        pool.configure(options, None);
        let (pools, mut reload_state) = (|_: &Target| pool.clone(), ReloadState::default());
        let mut context = BuildContext::new(Transport::Stream, &mut reload_state);
        context.pools = Some(&pools);
        let child = prepare_listener(&listener.pipeline, &mut context, false);
        let clients = ChannelGroup::new("front", Arc::default());
        let profile = Profile::new(clients.clone(), &listener.socket, None);
        let bootstrap = ServerBootstrap::new(workers, profile, child);
        bootstrap.listen(&mut event_loop, Bound::Tcp(Arc::new(front.into()))).unwrap();
        Self { driver, event_loop, clients, address, server, received: vec![0; 1 << 20] }
    }

    fn turn_until<T>(&mut self, mut outcome: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            self.driver.turn(&mut self.event_loop, Some(Duration::ZERO));
            if let Some(outcome) = outcome(self) {
                return outcome;
            }
            assert!(Instant::now() < deadline, "no progress");
        }
    }

    fn connect(&mut self) -> TcpStream {
        nonblocking(TcpStream::connect(self.address).unwrap())
    }

    fn accept(&mut self) -> TcpStream {
        nonblocking(self.turn_until(|fixture| fixture.server.accept().ok()).0)
    }

    /// Writes `sent` to `from`, and checks that `expected` is read from `to`.
    fn pass(&mut self, mut from: &TcpStream, mut sent: &[u8], mut to: &TcpStream, expected: &[u8]) {
        let mut length = 0;
        self.turn_until(|fixture| {
            sent = &sent[from.write(sent).unwrap_or(0)..];
            length += to.read(&mut fixture.received[length..]).unwrap_or(0);
            (length >= expected.len() && sent.is_empty()).then_some(())
        });
        assert!(&self.received[..length] == expected);
    }

    #[track_caller]
    fn assert_no_allocations_once_warm(&mut self, round: impl FnMut(&mut Self)) {
        assert_eq!(self.allocations_in_500_warm_rounds(round), 0);
    }

    #[track_caller]
    fn allocations_in_500_warm_rounds(&mut self, mut round: impl FnMut(&mut Self)) -> usize {
        let cold = ALLOCATIONS.get();
        (0..50).for_each(|_| round(self));
        let warm = ALLOCATIONS.get();
        (0..500).for_each(|_| round(self));
        assert!(warm > cold, "the first messages fill the pools, which must show in the count");
        ALLOCATIONS.get() - warm
    }
}

#[test]
fn an_echoed_message_allocates_nothing() {
    for handlers in [ECHO.into(), format!("'line', {ECHO}")] {
        let mut fixture = Fixture::new(&handlers);
        let client = fixture.connect();
        fixture.assert_no_allocations_once_warm(|fixture| {
            fixture.pass(&client, LINES, &client, LINES)
        });
    }
}

#[test]
fn a_frame_that_spans_two_reads_allocates_nothing() {
    let mut fixture = Fixture::new(&format!("'line', {ECHO}"));
    let client = fixture.connect();
    fixture.assert_no_allocations_once_warm(|fixture| {
        fixture.pass(&client, b"one\ntw", &client, b"one\n");
        fixture.pass(&client, b"o\n", &client, b"two\n");
    });
}

#[test]
fn a_forwarded_message_and_its_reply_allocate_nothing() {
    for handlers in [FORWARD.into(), format!("'line', {FORWARD}")] {
        let mut fixture = Fixture::new(&handlers);
        let (client, server) = (fixture.connect(), fixture.accept());
        fixture.assert_no_allocations_once_warm(|fixture| {
            fixture.pass(&client, LINES, &server, LINES);
            fixture.pass(&server, LINES, &client, LINES);
        });
    }
}

#[test]
fn a_frame_forwarded_per_frame_allocates_nothing() {
    let mut fixture = Fixture::new(&format!("'line', {FORWARD_PER_FRAME}"));
    let (client, server, start) = (fixture.connect(), fixture.accept(), Instant::now());
    let allocations = fixture
        .allocations_in_500_warm_rounds(|fixture| fixture.pass(&client, LINES, &server, LINES));
    // Each check for acknowledgements sets a timer, and the list of unacknowledged frames may double.
    let checks = start.elapsed().div_duration_f64(ACK_INTERVAL) as usize;
    assert!(allocations <= 5 + checks, "{allocations}");
}

#[test]
fn filtered_and_changed_frames_allocate_nothing() {
    let mut fixture = Fixture::new(&format!(
        "'line', {{ type = 'filter', drop = 'another' }}, {{ type = 'insert', text = '!' }},
         {{ type = 'filter', keep = '^.+!$' }}, {ECHO}"
    ));
    let client = fixture.connect();
    fixture.assert_no_allocations_once_warm(|fixture| {
        fixture.pass(&client, LINES, &client, b"one line!\nand a third!\n")
    });
}

#[test]
fn replaced_frames_and_added_hosts_allocate_nothing() {
    let mut fixture = Fixture::new(&format!(
        "'line', 'syslog_host', {{ type = 'replace', regex = '(x)', with = '$1.', all = true }}, {ECHO}"
    ));
    let input = format!("<1>1 - - {}\n<1>1 - a b\r\n", "x".repeat(20));
    let output = input.replace("- - ", "- 127.0.0.1 ").replace('x', "x.");
    let client = fixture.connect();
    fixture.assert_no_allocations_once_warm(|fixture| {
        fixture.pass(&client, input.as_bytes(), &client, output.as_bytes())
    });
}

#[test]
fn padding_and_rewritten_frames_allocate_nothing() {
    let cases: [(_, &[u8], &[u8]); 3] = [
        ("'json', compact = true", b"[ 1 ] { }", b"[1]\n{}\n"),
        ("'mllp'", b"\0\x0bA\x1c\r ", b"\x0bA\x1c\r"),
        ("'syslog', output = 'line', on_newline = 'escape'", b"6 <1>\na\n\0", b"<1>#012a\n"),
    ];
    for (framer, input, output) in cases {
        let mut fixture = Fixture::new(&format!("{{ type = {framer} }}, {ECHO}"));
        let client = fixture.connect();
        fixture.assert_no_allocations_once_warm(|fixture| {
            fixture.pass(&client, input, &client, output)
        });
    }
}

#[test]
fn bulk_is_spliced_past_handlers_that_have_left_or_need_no_bytes() {
    let mut fixture = Fixture::new(&format!(
        "{{ type = 'proxy_protocol', trusted = '127.0.0.1' }}, {{ type = 'idle', all = '1h' }},
         {{ type = 'ip_filter', deny = '::1' }}, {{ type = 'limit', per_ip = 1 }}, 'logging',
         {{ type = 'route', routes = [{{ prefix = 'x', pipeline = [{FORWARD}] }}] }}"
    ));
    let (client, bulk) = (fixture.connect(), vec![b'x'; 256 << 10]);
    (&client).write_all(b"PROXY UNKNOWN\r\nx").unwrap();
    let server = fixture.accept();
    fixture.pass(&client, b"y", &server, b"xy");
    (0..20).for_each(|_| fixture.pass(&client, &bulk, &server, &bulk));
    assert!(fixture.clients.counters().get(Stat::SplicedBytes) > 0);
}

#[test]
fn an_idle_connection_holds_no_payload_memory() {
    const CLIENTS: usize = 64;
    let line = [&[b'x'; 100_000][..], b"\n"].concat();
    for last in [ECHO, FORWARD] {
        let mut fixture = Fixture::new(&format!("'line', {last}"));
        let mut sockets = Vec::with_capacity(4 * CLIENTS);
        let mut add_clients = |fixture: &mut Fixture| {
            for _ in 0..CLIENTS {
                let client = fixture.connect();
                let far = if last == ECHO { client.try_clone().unwrap() } else { fixture.accept() };
                fixture.pass(&client, &line, &far, &line);
                fixture.pass(&far, &line, &client, &line);
                sockets.extend([client, far]);
            }
            LIVE_BYTES.get()
        };
        let (before, after) = (add_clients(&mut fixture), add_clients(&mut fixture));
        // The loop's pools are bounded, but may still have grown by a buffer or two.
        let each = (after - before) / CLIENTS as isize;
        assert!((1..8 << 10).contains(&each), "{each} bytes a connection");
        assert!(fixture.event_loop.channels().all(|(_, channel)| channel.held() == 0));
    }
}
