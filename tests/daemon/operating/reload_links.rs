//! The persistent connections of a listener that is reloaded while it has clients.

use super::tools::*;
use crate::support::*;

/// `round` changes the listener, and leaves its pipeline alone.
fn config(framer: &str, server: &Server, round: usize) -> String {
    let forward = format!("{{ type = 'forward', to = '{}', per = 'frame' }}", server.address());
    let listener = listener("in", "127.0.0.1:0", &format!("{framer}, {forward}"));
    format!("{listener}max_connections = {}\n[runtime]\nworker_threads = 1\n", 100 + round)
}

/// Connects a client, and waits until its line is the `nth` that `server` has been sent.
fn send_line(daemon: &Daemon, server: &Server, nth: usize) -> Stream {
    let client = daemon.connect("in");
    client.put("line\n");
    wait_until("the line", || daemon.upstream(server.address()).frames_written == nth as u64);
    client
}

#[test]
fn clients_from_before_and_after_reloads_share_a_link_for_each_framer() {
    for framers in [&["'line'"][..], &["'line'", "{ type = 'line', max_frame = 99 }"]] {
        let server = Server::start(echo);
        let daemon = Daemon::start(&config(framers[0], &server, 0));
        let reload_and_send = |round| {
            daemon.reload(&config(framers[round % framers.len()], &server, round)).unwrap();
            send_line(&daemon, &server, round)
        };
        let clients: Vec<_> = (1..=20).map(reload_and_send).collect();
        let links = || daemon.upstream(server.address()).servers.remove(0);
        assert_eq!(links().connections_total, framers.len() as u64);

        // The link of the present framer outlasts its clients, and the other one does not.
        drop(clients);
        daemon.wait_for_closed("in", "client_closed", 20);
        wait_until("one link", || links().connections_open == 1);
        let last = send_line(&daemon, &server, 21);
        assert_eq!(links().connections_total, framers.len() as u64);

        daemon.reload(ECHO).unwrap();
        drop(last);
        wait_until("the link to close", || server.open() == 0);
    }
}
