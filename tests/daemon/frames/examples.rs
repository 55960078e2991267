//! The shipped examples for HL7, syslog and statsd, run as they are.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::UdpSocket;

use pipewright::daemon::admin::report::ServerState;

use super::assert_share;
use super::bad_input::peer;
use super::collector::{Collector, wait_for_lines};
use super::traffic::{dropped, udp_socket, wait_until_drained};
use crate::support::{Daemon, Launch, MIB, Server, count, random_bytes, wait_until};

const HL7: &str = include_str!("../../../config/examples/hl7.toml");
const SYSLOG: &str = include_str!("../../../config/examples/syslog.toml");
const STATSD: &str = include_str!("../../../config/examples/statsd.toml");

#[test]
fn hl7_messages_and_acknowledgements_arrive_byte_for_byte() {
    let engine = Server::tcp();
    let daemon =
        Launch::new(HL7).env("HL7_BIND", "127.0.0.1:0").env("HL7_ENGINE", engine.address()).start();
    let mllp = |message: &[u8]| [b"\x0b", message, b"\x1c\r"].concat();
    let prefixed = |message: &[u8]| [&(message.len() as u32).to_be_bytes(), message].concat();
    let admission = b"MSH|^~\\&|ADT|WARD|||20300102||ADT^A01|1|P|2.5\rPID|||7||M\xdcLLER^J\xd6RG\r";
    let document =
        [b"MSH|^~\\&|LAB\rOBX|1|ED|", hex::encode(random_bytes(1, MIB)).as_bytes(), b"\r"].concat();

    let (sender, connection) = (daemon.connect("hl7"), engine.accept());
    let mut offset = 0;
    for (id, message) in [&admission[..], &document, admission].into_iter().enumerate() {
        sender.put(mllp(message));
        connection.expect(prefixed(message));
        let acknowledgement = format!("MSH|^~\\&|ENGINE\rMSA|AA|{id}\r");
        connection.put(prefixed(acknowledgement.as_bytes()));
        sender.expect(mllp(acknowledgement.as_bytes()));
        offset += mllp(message).len();
    }

    sender.put(admission);
    assert_eq!(connection.rest(), b"");
    daemon.wait_for_log(&[
        "corrupt frame",
        &peer(&sender),
        &format!("offset={offset} "),
        "reason=",
    ]);
    assert!(!daemon.log().contains("LLER"), "patient data was logged");
}

/// The numbers of octet-counted messages, each of which must be whole.
fn syslog_numbers(collector: &Collector) -> Vec<usize> {
    let number = |line: &str| {
        let number = line.strip_prefix("20 <13>app: ")?.strip_suffix(" ok")?;
        number.parse().ok()
    };
    let text = String::from_utf8(collector.bytes()).unwrap();
    text.lines().map(|line| number(line).expect(line)).collect()
}

#[test]
fn syslog_is_spread_evenly_and_a_restarted_collector_regains_its_share() {
    const MESSAGES: usize = 1_000_000;
    let mut collectors = Collector::several::<3>();
    let mut launch = Launch::new(SYSLOG).env("SYSLOG_BIND", "127.0.0.1:0");
    for (number, collector) in (1..).zip(&collectors) {
        launch = launch.env(&format!("SYSLOG_COLLECTOR_{number}"), collector.address());
    }
    let daemon = launch.start();
    let (sender, mut sent) = (daemon.connect("syslog"), 0);
    // Each message includes a final newline, because the collectors count lines.
    let mut send = |collectors: &[Collector; 3], messages: usize| {
        let before = collectors.each_ref().map(Collector::line_count);
        let mut bytes = Vec::new();
        (sent..sent + messages).for_each(|n| writeln!(bytes, "20 <13>app: {n:07} ok").unwrap());
        sender.put(bytes);
        sent += messages;
        wait_for_lines(collectors, sent);
        [0, 1, 2].map(|index| collectors[index].line_count() - before[index])
    };
    for share in send(&collectors, MESSAGES) {
        assert_share(share, MESSAGES, 1.0 / 3.0, 0.05);
    }

    let third = || daemon.upstream("collectors").servers.remove(2);
    collectors[2].server.stop();
    wait_until("the collector to be missed", || third().state == ServerState::Down);
    assert_eq!(send(&collectors, 3000), [1500, 1500, 0]);
    daemon.reload(SYSLOG).unwrap();
    collectors[2].server.restart();
    wait_until("the collector to be back", || third().state == ServerState::Up);
    wait_until("its share", || send(&collectors, 3)[2] > 0);
    assert_eq!(send(&collectors, 3000), [1000; 3]);

    let datagrams = daemon.listener("syslog").addresses.remove(1);
    let message = format!("<13>app: {sent:07} ok\n");
    udp_socket().send_to(message.as_bytes(), datagrams.trim_start_matches("udp://")).unwrap();
    wait_for_lines(&collectors, sent + 1);
    let status = wait_until_drained(&daemon, "collectors", sent + 1);
    assert_eq!(dropped(&status), 0);
    let mut seen = vec![false; sent + 1];
    for (collector, server) in collectors.iter().zip(&status.servers) {
        assert_eq!(server.frames_written as usize, collector.line_count());
        syslog_numbers(collector).into_iter().for_each(|number| seen[number] = true);
    }
    assert!(!seen.contains(&false));
}

fn statsd(shards: &[UdpSocket], next: &[Collector]) -> Daemon {
    let mut launch = Launch::new(STATSD).env("STATSD_BIND", "127.0.0.1:0");
    for (number, shard) in (1..).zip(shards) {
        launch = launch.env(&format!("STATSD_{number}"), &shard.local_addr().unwrap().to_string());
    }
    for (number, collector) in (1..).zip(next) {
        launch = launch.env(&format!("STATSD_NEXT_{number}"), collector.address());
    }
    launch.start()
}

/// Sends the metrics in bursts too small to overflow a socket buffer, and returns each one's shard.
fn shard(daemon: &Daemon, shards: &[UdpSocket], metrics: &[String]) -> BTreeMap<String, usize> {
    let (client, address) = (udp_socket(), daemon.socket_address("statsd"));
    let (mut owners, mut buffer) = (BTreeMap::new(), [0; 2000]);
    for burst in metrics.chunks(40) {
        client.send_to(burst.join("\n").as_bytes(), address).unwrap();
        let expected = owners.len() + burst.len();
        wait_until("a burst to arrive", || {
            for (index, shard) in shards.iter().enumerate() {
                while let Ok(length) = shard.recv(&mut buffer) {
                    assert!(length <= 1432);
                    for metric in str::from_utf8(&buffer[..length]).unwrap().lines() {
                        assert_eq!(owners.insert(metric.to_owned(), index), None);
                    }
                }
            }
            owners.len() == expected
        });
    }
    assert!(metrics.iter().all(|metric| owners.contains_key(metric)));
    owners
}

#[test]
fn statsd_is_sharded_alike_by_two_instances_and_a_frozen_mirror_changes_nothing() {
    const METRICS: usize = 6000;
    let shards = [(); 5].map(|()| udp_socket());
    shards.iter().for_each(|shard| shard.set_nonblocking(true).unwrap());
    let tags = "t".repeat(1300);
    let metrics: Vec<_> = (0..METRICS).map(|n| format!("app.m{n}:1|c")).collect();
    let tagged: Vec<_> = metrics.iter().map(|metric| format!("{metric}|#{tags}")).collect();

    let healthy = Collector::several::<2>();
    let first = statsd(&shards, &healthy);
    let owners = shard(&first, &shards, &metrics);
    wait_for_lines(&healthy, METRICS);

    let frozen = Collector::several::<2>();
    frozen.iter().for_each(Collector::freeze);
    let second = statsd(&shards, &frozen);
    for _ in 0..2 {
        assert!(shard(&second, &shards, &tagged).values().eq(owners.values()));
    }
    assert!(count(&second.upstream("next").frames_dropped, "queue_full") > 0);
    assert_eq!(dropped(&wait_until_drained(&second, "current", 2 * METRICS)), 0);

    let fifth = "servers = [\n  { name = 'statsd5', address = 'udp://${STATSD_5}' },";
    first.reload(&STATSD.replacen("servers = [", fifth, 1)).unwrap();
    let grown = shard(&first, &shards, &metrics);
    assert!(grown.iter().all(|(metric, &now)| now == 4 || now == owners[metric]));
    assert_share(grown.values().filter(|&&now| now == 4).count(), METRICS, 0.2, 0.1);
}
