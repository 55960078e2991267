//! Clean closes: each direction passes on its own FIN, after its data.

use std::io::Read;
use std::thread;
use std::time::Duration;

use super::fixture::*;
use crate::support::*;

/// The sender sends and shuts down writing; the receiver reads to the end, waits, and answers.
fn exchange(sender: &Stream, receiver: impl FnOnce() -> Stream, length: usize) {
    let (request, reply) = (random_lines(1, length), random_lines(2, MIB));
    thread::scope(|scope| {
        let heard = scope.spawn(|| {
            sender.put(&request);
            sender.finish();
            digest_to_end(sender)
        });
        let receiver = receiver();
        assert_eq!(digest_to_end(&receiver), Digest::of(&request));
        thread::sleep(Duration::from_millis(120));
        receiver.put(&reply);
        drop(receiver);
        assert_eq!(heard.join().unwrap(), Digest::of(&reply));
    });
}

#[test]
fn a_half_close_keeps_the_reply() {
    each(Case::all(), 6, |case| {
        let fixture = Fixture::start(case);
        let (sender, receiver) = fixture.open();
        exchange(&sender, || receiver, MIB);
        fixture.daemon.wait_for_closed("front", &format!("{}_closed", case.sender_name()), 1);
        fixture.wait_until_empty();
        fixture.assert_spliced_only_if_it_may();
        let front = fixture.daemon.listener("front");
        assert_eq!([front.bytes_in, front.bytes_out, front.bytes_lost], [1 << 20, 1 << 20, 0]);
    });
}

#[test]
fn a_half_close_before_the_server_has_connected_keeps_the_reply() {
    each(Case::all().filter(|case| case.sender == Side::Client), 15, |case| {
        thread::scope(|scope| {
            // With the small lengths, the client's FIN reaches the daemon while it is still
            // connecting.
            for length in [0, KIB, MIB] {
                scope.spawn(move || {
                    let fixture = Fixture::start(case);
                    let filler = hold_connects(&fixture.server);
                    let receiver = || {
                        wait_until("the client", || !fixture.daemon.connections().is_empty());
                        thread::sleep(Duration::from_millis(50));
                        assert_eq!(fixture.daemon.upstream("back").servers[0].connections_total, 0);
                        let_through(&fixture.server, filler);
                        fixture.server.accept()
                    };
                    exchange(&connect(&fixture.address), receiver, length);
                    fixture.wait_until_empty();
                });
            }
        });
    });
}

#[test]
fn echo_answers_in_full_after_a_half_close() {
    let direct = |case: &Case| case.client == case.server && case.sender == Side::Client;
    each(Case::all().filter(direct).filter(|case| !case.is_chained), 2, |case| {
        let (bind, handlers) = (bind_address(case.client), case.mode.handlers());
        let daemon = Daemon::start(&format!(
            "[listener.echo]\nbind = '{bind}'\npipeline = [{handlers} 'echo']"
        ));
        let (client, bytes) = (daemon.connect("echo"), random_lines(1, 4 * MIB));
        finish_transfer(&client, &client, &bytes, 0, 0);
        daemon.wait_for_closed("echo", "client_closed", 1);
    });
}

#[test]
fn a_hang_up_waits_for_the_data_before_it() {
    let bytes = random_lines(3, 8 * MIB);
    each(Case::all(), 4, |case| {
        let fixture = Fixture::start(case);
        let (sender, receiver) = fixture.open_with_small_window();
        thread::scope(|scope| {
            let bytes = &bytes;
            scope.spawn(move || sender.put(bytes));
            for (number, piece) in bytes.chunks(4 * KIB).enumerate() {
                receiver.expect(piece);
                if number % 128 == 0 {
                    thread::sleep(Duration::from_millis(2));
                }
            }
        });
        assert_eq!(receiver.rest(), b"");
        drop(receiver);
        fixture.wait_until_empty();
        fixture.assert_spliced_only_if_it_may();
        assert_eq!(fixture.daemon.listener("front").bytes_lost, 0);
    });
}

#[test]
fn a_reply_survives_a_peer_that_closes_on_a_sender() {
    each(Case::all(), 4, |case| {
        let fixture = Fixture::with(case, Settings::SMALL_BUFFERS);
        let (sender, receiver) = fixture.open();
        fixture.warm_up(&sender, &receiver);
        send_until_stalled(&sender, &random_lines(4, 64 * KIB), || has_stall(&fixture.daemon));
        receiver.put("too large\n");
        drop(receiver);
        assert_eq!(sender.drain().0, b"too large\n");
        drop(sender);
        fixture.wait_until_empty();
        fixture.daemon.wait_for_log(&["WARN", "lost_bytes="]);
    });
}

const HALF_CLOSE: Settings = Settings { listener: "half_close_timeout = '1s'", upstream: "" };

#[test]
fn half_closed_connections_do_not_leak() {
    each(Case::all().filter(|case| case.mode != Mode::Copy), 10, |case| {
        let fixture = Fixture::with(case, HALF_CLOSE);
        let baseline = fixture.daemon.descriptors();
        let leave_silent = |number| {
            let (sender, receiver) = fixture.open();
            if number == 0 {
                fixture.warm_up(&sender, &receiver);
            }
            receiver
        };
        let clients = if case.mode == Mode::Splice { 200 } else { 20 };
        let _silent: Vec<_> = (0..clients).map(leave_silent).collect();
        fixture.daemon.wait_for_closed("front", "half_close_timeout", clients);
        fixture.wait_until_empty();
        wait_until("descriptors to return", || fixture.daemon.descriptors() <= baseline);
    });
}

#[test]
fn a_half_closed_connection_that_moves_data_lives() {
    each(Case::all(), 30, |case| {
        let fixture =
            Fixture::with(case, Settings { listener: "half_close_timeout = '3s'", upstream: "" });
        let (sender, receiver) = fixture.open();
        receiver.finish();
        assert_eq!(sender.rest(), b"");
        for _ in 0..35 {
            sender.put("tick\n");
            receiver.expect("tick\n");
            thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(fixture.daemon.listener("front").connections_open, 1);
    });
}

#[test]
fn a_hang_up_behind_a_reader_that_never_reads_times_out() {
    each(Case::all().filter(|case| !case.is_chained && case.mode != Mode::Copy), 16, |case| {
        let fixture = Fixture::with(case, HALF_CLOSE);
        let (sender, receiver) = fixture.open_with_small_window();
        receiver.finish();
        assert_eq!((&sender).read(&mut [0]).unwrap(), 0);
        // This ends when the daemon gives up.
        let block = random_lines(5, 64 * KIB);
        while sender.send(&block).is_ok() {}
        fixture.daemon.wait_for_closed("front", "half_close_timeout", 1);
        fixture.wait_until_empty();
        if case.receiver_family() == Family::Tcp {
            assert!(receiver.drain().1.is_some(), "a stream that was cut short looks complete");
        }
    });
}

#[test]
fn heartbeats_keep_no_half_closed_connection_alive() {
    let server = Server::tcp();
    let daemon = Daemon::start(&format!(
        "[listener.front]\nbind = '127.0.0.1:0'\nhalf_close_timeout = '500ms'
        pipeline = [{{ type = 'idle', write = '50ms', heartbeat = '.' }},
                    {{ type = 'forward', to = '{}' }}]",
        server.address()
    ));
    let client = daemon.connect("front");
    client.finish();
    let _silent = server.accept();
    client.expect(".");
    daemon.wait_for_closed("front", "half_close_timeout", 1);
}
