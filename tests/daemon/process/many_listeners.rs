//! The memory that a thousand listeners take.

use super::ECHO;
use crate::operating::tools::{METRICS, http_get, metrics_address};
use crate::support::*;

fn thousand(bind: impl Fn(usize) -> String) -> String {
    let listener = |index| {
        ECHO.replace("front", &format!("listener-{index}")).replace("127.0.0.1:0", &bind(index))
    };
    (0..1000).map(listener).collect::<String>() + "[runtime]\nworker_threads = 2\n"
}

#[test]
fn idle_local_listeners_cost_what_tcp_ones_do() {
    let tcp = Daemon::start(&thousand(|_| "127.0.0.1:0".into())).rss();
    let local = Daemon::start(&thousand(|index| format!("local:port{index}"))).rss();
    println!("{} MiB for TCP, {} MiB for local", tcp / MIB, local / MIB);
    assert!(local < tcp + 8 * MIB);
}

#[test]
fn clients_that_do_not_read_their_replies_hold_bounded_memory() {
    let daemon = Daemon::start(&(thousand(|_| "127.0.0.1:0".into()) + METRICS));
    let (metrics, control) = (metrics_address(&daemon), daemon.control_path());
    let before = daemon.rss();
    let mut stalled = Vec::new();
    for (address, request, first_byte) in [
        (format!("unix:{}", control.display()), "{\"command\":\"status\"}\n", "{"),
        (metrics.clone(), "GET /metrics HTTP/1.1\r\n\r\n", "H"),
    ] {
        let open = |_| connect_with(&address, |socket| socket.set_recv_buffer_size(4 * KIB));
        let clients: Vec<_> = (0..31).map(open).collect();
        clients.iter().for_each(|client| client.put(request));
        assert_eq!(http_get(&metrics, "/healthz").0, 200);
        clients.iter().for_each(|client| client.expect(first_byte));
        stalled.push(clients);
        println!("{} MiB more with {address}", (daemon.peak_rss() - before) / MIB);
    }
    assert!(http_get(&metrics, "/metrics").1.contains("listener-999"));
    assert_eq!(daemon.status().listeners.len(), 1000);
    assert!(daemon.peak_rss() < before + 80 * MIB);
}
