//! Tasks, threads and real sockets.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);

/// How many of 1,000 waiting tasks run in a turn whose I/O took `io_time`.
fn tasks_in_one_turn(io_ratio: u32, io_time: Duration) -> usize {
    let settings = LoopSettings { io_ratio: io_ratio.into(), ..LoopSettings::default() };
    let (mut driver, mut event_loop) = LoopDriver::new("test".into(), Arc::new(settings)).unwrap();
    let done = Arc::new(AtomicUsize::new(0));
    for done in vec![done.clone(); 1000] {
        event_loop.handle().execute(move |_| _ = done.fetch_add(1, Relaxed));
    }
    // A turn that begins in the future has spent no time on I/O, however slow the machine.
    event_loop.core.now = if io_time.is_zero() {
        event_loop.core.now + TIMEOUT
    } else {
        event_loop.core.now - io_time
    };
    driver.work(&mut event_loop);
    let in_one_turn = done.load(Relaxed);
    while driver.has_work(&event_loop) {
        driver.work(&mut event_loop);
    }
    assert_eq!(done.load(Relaxed), 1000);
    in_one_turn
}

#[test]
fn tasks_get_time_in_proportion_to_io_and_at_least_one_batch() {
    assert_eq!(tasks_in_one_turn(50, Duration::ZERO), 64);
    assert_eq!(tasks_in_one_turn(1, SECOND), 1000);
    assert_eq!(tasks_in_one_turn(100, Duration::ZERO), 1000);
}

#[test]
fn tasks_from_many_threads_all_run_in_their_order_past_one_that_panics() {
    let group = EventLoopGroup::start("tasks", 1, &Arc::default()).unwrap();
    let (done, results) = mpsc::channel();
    group.next().execute(|_| panic!("on purpose"));
    thread::scope(|scope| {
        for (sender, done) in vec![done; 3].into_iter().enumerate() {
            let handle = group.next();
            scope.spawn(move || {
                for (number, done) in vec![done; 2000].into_iter().enumerate() {
                    handle.execute(move |_| done.send((sender, number)).unwrap());
                }
            });
        }
    });
    let mut next = [0; 3];
    for _ in 0..6000 {
        let (sender, number) = results.recv_timeout(TIMEOUT).unwrap();
        assert_eq!(number, next[sender]);
        next[sender] += 1;
    }
}

fn listening() -> (TcpListener, SocketAddr) {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    socket.set_nonblocking(true).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

#[test]
fn the_boss_assigns_clients_to_workers_in_turn_with_their_attributes() {
    fn thread_name() -> String {
        thread::current().name().unwrap().into()
    }
    struct Stamp;
    impl Inbound for Stamp {
        fn accepted(&mut self, ctx: &mut Context<'_>, mut client: Accepted) {
            client.attributes.add(thread_name());
            ctx.fire_accepted(client);
        }
    }
    fn answer(ctx: &mut Context<'_>, _: Message<'_>) {
        let boss: &String = ctx.channel().attribute().unwrap();
        let names = format!("{boss} {}", thread_name());
        ctx.write(Message::Bytes(names.as_bytes()));
        ctx.close(CloseReason::Finished, CloseMode::Graceful);
    }

    let start = |name, threads| EventLoopGroup::start(name, threads, &Arc::default()).unwrap();
    let (socket, address) = listening();
    let child: Initializer = Arc::new(|pipeline| _ = pipeline.add("answer", on_read(answer)));
    let bootstrap = ServerBootstrap::new(start("worker", 2), Profile::standalone("test"), child)
        .parent(Arc::new(|pipeline| _ = pipeline.add("stamp", Stamp)));
    let bound = bootstrap.bind(start("boss", 1).next(), Bound::Tcp(Arc::new(socket.into())));
    bound.wait(TIMEOUT).unwrap().unwrap();
    for worker in [1, 2, 1, 2] {
        let (mut client, mut names) = (TcpStream::connect(address).unwrap(), String::new());
        client.set_read_timeout(Some(TIMEOUT)).unwrap();
        client.write_all(b"?").unwrap();
        client.read_to_string(&mut names).unwrap();
        assert_eq!(names, format!("boss-1 worker-{worker}"));
    }
}

#[test]
fn a_connect_promise_tells_of_success_refusal_and_cancellation() {
    let group = EventLoopGroup::start("dial", 1, &Arc::default()).unwrap();
    let dial = |address, is_cancelled| {
        let (done, outcome) = mpsc::channel();
        group.next().execute(move |event_loop| {
            let bootstrap = Bootstrap::new(Profile::standalone("test"));
            let id = bootstrap.connect(event_loop, &Remote::Tcp(address), move |_, outcome| {
                done.send(outcome.err().map(|error| error.kind())).unwrap();
            });
            id.filter(|_| is_cancelled)
                .inspect(|&id| event_loop.close(id, CloseReason::Finished, CloseMode::Graceful));
        });
        outcome.recv_timeout(TIMEOUT).unwrap()
    };
    let (socket, address) = listening();
    assert_eq!(dial(address, false), None);
    assert_eq!(dial(address, true), Some(io::ErrorKind::Interrupted));
    drop(socket);

    // Bound, so that nothing else can take the port, but not listening.
    let not_listening =
        socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    not_listening.bind(&SocketAddr::new(address.ip(), 0).into()).unwrap();
    let address = not_listening.local_addr().unwrap().as_socket().unwrap();
    assert_eq!(dial(address, false), Some(io::ErrorKind::ConnectionRefused));
}

/// Dials a listener, calls `while_connecting`, and turns the loop until the connect has succeeded.
fn connected(while_connecting: impl FnOnce(&mut Channel)) -> (EventLoop, ChannelId) {
    let (mut driver, mut event_loop) = LoopDriver::new("test".into(), Arc::default()).unwrap();
    let ((_socket, address), (done, outcome)) = (listening(), mpsc::channel());
    let id = Bootstrap::new(Profile::standalone("test"))
        .connect(&mut event_loop, &Remote::Tcp(address), move |_, id| done.send(id).unwrap())
        .unwrap();
    while_connecting(event_loop.channel_mut(id).unwrap());
    let mut turns = (0..30).map(|_| driver.turn(&mut event_loop, Some(SECOND)));
    assert_eq!(turns.find_map(|()| outcome.try_recv().ok()).unwrap().unwrap(), id);
    (event_loop, id)
}

#[test]
fn what_is_attached_while_connecting_outlasts_the_connect() {
    let (event_loop, id) = connected(|channel| channel.attributes_mut().add(7u8));
    assert_eq!(event_loop.channel(id).unwrap().attribute::<u8>(), Some(&7));
}

#[test]
fn a_connected_channel_with_nothing_attached_has_no_extras() {
    let (event_loop, id) = connected(|_| ());
    assert!(event_loop.channel(id).unwrap().extras.is_none());
}
