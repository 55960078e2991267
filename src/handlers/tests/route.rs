use super::*;
use crate::handlers::route::Choice::{NoMatch, Route, Undecided};
use crate::handlers::route::{Choice, Client, Matchers, ServerName, Table};
use crate::values::{ByteString, Cidr};

fn sized(width: usize, content: &[u8]) -> Vec<u8> {
    [&content.len().to_be_bytes()[size_of::<usize>() - width..], content].concat()
}

fn extension(kind: u8, content: &[u8]) -> Vec<u8> {
    [&[0, kind][..], &sized(2, content)].concat()
}

fn sni(name: &str) -> Vec<u8> {
    extension(0, &sized(2, &[&[0][..], &sized(2, name.as_bytes())].concat()))
}

fn alpn(names: &[&str]) -> Vec<u8> {
    extension(
        16,
        &sized(2, &Vec::from_iter(names.iter().flat_map(|name| sized(1, name.as_bytes())))),
    )
}

/// A ClientHello of TLS 1.`minor - 1`, in records of `record` bytes.
fn hello_in(minor: u8, record: usize, ciphers: usize, extensions: &[Vec<u8>]) -> Vec<u8> {
    let start = [&[3, minor][..], &[7; 32], &sized(1, &[7; 32]), &sized(2, &vec![0; 2 * ciphers])];
    let body = [start.concat(), sized(1, &[0]), sized(2, &extensions.concat())].concat();
    let handshake = [vec![1], sized(3, &body)].concat();
    handshake
        .chunks(record)
        .flat_map(|part| [vec![22, 3, minor], sized(2, part)].concat())
        .collect()
}

fn hello(extensions: &[Vec<u8>]) -> Vec<u8> {
    hello_in(3, 1 << 14, 2, extensions)
}

/// Each route is written as words such as `sni=a.com`.
fn table(routes: &[impl AsRef<str>]) -> Table {
    type Lists = (Vec<ServerName>, Vec<ByteString>, Vec<ByteString>, Vec<Cidr>);
    let lists = Vec::from_iter(routes.iter().map(|route| {
        let mut lists = Lists::default();
        for word in route.as_ref().split_whitespace() {
            match word.split_once('=').unwrap() {
                ("sni", name) => lists.0.push(name.parse().unwrap()),
                ("alpn", name) => lists.1.push(ByteString::new(name.to_owned())),
                ("prefix", bytes) => lists.2.push(ByteString::new(bytes.to_owned())),
                (_, network) => lists.3.push(network.parse().unwrap()),
            }
        }
        lists
    }));
    Table::new(lists.iter().map(|(sni, alpn, prefix, client)| Matchers {
        sni,
        alpn,
        prefix,
        client,
    }))
}

fn choose(table: &Table, input: &[u8]) -> Choice {
    Client::new(Some([10, 0, 0, 1].into())).choose(table, input, false)
}

#[test]
fn names_match_in_any_case_and_a_wildcard_stands_for_one_label() {
    let table = table(&["sni=a.com sni=B.com", "sni=*.a.com", "sni=www.a.com", ""]);
    let names = ["a.com", "b.COM.", "WWW.a.com", "x.y.a.com", ".a.com", "xa.com", ""];
    let chosen = names.map(|name| choose(&table, &hello(&[sni(name)])));
    assert_eq!(chosen, [0, 0, 1, 3, 3, 3, 3].map(Route));
    assert_eq!(choose(&table, &hello(&[])), Route(3));
}

#[test]
fn all_of_a_routes_matchers_must_hold_and_the_first_route_wins() {
    let table = table(&[
        "sni=a.com client=11.0.0.0/8",
        "sni=a.com alpn=h2",
        "alpn=imap alpn=h2 client=10.0.0.0/8",
        "sni=a.com prefix=no",
        "sni=a.com",
    ]);
    assert_eq!(choose(&table, &hello(&[sni("a.com"), alpn(&["http/1.1", "h2"])])), Route(1));
    assert_eq!(choose(&table, &hello(&[alpn(&["imap"]), sni("a.com")])), Route(2));
    assert_eq!(choose(&table, &hello(&[sni("a.com"), alpn(&["H2"])])), Route(4));
    assert_eq!(choose(&table, &hello(&[sni("b.com")])), NoMatch);
}

/// Compares the indexed table with a direct evaluation of the rules, on prefixes of some inputs.
#[test]
fn an_undecided_earlier_route_is_waited_for_in_any_table() {
    let words = [
        "sni=a.com",
        "sni=*.com",
        "sni=b.com",
        "alpn=h2",
        "alpn=x",
        "prefix=S",
        "prefix=SSH",
        "prefix=SMTP",
        "prefix=\x16",
        "client=10.0.0.0/8",
        "client=10.0.0.1",
        "client=::/0",
    ];
    let tls = hello(&[sni("a.com"), alpn(&["h2"])]);
    // 0 is no match, 1 is undecided, and 2 is a match.
    let fit = |word: &str, input: &[u8]| match word.split_once('=').unwrap() {
        ("client", network) => 2 * u8::from(network != "::/0"),
        ("prefix", bytes) if input.starts_with(bytes.as_bytes()) => 2,
        ("prefix", bytes) => u8::from(bytes.as_bytes().starts_with(input)),
        (_, name) if input == tls => 2 * u8::from(name != "b.com" && name != "x"),
        _ => u8::from(tls.starts_with(input)),
    };
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let routes = [(); 4].map(|()| {
            let count = random.usize(1..4);
            random.choose_multiple(words, count)
        });
        let table = table(&routes.each_ref().map(|route| route.join(" ")));
        for input in [&b""[..], b"S", b"SS", b"SSH-", b"GET", &tls[..1], &tls[..50], &tls] {
            let fits = routes.each_ref().map(|route| {
                let any_of = |kind| {
                    route
                        .iter()
                        .filter(|word| word.starts_with(kind))
                        .map(|word| fit(word, input))
                        .max()
                };
                ["sni", "alpn", "prefix", "client"].into_iter().filter_map(any_of).min().unwrap()
            });
            let first = |least| fits.iter().position(|&fit| fit >= least);
            let at_last = first(2).map_or(NoMatch, Route);
            let expected = if first(1) == first(2) { at_last } else { Undecided };
            assert_eq!(choose(&table, input), expected, "{routes:?} {input:?}");
            let mut client = Client::new(Some([10, 0, 0, 1].into()));
            assert_eq!(client.choose(&table, input, true), at_last, "{routes:?} {input:?}");
        }
    }
}

#[test]
fn a_hello_of_any_version_and_size_may_come_a_byte_at_a_time() {
    let table = table(&Vec::from_iter((0..1000).map(|number| format!("sni=n{number}.com"))));
    let small = [extension(43, b"\xffnot parsed"), sni("n999.com")];
    let large = [extension(21, &[0; 65_000]), sni("n999.com")];
    let old = (0..4).map(|minor| hello_in(minor, 1 << 14, 2, &small));
    for input in old.chain([hello_in(1, 1, 2, &small), hello_in(3, 1 << 14, 32_767, &large)]) {
        let mut client = Client::new(None);
        assert!(
            (0..input.len())
                .all(|split| client.choose(&table, &input[..split], false) == Undecided)
        );
        assert_eq!(client.choose(&table, &input, false), Route(999));
        assert_eq!(choose(&table, &[&input[..], b"\x17\x03\x03early data"].concat()), Route(999));
    }
}

#[test]
fn what_cannot_be_a_hello_fails_at_once() {
    let table = table(&["sni=a.com", ""]);
    for input in [
        &b"G"[..],
        b"\x16\x02",
        b"\x16\x03\x01\0\0",
        b"\x16\x03\x01\x40\x01",
        b"\x16\x03\x01\0\x50\x02",
        b"\x16\x03\x01\0\x50\x01\x02\x01\x45",
        b"\x16\x03\x01\0\x01\x01\x17",
        b"\x16\x03\x01\0\x06\x01\0\0\x02\x03\x03",
        &hello(&[sni("a.com"), vec![0, 9, 0, 9]]),
        &hello(&[sni("a.com"), sni("b.com")]),
    ] {
        assert_eq!(choose(&table, input), Route(1), "{}", input.escape_ascii());
    }
    assert_eq!(choose(&table, b"\x16\x03\x01\0\x50\x01\x02\x01\x44"), Undecided);
}

/// The last route marks what it echoes.
fn router(last: &str) -> String {
    format!(
        r#"{{ type = "route", routes = [
            {{ sni = "a.com", pipeline = ["echo"] }},
            {{ prefix = "SSH-", pipeline = ["discard"] }},
            {{ {last} pipeline = [{{ type = "line", flush_partial = true }},
                                 {{ type = "insert", text = " {{client_ip}}" }}, "echo"] }},
        ] }}"#
    )
}

fn names(channel: &EmbeddedChannel) -> String {
    Vec::from_iter(channel.channel().unwrap().pipeline().unwrap().names()).join(" ")
}

#[test]
fn route_leaves_and_loses_no_byte_wherever_a_header_and_a_hello_are_split() {
    let pipeline =
        format!(r#"[{{ type = "proxy_protocol", trusted = "192.0.2.1" }}, {}]"#, router(""));
    let (handlers, payload) =
        (handlers(&pipeline), [hello(&[sni("a.com")]), b"more".into()].concat());
    let input = [b"PROXY UNKNOWN\r\n", &payload[..]].concat();
    for split in 0..input.len() {
        let mut channel = EmbeddedChannel::stream(|pipeline| handlers(pipeline));
        channel.feed(&input[..split]);
        channel.feed(&input[split..]);
        assert_eq!((channel.take_output(), names(&channel)), (payload.clone(), "echo".into()));
        assert_eq!(channel.channel().unwrap().held(), 0);
    }
}

#[test]
fn a_route_that_needs_no_bytes_is_chosen_at_once_for_the_real_client() {
    let pipeline = handlers(
        r#"[{ type = "proxy_protocol", trusted = "10.0.0.1" }, { type = "route", routes = [
            { sni = "a.com", client = "10.0.0.1", pipeline = ["discard"] },
            { client = "203.0.113.0/24", pipeline = ["echo"] },
        ] }]"#,
    );
    let mut channel = spied("10.0.0.1", &pipeline).0;
    channel.feed(b"PROXY TCP4 203.0.113.9 10.0.0.2 5 6\r\n");
    assert_eq!(names(&channel), "from echo spy");
}

#[test]
fn the_timeout_gives_the_default_what_has_come_so_far() {
    let mut channel = stream(&format!("[{}]", router("")));
    channel.feed(b"SS");
    channel.advance(4 * SECOND);
    assert_eq!(names(&channel), "route");
    channel.advance(SECOND);
    assert_eq!(reply(&mut channel, "H-\n"), "SSH- 192.0.2.1\n");
}

#[test]
fn the_end_of_input_decides_and_follows_the_bytes() {
    let mut channel = stream(&format!("[{}]", router("")));
    channel.feed(b"SS");
    channel.end_input();
    assert_eq!(channel.take_output(), b"SS 192.0.2.1\n");
    assert_eq!(channel.close_reason(), Some(CloseReason::ClientClosed));
}

#[test]
fn no_match_is_a_refusal() {
    let [mut loud, mut silent] =
        [(); 2].map(|()| stream(&format!("[{}]", router(r#"prefix = "x","#))));
    assert_eq!(reply(&mut loud, "GET /\n"), "");
    assert_refused(&loud, Refusal::NoRoute);
    silent.advance(5 * SECOND);
    assert_refused(&silent, Refusal::NoRoute);
}

#[test]
fn a_client_that_ends_without_a_byte_is_not_refused() {
    let mut check = stream(&format!("[{}]", router(r#"prefix = "x","#)));
    check.end_input();
    assert_eq!(check.close_reason(), Some(CloseReason::ClientClosed));
    assert_eq!(check.counters().get(Refusal::NoRoute), 0);
}

#[test]
fn a_header_that_names_no_client_is_refused_only_once_data_follows() {
    let mut channel = stream(
        r#"[{ type = "proxy_protocol", trusted = "192.0.2.1" },
            { type = "route", routes = { client = "10.0.0.0/8", pipeline = "echo" } }]"#,
    );
    channel.feed(b"PROXY UNKNOWN\r\n");
    assert_eq!(channel.close_reason(), None);
    channel.feed(b"data");
    assert_refused(&channel, Refusal::NoRoute);
}

#[test]
fn a_route_may_route_again_from_the_same_start() {
    let outer = r#"[{ type = "route", routes = [{ prefix = "S", pipeline = [INNER] }] }]"#;
    let mut channel = stream(&outer.replace("INNER", &router("")));
    assert_eq!(reply(&mut channel, "SMTP\n"), "SMTP 192.0.2.1\n");
}
