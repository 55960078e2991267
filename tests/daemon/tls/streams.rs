//! What a plain stream promises: order, backpressure, half-close, and an end that tells the truth.

use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
use std::thread;

use pipewright::daemon::admin::report::Stalled;

use super::*;

fn terminating(pki: &Pki, more: &str) -> (Daemon, Server) {
    let server = Server::tcp();
    (start(pki, &listener(&format!("{TLS}, {}", forward(server.address())), more)), server)
}

#[test]
fn bulk_passes_both_ways_at_once_through_both_sides() {
    let (pki, server) = (Pki::new(), Server::start(echo));
    let buffers = ["", "socket.send_buffer = '4KiB'"];
    for (buffers, inner) in buffers.into_iter().zip([forward(server.address()), "'echo'".into()]) {
        let port = Port::reserve();
        let at = port.address();
        let keys = format!(
            "servers = '{at}'\n{VERIFIED}\n{buffers}\n[listener.inner]\nbind = '{at}'\npipeline = [{TLS}, {inner}]\n{buffers}"
        );
        let daemon = start(&pki, &pool(&keys));
        let (client, payload) = (
            daemon.connect("in"),
            random_bytes(1, if buffers.is_empty() { 32 * MIB } else { MIB }),
        );
        thread::scope(|scope| {
            scope.spawn(|| (client.put(&payload), client.finish()));
            assert_eq!(digest_to_end(&client), Digest::of(&payload));
        });
        daemon.wait_for_closed("inner", "client_closed", 1);
        let inner = daemon.listener("inner");
        assert_eq!(
            [inner.bytes_in, inner.bytes_out, inner.bytes_lost],
            [payload.len() as u64, payload.len() as u64, 0]
        );
        wait_until("the buffers to empty", || daemon.status().bytes_buffered == 0);
    }
}

#[test]
fn close_notify_is_a_half_close_either_way() {
    let pki = Pki::new();
    let (daemon, server) = terminating(&pki, "");
    let mut first = client(&pki, &daemon);
    first.put("request");
    first.finish();
    let accepted = server.accept();
    assert_eq!(accepted.rest(), b"request");
    accepted.put("reply");
    drop(accepted);
    assert_eq!(first.drain(), (b"reply".into(), None));
    daemon.wait_for_closed("in", "client_closed", 1);

    let mut second = client(&pki, &daemon);
    second.handshake().unwrap();
    let accepted = server.accept();
    accepted.put("greeting");
    accepted.finish();
    assert_eq!(second.drain(), (b"greeting".into(), None));
    second.put("answer");
    second.finish();
    assert_eq!(accepted.rest(), b"answer");
    daemon.wait_for_closed("in", "server_closed", 1);
}

#[test]
fn a_client_that_ends_without_close_notify_is_passed_on_as_a_reset() {
    let pki = Pki::new();
    let (daemon, server) = terminating(&pki, "");
    let mut client = client(&pki, &daemon);
    client.put("whole record");
    let cut = client.records("cut record");
    client.socket.put(&cut[..10]);
    client.socket.finish();
    assert_eq!(server.accept().drain(), (b"whole record".into(), Some(ConnectionReset)));
    daemon.wait_for_closed("in", "no_close_notify", 1);
    assert_eq!(daemon.listener("in").bytes_lost, 10);
}

#[test]
fn a_mirror_is_not_told_that_a_cut_stream_is_complete() {
    let (pki, mirror) = (Pki::new(), Server::tcp());
    let daemon = start(
        &pki,
        &listener(
            &format!("{TLS}, {{ type = 'mirror', to = '{}' }}, 'discard'", mirror.address()),
            "",
        ),
    );
    client(&pki, &daemon).put("cut");
    assert_eq!(mirror.accept().drain(), (b"cut".into(), Some(ConnectionReset)));
}

#[test]
fn a_server_that_ends_without_close_notify_is_passed_on_as_a_reset() {
    let (pki, server) = (Pki::new(), Server::tcp());
    let daemon = start(&pki, &pool(&format!("servers = '{}'\n{VERIFIED}", server.address())));
    let client = daemon.connect("in");
    let mut accepted = Tls::server(server.accept(), pki.server("good", false, &TLS13));
    accepted.put("half a reply");
    accepted.socket.finish();
    assert_eq!(client.drain(), (b"half a reply".into(), Some(ConnectionReset)));
}

#[test]
fn a_reset_is_not_passed_on_as_close_notify() {
    let pki = Pki::new();
    let (daemon, server) = terminating(&pki, "");
    let mut client = client(&pki, &daemon);
    client.put("x");
    let accepted = server.accept();
    accepted.expect("x");
    accepted.put("partial");
    accepted.reset();
    assert_eq!(client.drain(), (b"partial".into(), Some(ConnectionReset)));
}

#[test]
fn echo_answers_the_whole_frames_of_a_cut_stream_and_does_not_call_that_complete() {
    let pki = Pki::new();
    let daemon = start(&pki, &listener(&format!("{TLS}, 'line', 'echo'"), ""));
    let mut client = client(&pki, &daemon);
    client.put("one\ntwo\nthr");
    client.socket.finish();
    assert_eq!(client.drain(), (b"one\ntwo\n".into(), Some(UnexpectedEof)));
    daemon.wait_for_closed("in", "no_close_notify", 1);
    assert_eq!(count(&daemon.listener("in").frames_dropped, "unfinished"), 1);
}

#[test]
fn a_changed_record_ends_the_connection_after_what_came_before_it() {
    let pki = Pki::new();
    let (daemon, server) = terminating(&pki, "");
    let mut client = client(&pki, &daemon);
    // They come in one read with the end of the handshake.
    client.session.write_tls(&mut &client.socket).unwrap();
    while client.session.is_handshaking() {
        client.session.read_tls(&mut &client.socket).unwrap();
        client.session.process_new_packets().unwrap();
    }
    let mut records = Vec::new();
    for text in ["sound", "changed"] {
        client.session.writer().write_all(text.as_bytes()).unwrap();
        client.session.write_tls(&mut records).unwrap();
    }
    *records.last_mut().unwrap() ^= 1;
    client.socket.put(records);
    assert_eq!(server.accept().drain(), (b"sound".into(), Some(ConnectionReset)));
    daemon.wait_for_log(&["connection broken by the client", "cannot decrypt"]);
}

#[test]
fn records_may_come_a_byte_at_a_time_and_keys_may_change() {
    let pki = Pki::new();
    let daemon = start(&pki, &listener(&format!("{TLS}, 'echo'"), ""));
    let mut client = client(&pki, &daemon);
    for message in ["before", "after", "and after that"] {
        client.records(message).iter().for_each(|byte| client.socket.put([*byte]));
        client.expect(message);
        client.session.refresh_traffic_keys().unwrap();
    }
}

/// Writes until the socket takes no more for a moment, and returns how much it took.
fn fill(client: &mut Tls, chunk: &[u8]) -> usize {
    client.handshake().unwrap();
    client.socket.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let chunks =
        (1..=4096).find(|_| client.write_all(chunk).is_err()).expect("it was never paused");
    client.socket.set_write_timeout(Some(TIMEOUT)).unwrap();
    chunks * chunk.len()
}

#[test]
fn a_stalled_server_pauses_the_client_and_nothing_is_lost() {
    let pki = Pki::new();
    let (daemon, server) = terminating(&pki, "");
    let (mut client, chunk) = (client(&pki, &daemon), random_bytes(2, 16 * KIB));
    let sent = fill(&mut client, &chunk);
    let accepted = server.accept();
    wait_until("the stall to show", || daemon.connections()[0].stalled == Some(Stalled::Server));
    assert!(daemon.status().bytes_buffered < 2 * MIB as u64);
    thread::scope(|scope| {
        scope.spawn(|| client.finish());
        assert_eq!(digest_to_end(&accepted), Digest::of(&chunk.repeat(sent / chunk.len())));
    });
}

#[test]
fn unfinished_records_count_toward_the_buffer_limit() {
    let pki = Pki::new();
    let config = listener(&format!("{TLS}, 'echo'"), "")
        .replace("[runtime]", "[runtime]\nbuffer_limit = '1MiB'");
    let daemon = start(&pki, &config);
    let hold = |_| {
        let mut client = client(&pki, &daemon);
        let records = client.records([0; 16 * KIB]);
        let _ = client.socket.send(&records[..16 * KIB]);
        client
    };
    let _holders = Vec::from_iter((0..100).map(hold));
    wait_until("a client to be closed", || {
        count(&daemon.listener("in").connections_closed, "buffer_limit") > 0
    });
    client(&pki, &daemon).round_trip("still served");
}

#[test]
fn long_records_still_pass_while_a_queue_takes_up_the_buffer_limit() {
    let (pki, dead) = (Pki::new(), Port::reserve());
    let echo = format!("[listener.echo]\nbind = '127.0.0.1:0'\npipeline = [{TLS}, 'echo']");
    let config = pki.fill(&per_frame(&format!("servers = '{}'\n{echo}", dead.address())));
    let daemon = Daemon::start(&config);
    daemon.connect("in").put(random_lines(4, 2 * MIB));
    wait_until("the frames to be queued", || {
        daemon.listener("in").connections_closed.values().any(|&it| it > 0)
    });
    daemon.reload(&config.replace("[runtime]", "[runtime]\nbuffer_limit = '1MiB'")).unwrap();
    Tls::client(daemon.connect("echo"), pki.client(None, &TLS13), "localhost")
        .round_trip([7; 40 * KIB]);
}

#[test]
fn a_throttle_paces_plaintext_in_pieces_smaller_than_a_record() {
    let pki = Pki::new();
    let daemon = start(
        &pki,
        &listener(
            &format!("{TLS}, {{ type = 'throttle', read = '60KiB', write = '50KiB' }}, 'echo'"),
            "",
        ),
    );
    let (mut client, started) = (client(&pki, &daemon), std::time::Instant::now());
    client.round_trip(random_bytes(3, 40 * KIB));
    assert!(started.elapsed() > Duration::from_millis(600));
}

#[test]
fn a_silent_client_is_given_up_at_the_ack_timeout() {
    let pki = Pki::new();
    let (daemon, server) = terminating(&pki, "socket.ack_timeout = '300ms'");
    let mut client = client(&pki, &daemon);
    client.put("x");
    let accepted = server.accept();
    accepted.expect("x");
    // With unacknowledged bytes of its own, the client would go on sending, and so not be silent.
    accepted.put("y");
    client.expect("y");
    client.socket.set_tcp_quickack(true).unwrap();
    set_dark(&client.socket, true);
    accepted.put("never acknowledged");
    daemon.wait_for_closed("in", "ack_timeout", 1);
    assert_eq!(daemon.listener("in").bytes_lost, 18);
}

/// Unread input makes a close send a reset, and discard the sender's own unsent output.
#[test]
fn a_client_that_only_writes_is_sent_nothing_after_the_handshake() {
    let pki = Pki::new();
    let (daemon, server) = terminating(&pki, "");
    let mut client = client(&pki, &daemon);
    client.put("x");
    let accepted = server.accept();
    accepted.expect("x");
    client.socket.set_nonblocking(true).unwrap();
    assert_eq!((&client.socket).read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
}
