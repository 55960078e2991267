//! `buffer_limit` bounds the daemon's memory, whatever clients do.

use std::time::Duration;

use super::fixture::*;
use crate::support::*;

const LIMIT: usize = 32 * MIB;
/// Memory for the connections themselves, and what the allocator keeps.
const OVERHEAD: usize = 10 * MIB;
/// Two loops' pools of outboxes, which are not counted toward the limit.
const POOLS: usize = 8 * MIB;

fn daemon(pipeline: &str) -> Daemon {
    Daemon::start(&format!(
        "[runtime]\nworker_threads = 2\nbuffer_limit = {LIMIT}\n\
         [listener.front]\nbind = '127.0.0.1:0'\npipeline = {pipeline}\n\
         socket = {{ send_buffer = '16KiB' }}"
    ))
}

fn closed(daemon: &Daemon) -> usize {
    count(&daemon.listener("front").connections_closed, "buffer_limit") as usize
}

/// Opens `clients` connections. Each sends as much of `bytes` as it can, and then stalls without
/// reading.
fn stall_many_clients(
    daemon: &Daemon,
    clients: usize,
    bytes: &[u8],
    overhead: usize,
) -> Vec<Stream> {
    let (address, before) = (daemon.address("front"), daemon.rss());
    let healthy = connect(&address);
    let stall = |number| {
        let client = connect_with(&address, |socket| socket.set_recv_buffer_size(4 * KIB));
        client.set_send_buffer_size(bytes.len()).unwrap();
        client.set_write_timeout(Some(Duration::from_millis(1))).unwrap();
        let _ = client.send(bytes);
        if number % 20 == 0 {
            healthy.round_trip("an old client\n");
            connect(&address).round_trip("a new client\n");
        }
        client
    };
    let stalled = (0..clients).map(stall).collect();
    let mut last = None;
    wait_until("the daemon to settle within its limit", || {
        std::thread::sleep(Duration::from_millis(300));
        let status = daemon.status();
        let now = Some((status.bytes_buffered, status.listeners[0].bytes_in));
        std::mem::replace(&mut last, now) == now && status.bytes_buffered <= LIMIT as u64
    });
    transfer(&healthy, &healthy, &random_lines(1, MIB));

    let growth = daemon.peak_rss() - before;
    println!("memory grew by {} KiB, and {} were closed", growth / KIB, closed(daemon));
    assert!(growth < LIMIT + overhead, "memory grew by {growth} bytes");
    assert!((1..clients).contains(&closed(daemon)), "{} were closed", closed(daemon));
    daemon.wait_for_log(&["buffer_limit is reached", "listener=front", "peer=", "held="]);
    stalled
}

#[test]
fn clients_that_stall_inside_large_frames_stay_within_the_limit() {
    let daemon = daemon("[{ type = 'line', max_frame = '128KiB' }, 'echo']");
    let small_client = daemon.connect("front");
    small_client.put("a small part");
    let stalled = stall_many_clients(&daemon, 2000, &[b'x'; 120 * KIB], OVERHEAD);
    // The clients that hold the most are closed, so this one must still be open.
    small_client.put("\n");
    small_client.expect("a small part\n");
    drop((stalled, small_client));
    wait_until_empty(&daemon);
}

#[test]
fn clients_that_never_read_stay_within_the_limit() {
    let daemon = daemon("['echo']");
    drop(stall_many_clients(&daemon, 1500, &[b'x'; 300 * KIB], OVERHEAD + POOLS));
    wait_until_empty(&daemon);
}

/// The silent clients are never paused, since none of them sends again.
#[test]
fn silent_clients_with_buffered_data_are_closed_when_another_client_sends() {
    let daemon = Daemon::start(
        "[runtime]\nbuffer_limit = '64KiB'\n\
         [listener.front]\nbind = '127.0.0.1:0'\npipeline = [{ type = 'line', max_frame = '2KiB' }, 'echo']",
    );
    let address = daemon.address("front");
    let _holders = [(); 200].map(|()| {
        let holder = connect(&address);
        holder.put([b'x'; KIB]);
        holder
    });
    wait_until("the holders to be read", || daemon.listener("front").bytes_in == 200 << 10);
    let healthy = connect(&address);
    wait_until("memory to be freed", || {
        healthy.round_trip("hello\n");
        daemon.status().bytes_buffered <= 64 << 10
    });
    assert!(closed(&daemon) >= 136);
}

#[test]
fn a_long_insert_into_empty_frames_cannot_multiply_a_read_past_the_limit() {
    let text = "x".repeat(1000);
    let daemon = daemon(&format!("['line', {{ type = 'insert', text = '{text}' }}, 'echo']"));
    let (client, before) = (daemon.connect("front"), daemon.rss());
    // Long lines first, so that reads have grown to their largest.
    let long = format!("{}\n", "y".repeat(512 * KIB));
    client.put(&long);
    client.get(long.len() + text.len());
    client.put(vec![b'\n'; 64 * KIB]);
    wait_until("a backlog", || daemon.status().bytes_buffered as usize > MIB);
    assert!(daemon.peak_rss() < before + OVERHEAD, "from {before} to {}", daemon.peak_rss());
}

#[test]
fn a_stalled_client_is_closed_before_a_reading_one_that_holds_a_little_more() {
    let config = |limit: u64| {
        format!(
            "[runtime]\nbuffer_limit = {limit}\n\
             [listener.front]\nbind = '127.0.0.1:0'\npipeline = ['line', 'echo']\n\
             socket = {{ send_buffer = '16KiB', high_water = '128KiB' }}"
        )
    };
    let daemon = Daemon::start(&config(LIMIT as u64));
    let _stalled = [(); 32].map(|()| {
        let client = daemon.connect("front");
        client.put([b'x'; 60 * KIB]);
        client
    });
    wait_until("the stalled to be read", || daemon.listener("front").bytes_in == (32 * 60) << 10);
    daemon.reload(&config(daemon.status().bytes_buffered + (96 << 10))).unwrap();

    let address = daemon.address("front");
    let reader = connect_with(&address, |socket| socket.set_recv_buffer_size(4 * KIB));
    let lines = random_lines(1, 2 * MIB);
    std::thread::scope(|scope| {
        scope.spawn(|| reader.put(&lines));
        let mut rest = &lines[..];
        wait_until("a client to be closed", || {
            reader.expect(rest.split_off(..KIB).unwrap());
            closed(&daemon) > 0
        });
        reader.expect(rest);
    });
}
