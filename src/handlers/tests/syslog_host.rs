//! `syslog_host`.

use std::time::SystemTime;

use super::*;

const PLAIN: &str = "['varint', 'syslog_host', 'echo']";
const ALWAYS: &str = "['varint', { type = 'syslog_host', always = true }, 'echo']";

/// `message` must be short enough for a length of one byte, also once it has a host.
fn relayed(channel: &mut EmbeddedChannel, message: &[u8]) -> Vec<u8> {
    channel.feed(&[&[message.len() as u8], message].concat());
    channel.take_output().split_off(1)
}

fn relayed_from(peer: &str, pipeline: &str, message: &str) -> String {
    let channel = &mut spied(peer, &handlers(pipeline)).0;
    String::from_utf8(relayed(channel, message.as_bytes())).unwrap()
}

#[test]
fn a_host_is_added_after_the_timestamp_and_replaced_only_if_asked() {
    for (before, after) in [
        ("<14>Mar  1 10:00:00 ", " su: x"),
        ("<14>Mar 1 10:00:00 ", " app[12]: x"),
        ("<14> mar 01 2024 10:00:00.123: ", " %ASA-6-1: x"),
        ("<0>2024 Dec 31 23:59:60 ", " a/b x"),
        ("<191>2024-03-01T10:00:00.123456+01:00 ", " su: x"),
    ] {
        let expected = format!("{before}10.0.0.1{after}");
        for hostless in [format!("{before}{}", &after[1..]), format!("{before}-{after}")] {
            assert_eq!(relayed_from("10.0.0.1", PLAIN, &hostless), expected);
        }
        for host in ["web", "web_1.example.com", "192.0.2.7", "2001:db8::1", "fe80::1%eth0"] {
            let message = format!("{before}{host}{after}");
            assert_eq!(relayed_from("10.0.0.1", PLAIN, &message), message);
            assert_eq!(relayed_from("10.0.0.1", ALWAYS, &message), expected);
        }
    }
}

#[test]
fn an_rfc_5424_message_gets_the_address_for_its_nil_host() {
    for stamp in ["-", "2024-03-01T10:00:00Z"] {
        let with = |host| format!("<14>1 {stamp} {host} app 1 - - x");
        assert_eq!(relayed_from("::1", PLAIN, &with("-")), with("::1"));
        assert_eq!(relayed_from("::1", PLAIN, &with("a:b")), with("a:b"));
        assert_eq!(relayed_from("::1", ALWAYS, &with("a:b")), with("::1"));
    }
}

#[test]
fn a_message_without_a_timestamp_gets_the_present_time() {
    for (message, priority, text) in [
        ("<14>hello world\0", "<14>", "hello world\0"),
        ("<189>123: *Mar  1 10:00:00: %SYS-5: x", "<189>", "123: *Mar  1 10:00:00: %SYS-5: x"),
        ("<14>1 apple a day", "<14>", "1 apple a day"),
        ("<14>Mar 32 10:00:00 a", "<14>", "Mar 32 10:00:00 a"),
        ("<14>{\"a\": 1}", "<14>", " {\"a\": 1}"),
        ("su: x", "<13>", "su: x"),
        ("<192>x", "<13>", "<192>x"),
    ] {
        let start = SystemTime::now() - Duration::from_millis(1);
        let result = relayed_from("10.0.0.1", PLAIN, message);
        let (stamp, rest) = result.strip_prefix(priority).unwrap().split_once(' ').unwrap();
        assert!((start..=SystemTime::now()).contains(&humantime::parse_rfc3339(stamp).unwrap()));
        assert_eq!(rest, format!("10.0.0.1 {text}"));
    }
}

#[test]
fn an_rfc_3164_host_is_always_a_name() {
    let own_name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    for (peer, host) in [
        ("2001:db8::1", "2001-db8--1"),
        ("::1", "0--1"),
        ("fe80::", "fe80--0"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("unix", own_name.trim()),
    ] {
        let result = relayed_from(peer, PLAIN, "Mar  1 10:00:00 su: x");
        assert_eq!(result, format!("<13>Mar  1 10:00:00 {host} su: x"));
    }
}

#[test]
fn any_message_ends_up_with_a_host_and_passes_a_second_relay_unchanged() {
    let seeds: [&[u8]; 4] = [
        b"<14>Mar  1 2024 10:00:00.5: web su[1]: x",
        b"<14>2024-03-01T10:00:00.1+01:00 ::1 su: x\n",
        b"<14>1 2024-03-01T10:00:00Z - a - - - x",
        b"<14>1 - - a - - - x",
    ];
    let mut random = fastrand::Rng::with_seed(3164);
    let [mut first, mut second] = ["::2", "10.0.0.2"].map(|peer| spied(peer, &handlers(PLAIN)).0);
    for _ in 0..20_000 {
        let mut message = seeds[random.usize(..seeds.len())].to_vec();
        for _ in 0..random.usize(..4) {
            let (at, byte) = (random.usize(..message.len()), b" -:<>19\n\xff"[random.usize(..9)]);
            match random.u8(..3) {
                0 => message[at] = byte,
                1 => message.insert(at, byte),
                _ => drop(message.remove(at)),
            }
        }
        if random.bool() {
            message.truncate(random.usize(..message.len()));
        }
        let result = relayed(&mut first, &message);
        let has_address = result.windows(3).any(|it| it == b"::2" || it == b"--2");
        assert!(result == message || has_address, "{}", message.escape_ascii());
        assert!(relayed(&mut second, &result) == result, "{}", message.escape_ascii());
    }
}
