//! Each reply reaches the request that it answers.

use std::thread;

use super::*;
use crate::proxying::helpers::Udp;

const BY_ID: &str = "requests = { id = { length = 4 }, timeout = '1m' }";

#[test]
fn one_clients_requests_are_balanced_and_answered_in_order() {
    let servers = [Server::tcp(), Server::tcp()];
    let daemon = Daemon::start(&lines(&servers.each_ref().map(Server::address), ""));
    let client = daemon.connect("in");
    client.put("1\r\n2\n");
    client.finish();
    let [first, second] = servers.each_ref().map(Server::accept);
    first.expect("1\r\n");
    second.expect("2\n");
    second.put("two\n");
    wait_until("the second reply to be held", || requests_at(&daemon, 1).replies == 1);
    first.put("one\r\n");
    assert_eq!(client.rest(), b"one\r\ntwo\n");
}

#[test]
fn clients_may_use_the_same_id_and_a_server_may_answer_in_any_order() {
    let server = Server::tcp();
    let daemon = Daemon::start(&lines(&[server.address()], BY_ID));
    let clients = [(); 2].map(|()| daemon.connect("in"));
    clients[0].put("same a\nsame b\n");
    let link = server.accept();
    let mut seen = vec![line_from(&link), line_from(&link)];
    clients[1].put("same c\n");
    seen.push(line_from(&link));
    assert!(seen[0][..4] != seen[1][..4] && seen[1][..4] != seen[2][..4], "{seen:?}");
    link.put("0000 unasked\nx\n");
    seen.iter().rev().for_each(|request| link.put(request.to_uppercase()));
    clients[0].expect("same A\nsame B\n");
    clients[1].expect("same C\n");
    wait_until("the strays to be counted", || requests_at(&daemon, 0).stray_replies == 2);
}

#[test]
fn ids_in_a_text_framing_never_break_it() {
    let server = Server::start(echo);
    let keys = "requests.id = { offset = 6, length = 2 }";
    let daemon = Daemon::start(&config("127.0.0.1:0", "'json'", &[server.address()], keys));
    daemon.connect("in").round_trip("{\"id\":17}\n".repeat(1000));
}

#[test]
fn requests_and_replies_are_converted_between_framings_and_transports() {
    let server = Server::tcp();
    let keys = "pipeline = [{ type = 'length_field', width = 1 }]";
    let daemon = Daemon::start(&lines(&[server.address()], keys));
    let client = daemon.connect("in");
    client.put("ask\n");
    let link = server.accept();
    link.expect("\x03ask");
    link.put("\x05reply");
    client.expect("reply\n");

    let datagrams = Udp::loopback();
    let daemon = Daemon::start(&lines(&[&datagrams.address()], BY_ID));
    let client = daemon.connect("in");
    client.put("1234?\n");
    let (request, sender) = datagrams.get();
    datagrams.send_to(&[&request[..4], b"!"].concat(), sender).unwrap();
    client.expect("1234!\n");

    let server = named("a");
    let daemon = Daemon::start(&config("udp://127.0.0.1:0", "'line'", &[server.address()], ""));
    let client = Udp::client_of(daemon.socket_address("in"));
    client.put("ask");
    client.expect("a ask");
}

#[test]
fn a_timeout_closes_a_connection_that_pairs_by_order_so_the_late_reply_reaches_nobody() {
    let server = Server::tcp();
    let keys = "requests = { timeout = '300ms', on_failure = 'failed' }";
    let daemon = Daemon::start(&lines(&[server.address()], keys));
    let client = daemon.connect("in");
    assert_eq!(ask(&client, "slow"), "failed");
    assert!(server.accept().drain().1.is_some(), "it was not reset");
    daemon.reload(&lines(&[server.address()], "requests.timeout = '1m'")).unwrap();
    client.put("next\n");
    let link = server.accept();
    link.expect("next\n");
    link.put("right\n");
    client.expect("right\n");
    assert_eq!((requests_at(&daemon, 0).timeouts, failed(&daemon, "timeout")), (1, 1));
}

#[test]
fn the_id_of_a_request_that_timed_out_is_not_used_again_until_its_reply_has_come() {
    let server = Server::tcp();
    let keys = |timeout| {
        format!("requests = {{ id.length = 1, timeout = '{timeout}', on_failure = '? failed' }}")
    };
    let daemon = Daemon::start(&lines(&[server.address()], &keys("100ms")));
    let client = daemon.connect("in");
    assert_eq!(ask(&client, "x slow"), "x failed");
    daemon.reload(&lines(&[server.address()], &keys("1m"))).unwrap();
    let link = server.accept();
    let late = line_from(&link);
    // There are nine ids of one digit.
    for round in 0..20 {
        client.put("y fast\n");
        let request = line_from(&link);
        assert_ne!(request[..1], late[..1]);
        link.put(if round == 19 { late.clone() + &request } else { request });
        client.expect("y fast\n");
    }
    assert_eq!(requests_at(&daemon, 0).stray_replies, 1);
}

#[test]
fn an_unasked_reply_or_the_start_of_one_never_answers_the_next_request() {
    for surplus in ["again\n", "aga"] {
        let server = Server::tcp();
        let daemon = Daemon::start(&lines(&[server.address()], "requests.timeout = '1m'"));
        let client = daemon.connect("in");
        client.put("1\n2\n");
        let first = server.accept();
        first.expect("1\n");
        first.put(format!("one\n{surplus}"));
        let second = server.accept();
        second.expect("2\n");
        second.put("two\n");
        client.expect("one\ntwo\n");
        assert_eq!(first.drain().0, b"");
    }
}

#[test]
fn an_oversize_reply_fails_only_its_own_request() {
    let server =
        line_server(
            |line| if line == "big" { "x".repeat(500) + "\n" } else { format!("{line}\n") },
        );
    let keys = "requests = { in_flight = 10, on_failure = 'failed' }";
    let framer = "{ type = 'line', max_frame = 99 }";
    let daemon = Daemon::start(&config("127.0.0.1:0", framer, &[server.address()], keys));
    let client = daemon.connect("in");
    client.put("a\nbig\nb\n");
    client.expect("a\nfailed\nb\n");
    assert_eq!((server.accepted(), failed(&daemon, "bad_reply")), (1, 1));
}

#[test]
fn a_request_that_a_handler_drops_keeps_its_place_among_the_replies() {
    let server = Server::start(echo);
    let handlers = "{ type = 'line', max_frame = 9, on_oversize = 'skip' }, { type = 'filter', drop = 'no' }, \
                    { type = 'replace', regex = 'grow', with = 'far too long now' }";
    let daemon = Daemon::start(&config(
        "127.0.0.1:0",
        handlers,
        &[server.address()],
        "requests.on_failure = '-'",
    ));
    let client = daemon.connect("in");
    client.put("a\nb\nno\nc\n0123456789\nd\ngrow\ne\n");
    client.expect("a\nb\n-\nc\n-\nd\n-\ne\n");
}

#[test]
fn a_bad_request_costs_only_its_own_client_and_is_never_written() {
    let server = Server::tcp();
    let framer = "{ type = 'line', max_frame = 9 }";
    let daemon = Daemon::start(&config("127.0.0.1:0", framer, &[server.address()], BY_ID));
    let [good, short, long] = [(); 3].map(|()| daemon.connect("in"));
    short.put("1234 a\n12\n1234 b\n");
    let link = server.accept();
    link.put(line_from(&link));
    assert_eq!(short.rest(), b"1234 a\n");
    long.put("1234 c\n1234 too long\n");
    link.put(line_from(&link));
    assert_eq!(long.rest(), b"1234 c\n");
    good.put("1234 d\n");
    link.put(line_from(&link));
    good.expect("1234 d\n");
    assert_eq!(failed(&daemon, "malformed"), 1);
}

#[test]
fn connections_holds_across_workers_and_listeners() {
    for connections in [1, 3, 6] {
        let server = Server::start(echo);
        let second = format!(
            "[listener.other]\nbind = '127.0.0.1:0'\npipeline = [{{ type = 'line' }}, {FORWARD}]"
        );
        let keys = format!("requests.connections = {connections}\n{second}");
        let daemon = Daemon::start(&on_four_workers(lines(&[server.address()], &keys)));
        thread::scope(|scope| {
            for (number, listener) in ["in", "other"].repeat(6).into_iter().enumerate() {
                let client = daemon.connect(listener);
                scope.spawn(move || {
                    (0..20).for_each(|round| {
                        client.round_trip(format!("{number} {round}\n").repeat(5))
                    })
                });
            }
        });
        assert_eq!(server.accepted(), connections);
    }
}

#[test]
fn least_connections_avoids_the_server_with_requests_in_flight_and_hash_keeps_a_key_on_one() {
    let (slow, fast) = (Server::tcp(), named("fast"));
    let keys = "balance = 'least_connections'\nrequests = { in_flight = 9, timeout = '1m' }";
    let daemon = Daemon::start(&lines(&[slow.address(), fast.address()], keys));
    let [stuck, client] = [(); 2].map(|()| daemon.connect("in"));
    stuck.put("slow\n");
    wait_for_load(&daemon, (1, 0));
    (0..10).for_each(|_| assert_eq!(ask(&client, "x"), "fast x"));

    let servers = [named("a"), named("b")];
    let daemon = Daemon::start(&lines(
        &servers.each_ref().map(Server::address),
        "balance = 'hash'\nkey.until = ':'",
    ));
    let client = daemon.connect("in");
    let owners = |suffix| {
        String::from_iter((0..40).map(|key| ask(&client, &format!("{key}:{suffix}")).remove(0)))
    };
    assert!(owners(1) == owners(2) && owners(3).contains('a') && owners(4).contains('b'));
}
