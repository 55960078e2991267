//! `route` with `per = "frame"`: which frames reach which destinations, and how.

use super::collector::{Collector, wait_for_lines};
use super::numbered::{numbered, numbers_at, numbers_in};
use super::traffic::wait_until_drained;
use super::traffic::{next_datagram, route_counts, send_in_background, udp_socket};
use super::{routed_config, start_routed};
use crate::proxying::helpers::connect_from;
use crate::support::{Daemon, count};

/// Sends the lines and stops the daemon, so that no further line can be on its way.
#[track_caller]
fn outcome<const N: usize>(routes: &str, lines: &str) -> [String; N] {
    let (mut daemon, collectors) = start_routed::<N>(routes, "");
    let client = daemon.connect("in");
    client.put(lines);
    client.finish();
    assert_eq!(client.rest(), b"");
    daemon.stop();
    collectors.map(|collector| {
        collector.wait_until_closed();
        String::from_utf8(collector.bytes()).unwrap()
    })
}

#[test]
fn the_first_route_that_matches_wins_whatever_its_kind() {
    let routes = "{ regex = 'x$', to = 'a' }, { prefix = 'ab', to = 'b' },
                  { regex = '^a', to = 'a' }, { prefix = 'abc', to = 'c' }, { to = 'c' }";
    assert_eq!(outcome(routes, "abx\nabc\nac\n\nz\n"), ["abx\nac\n", "abc\n", "\nz\n"]);
}

#[test]
fn continue_goes_on_to_the_next_match_and_no_further() {
    let routes = "{ regex = '1', to = 'a', continue = true }, { regex = '2', drop = true },
                  { regex = '3', to = 'b' }, { to = 'c' }";
    assert_eq!(
        outcome(routes, "1\n12\n13\n123\n23\n3\n4\n"),
        ["1\n12\n13\n123\n", "13\n3\n", "1\n4\n"]
    );
}

#[test]
fn a_destination_gets_a_frame_once_however_many_routes_name_it() {
    let routes = "{ regex = '1', to = ['a', 'b'], continue = true },
                  { regex = '2', to = 'a', continue = true }, { regex = '3', to = ['b', 'a'] }";
    assert_eq!(outcome(routes, "123\n123\n2\n23\n"), ["123\n123\n2\n23\n", "123\n123\n23\n"]);
}

#[test]
fn a_routes_pipeline_changes_only_its_own_frames() {
    let routes = "{ to = 'a', continue = true, pipeline = [
                    { type = 'filter', drop = 'skip' },
                    { type = 'replace', regex = 'card=[0-9]+', with = 'card=*' },
                    { type = 'insert', text = '> ', at = 'start' },
                  ] },
                  { regex = 'card=4', to = 'b' }";
    assert_eq!(
        outcome(routes, "card=41\nskip card=42\nplain\n"),
        ["> card=*\n> plain\n", "card=41\nskip card=42\n"]
    );
}

#[test]
fn frames_are_counted_by_route_and_by_reason() {
    let routes = "{ name = 'noise', prefix = 'debug', drop = true },
                  { regex = 'x', to = 'a', continue = true }, { prefix = 'y', to = 'a' }";
    let (daemon, [_collector]) = start_routed(routes, "");
    daemon.connect("in").put("debug x\ndebug\nother\nx\nyx\nx\ny\n");
    wait_until_drained(&daemon, "a", 4);
    assert_eq!(route_counts(&daemon), "noise=2 2=3 3=2");
    let dropped = daemon.listener("in").frames_dropped;
    assert_eq!([count(&dropped, "filtered"), count(&dropped, "no_route")], [2, 1]);
}

#[test]
fn each_destination_has_its_own_framing() {
    let ([lines, prefixed, counted], datagrams) = (Collector::several(), udp_socket());
    let to = format!("'a', 'prefixed', 'counted', 'udp://{}'", datagrams.local_addr().unwrap());
    let config = routed_config(&format!("{{ to = [{to}] }}"), [&lines], "")
        + &format!(
            "[upstream.prefixed]\nservers = '{}'\npipeline = ['length_field']\n\
             [upstream.counted]\nservers = '{}'\npipeline = ['syslog']\n",
            prefixed.address(),
            counted.address()
        );
    let daemon = Daemon::start(&config);
    daemon.connect("in").put("<13>one\n<13>three\n");
    lines.expect("<13>one\n<13>three\n");
    prefixed.expect("\0\0\0\x07<13>one\0\0\0\x09<13>three");
    counted.expect("7 <13>one9 <13>three");
    assert_eq!([(); 2].map(|()| next_datagram(&datagrams)), [&b"<13>one"[..], b"<13>three"]);
}

#[test]
fn tcp_and_udp_clients_take_the_same_routes() {
    let collectors @ [a, b] = &Collector::several();
    let routes = "{ client = '127.0.0.2', severity = '<=err', to = 'a' },
                  { facility = 'mail', to = 'a' }, { to = 'b' }";
    let config = routed_config(routes, collectors, "")
        .replace("'127.0.0.1:0'", "['127.0.0.1:0', 'udp://127.0.0.1:0']");
    let daemon = Daemon::start(&config);
    let addresses = daemon.listener("in").addresses;
    let (mut at_a, mut at_b) = (String::new(), String::new());
    for source in ["127.0.0.1", "127.0.0.2"] {
        for is_udp in [false, true] {
            let lines = "<11>error\n<22>mail\nbare\n";
            if is_udp {
                let socket = std::net::UdpSocket::bind((source, 0)).unwrap();
                socket.send_to(lines.as_bytes(), &addresses[1]["udp://".len()..]).unwrap();
            } else {
                connect_from(source, &addresses[0]).put(lines);
            }
            *(if source == "127.0.0.2" { &mut at_a } else { &mut at_b }) += "<11>error\n";
            at_a += "<22>mail\n";
            at_b += "bare\n";
            for (collector, expected) in [(a, &at_a), (b, &at_b)] {
                wait_for_lines([collector], expected.lines().count());
                // Workers have connections of their own, so the order is not known.
                let (mut got, mut expected) = (collector.lines(), Vec::from_iter(expected.lines()));
                got.sort();
                expected.sort();
                assert_eq!(got, expected);
            }
        }
    }
}

#[test]
fn datagrams_need_no_framer() {
    let servers = [udp_socket(), udp_socket()];
    let [first, second] = servers.each_ref().map(|server| server.local_addr().unwrap());
    let routes = format!("{{ regex = 'b', to = 'udp://{first}' }}, {{ to = 'udp://{second}' }}");
    let config = routed_config(&routes, [], "").replace("'line', ", "");
    let daemon = Daemon::start(&config.replace("'127.0.0.1:0'", "'udp://127.0.0.1:0'"));
    let (client, address) = (udp_socket(), daemon.socket_address("in"));
    for datagram in ["a\nc", "a\nb"] {
        client.send_to(datagram.as_bytes(), address).unwrap();
    }
    assert_eq!(servers.each_ref().map(next_datagram), [b"a\nb", b"a\nc"]);
}

#[test]
fn busy_clients_on_several_workers_keep_their_order_at_each_destination() {
    const EACH: usize = 20_000;
    let routes =
        "{ regex = '^[0-9]*[0-2]:', to = 'a' }, { regex = '^[0-9]*[3-4]:', to = ['b', 'a'] },
                  { to = 'b' }";
    let (daemon, [a, b]) = start_routed(routes, "queue = '16KiB'");
    let senders = [0, 1, 2].map(|sender| {
        send_in_background(daemon.connect("in"), numbered(sender * EACH..(sender + 1) * EACH))
    });
    assert!(senders.into_iter().all(|sender| sender.join().unwrap()));
    for (collector, digits) in [(&a, 0..5), (&b, 3..10)] {
        let expected = Vec::from_iter((0..3 * EACH).filter(|n| digits.contains(&(n % 10))));
        wait_for_lines([collector], expected.len());
        assert!(numbers_at([collector]) == expected);
        for numbers in collector.streams().iter().map(|stream| numbers_in(stream)) {
            let of = |sender| numbers.iter().filter(move |&number| number / EACH == sender);
            assert!((0..3).all(|sender| of(sender).is_sorted()));
        }
    }
}
