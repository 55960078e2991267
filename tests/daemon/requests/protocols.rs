//! Modbus and MLLP.

use std::io::Read;
use std::thread;

use super::*;

fn read_register(id: u8, register: u8) -> [u8; 12] {
    [0, id, 0, 0, 0, 6, 1, 3, 0, register, 0, 1]
}

#[test]
fn eight_pollers_with_the_same_ids_share_one_device_connection_on_four_workers() {
    let device = Server::start(|mut stream| {
        let mut request = [0; 12];
        while stream.read_exact(&mut request).is_ok() {
            stream.put([&request[..2], &[0, 0, 0, 5, 1, 3, 2], &request[8..10]].concat());
        }
    });
    let daemon = Daemon::start(&on_four_workers(config(
        "127.0.0.1:0",
        "'modbus'",
        &[device.address()],
        "requests.connections = 1",
    )));
    thread::scope(|scope| {
        for (register, poller) in (0..8).map(|register| (register, daemon.connect("in"))) {
            scope.spawn(move || {
                for id in 0..100 {
                    poller.put(read_register(id, register));
                    poller.expect([0, id, 0, 0, 0, 5, 1, 3, 2, 0, register]);
                }
            });
        }
    });
    assert_eq!(device.accepted(), 1);
}

#[test]
fn a_poller_gets_an_exception_for_a_silent_or_missing_device_and_stays_connected() {
    let mut device = Server::start(|stream| drop(stream.drain()));
    let daemon = Daemon::start(&config(
        "127.0.0.1:0",
        "'modbus'",
        &[device.address()],
        "requests.timeout = '300ms'",
    ));
    let poller = daemon.connect("in");
    poller.put(read_register(7, 0));
    poller.expect([0, 7, 0, 0, 0, 3, 1, 0x83, 0x0b]);
    device.stop();
    wait_until("the connection to end", || server_status(&daemon, 0).connections_open == 0);
    poller.put(read_register(8, 0));
    poller.expect([0, 8, 0, 0, 0, 3, 1, 0x83, 0x0a]);
    poller.put("GET / HTTP/1.1\r\n\r\n");
    assert_eq!(poller.rest(), b"");
}

#[test]
fn an_hl7_sender_gets_one_acknowledgement_a_message_or_is_closed() {
    let message = |id| format!("\x0bMSH|^~\\&|a|b|c|d|2026||ADT^A01|{id}|P|2.5\r\x1c\r");
    let ack = |code, id| format!("\x0bMSH|^~\\&|c\rMSA|{code}|{id}\r\x1c\r");
    let engine = Server::tcp();
    let daemon = Daemon::start(&config("127.0.0.1:0", "'mllp'", &[engine.address()], ""));
    let sender = daemon.connect("in");
    sender.put(message(1) + &message(2) + &message(3));
    let link = engine.accept();
    link.expect(message(1));
    link.put(ack("CA", 1));
    link.expect(message(2));
    link.put(ack("AA", 1) + &ack("CA", 2));
    link.expect(message(3));
    link.reset();
    assert_eq!(sender.rest(), (ack("CA", 1) + &ack("CA", 2)).as_bytes());
}
