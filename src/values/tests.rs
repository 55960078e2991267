use std::time::Duration;

use serde::de::DeserializeOwned;

use super::*;

fn read<T: DeserializeOwned>(toml: &str) -> Result<T, String> {
    let value = toml::de::ValueDeserializer::parse(toml).unwrap();
    T::deserialize(value).map_err(|error| error.message().to_owned())
}

#[track_caller]
fn assert_refused<T: DeserializeOwned + std::fmt::Debug>(cases: &[(&str, &str)]) {
    for (toml, reason) in cases {
        let error = read::<T>(toml).expect_err(toml);
        assert!(error.contains(reason), "{toml}: {error}");
    }
}

#[test]
fn addresses_print_in_one_spelling() {
    for (written, printed) in [
        ("DB1.internal:5432", "db1.internal:5432"),
        ("TCP://:80", ":80"),
        ("[0::1]:0", "[::1]:0"),
        ("udp://10.0.0.1:53", "udp://10.0.0.1:53"),
        ("udp:53", "udp:53"),
        ("unix:///run/a.sock", "unix:/run/a.sock"),
        ("unix:@name", "unix:@name"),
        ("local:inner", "local:inner"),
    ] {
        let address: Address = written.parse().unwrap();
        assert_eq!(address.to_string(), printed);
        assert_eq!(printed.parse(), Ok(address));
    }
}

#[test]
fn bad_addresses_say_what_to_write() {
    assert_refused::<Address>(&[
        ("'8080'", "\":8080\""),
        ("'host'", "no port"),
        ("'[::1]'", "no port"),
        ("'::1:80'", "brackets"),
        ("'*:80'", "leave the host empty"),
        ("'127.1:80'", "not an IPv4 address"),
        ("'host:65536'", "not a port"),
        ("'a b:1'", "not a host name"),
        ("'udp:host:53'", "udp://host:53"),
        ("'http://host:80'", "unknown scheme"),
        ("'/run/a.sock'", "unix:/run/a.sock"),
        ("'unix://a.sock'", "unix:/path"),
        (&format!("'unix:/{}'", "a".repeat(107)), "at most 107"),
        ("'${PIPEWRIGHT_UNSET}:80'", "`PIPEWRIGHT_UNSET` is unset"),
    ]);
}

#[test]
fn durations_need_a_unit_and_have_bounds() {
    assert_eq!(read("'1m 30s'"), Ok(Period::seconds(90)));
    assert_eq!(read("'1.5s'"), Ok(Period(Duration::from_millis(1500))));
    assert_eq!(read("'Off'"), Ok(Timeout::OFF));
    assert_refused::<Period>(&[("'off'", "cannot be turned off"), ("'10us'", "at least 1ms")]);
    assert_refused::<Timeout>(&[
        ("'30'", "no unit"),
        ("30", "with a unit"),
        ("'0'", "\"off\""),
        ("'5M'", "ambiguous"),
        ("'11y'", "10 years"),
        ("'99999999999999999999s'", "10 years"),
        ("'-1s'", "not a duration"),
    ]);
}

#[test]
fn sizes_are_binary_or_decimal() {
    for (toml, bytes) in [("'64KiB'", 65_536), ("'1 MB'", 1_000_000), ("1_500", 1500)] {
        assert_eq!(read(toml), Ok(Size(bytes)));
        assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
    }
    assert_refused::<Size>(&[("-1", "a size"), ("'1,5MB'", "not a size"), ("'99EiB'", "large")]);
}

#[test]
fn one_value_serves_as_a_list_of_byte_strings() {
    let expected = Ok(List(vec![ByteString::new(&b"\x1c\r"[..])]));
    for toml in [r#""\u001c\r""#, "{ hex = '1c 0d' }", "[{ hex = '1C0D' }]"] {
        assert_eq!(read(toml), expected);
    }
    assert_refused::<ByteString>(&[("{ hex = '1 c' }", "pairs"), ("{ hex = '0x1c' }", "pairs")]);
}

#[test]
fn ipv4_rules_match_mapped_peers() {
    let contains =
        |rule: &str, ip: &str| rule.parse::<Cidr>().unwrap().contains(ip.parse().unwrap());
    assert!(contains("10.0.0.0/8", "::ffff:10.1.2.3"));
    assert!(contains("::ffff:10.0.0.0/104", "10.1.2.3"));
    assert!(contains("10.1.2.3", "10.1.2.3"));
    assert!(!contains("10.1.2.3", "10.1.2.4"));
    assert!(!contains("::/0", "::ffff:10.1.2.3"));
    assert_refused::<Cidr>(&[("'10.0.0.0/33'", "network"), ("'010.0.0.1'", "network")]);
}

#[test]
fn a_dot_matches_any_byte() {
    let pattern: Pattern = "^a..é$".parse().unwrap();
    assert!(pattern.0.is_match(b"a\xff\n\xc3\xa9"));
    assert_refused::<Pattern>(&[("'(a'", "unclosed group")]);
}

#[test]
fn choices_ignore_case_and_suggest() {
    choice! {
        #[derive(Default)]
        enum Sample {
            /// The first.
            #[default]
            RoundRobin = "round_robin",
            Hash = "hash",
        }
    }
    assert_eq!(read("'Round-Robin'"), Ok(Sample::default()));
    assert_refused::<Sample>(&[
        ("'hsah'", "did you mean `hash`?"),
        ("'random'", "expected `round_robin` or `hash`"),
    ]);
}
