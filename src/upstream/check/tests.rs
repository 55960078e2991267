use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::dialogue::{Progress, is_wrong_role};
use super::exchange::Exchange;

fn exchange(keys: &str) -> Exchange {
    let mut exchange = Exchange::new(&toml::from_str(keys).unwrap(), &"db:80".parse().unwrap());
    assert_eq!(exchange.advance().unwrap(), Progress::Waiting);
    exchange
}

/// The outcome in words, after `+` for a pass, `-` for a failure and `!` for a wrong role.
fn feed(exchange: &mut Exchange, reply: &[u8], piece: usize) -> String {
    for piece in reply.chunks(piece) {
        exchange.receive(piece);
        match std::iter::repeat_with(|| exchange.advance())
            .find(|it| !matches!(it, Ok(Progress::Slow)))
        {
            Some(Ok(Progress::Passed(words))) => return format!("+{words}"),
            Some(Err(error)) => {
                return format!("{}{error}", if is_wrong_role(&error) { '!' } else { '-' });
            }
            _ => {}
        }
    }
    "waiting".into()
}

/// Returns what was sent.
#[track_caller]
fn assert_outcome(keys: &str, reply: impl AsRef<[u8]>, expected: &str) -> Vec<u8> {
    let sent = [1, 7, usize::MAX].map(|piece| {
        let mut exchange = exchange(keys);
        assert_eq!(
            feed(&mut exchange, reply.as_ref(), piece),
            expected,
            "{}",
            reply.as_ref().escape_ascii()
        );
        exchange.out.to_vec()
    });
    sent[0].clone()
}

const HTTP: &str = "protocol = 'http'\n";

#[test]
fn http_asks_as_configured() {
    let rest = "User-Agent: pipewright\r\nConnection: close\r\n\r\n";
    assert_eq!(exchange(HTTP).out, format!("GET / HTTP/1.1\r\nHost: db:80\r\n{rest}"));
    let keys = format!("{HTTP}method = 'OPTIONS'\npath = '/primary?lag=1'\nhost = 'x.test'");
    assert_eq!(
        exchange(&keys).out,
        format!("OPTIONS /primary?lag=1 HTTP/1.1\r\nHost: x.test\r\n{rest}")
    );
}

#[test]
fn http_is_judged_by_the_final_status_and_not_by_text_that_looks_like_one() {
    for (keys, reply, expected) in [
        ("", "HTTP/1.0 200 OK\r\n\r\n", "+HTTP 200"),
        ("", "HTTP/1.1 204\n\n", "+HTTP 204"),
        ("", "HTTP/1.1 503 200 OK\r\nX: HTTP/1.1 200 OK\r\n\r\n", "-HTTP 503"),
        ("", "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 301 Moved\r\n\r\n", "-HTTP 301"),
        ("", "HTTP/1.1 200 OK\r\n", "waiting"),
        ("", "SSH-2.0-OpenSSH\r\n", "-the reply is not HTTP"),
        ("status = [429, '3XX']", "HTTP/1.1 301 Moved\r\n\r\n", "+HTTP 301"),
        ("status = '201-204'", "HTTP/1.1 200 OK\r\n\r\n", "-HTTP 200"),
    ] {
        assert_outcome(&format!("{HTTP}{keys}"), reply, expected);
    }
}

#[test]
fn http_expects_in_the_decoded_body_only() {
    let lacks = "-HTTP 200, but the body lacks `expect`";
    for (rest, expected) in [
        ("content-length: 9\r\n\r\n\"primary\"", "+HTTP 200"),
        ("\r\nrole: primary", "+HTTP 200"),
        ("Transfer-Encoding: Chunked\r\n\r\n3\r\npri\r\n4;x\r\nmary\r\n0\r\n\r\n", "+HTTP 200"),
        ("Transfer-Encoding: chunked\r\n\r\n3\r\npri\r\n0\r\nX: primary\r\n\r\n", lacks),
        ("Transfer-Encoding: chunked\r\n\r\nffffffffffffffff\r\npri", "waiting"),
        ("Role: primary\r\nContent-Length: 2\r\n\r\nnoprimary", lacks),
    ] {
        assert_outcome(
            &format!("{HTTP}expect = 'primary'"),
            format!("HTTP/1.1 200 OK\r\n{rest}"),
            expected,
        );
    }
}

#[test]
fn a_reply_is_read_up_to_its_limit_and_a_plain_expect_has_none() {
    let head = "HTTP/1.1 200 OK\r\n\r\n";
    let reply = |length: usize| format!("{head}{}!", ".".repeat(length - head.len() - 1));
    let outcome = |keys: &str, length| feed(&mut exchange(keys), reply(length).as_bytes(), 5000);
    let keys = format!("{HTTP}expect = '!'");
    assert_eq!(outcome(&keys, 65_536), "+HTTP 200");
    assert_eq!(outcome(&keys, 65_537), "-the reply is longer than 64KiB");
    assert_eq!(outcome("expect = '!'", 1 << 20), "+the reply is as expected");
}

#[test]
fn redis_must_answer_ping_and_have_the_role() {
    let info = |role: &str| {
        format!("+PONG\r\n${}\r\n# Replication\r\nrole:{role}\r\n\r\n", 22 + role.len())
    };
    let (plain, primary) = ("protocol = 'redis'", "protocol = 'redis'\nrole = 'primary'");
    assert_eq!(assert_outcome(plain, "+PONG\r\n", "+PONG"), b"*1\r\n$4\r\nPING\r\n");
    assert_outcome(primary, "-LOADING Redis is loading\r\n", "-LOADING Redis is loading");
    assert_outcome(plain, "-ERR \x1b[2J\u{202e}x\r\n", "-ERR  [2J x");
    assert_outcome(plain, "PONG\r\n", "-the reply is not Redis's");
    assert_outcome(primary, info("master"), "+role is primary");
    assert_outcome(primary, info("slave"), "!role is replica");
    assert_outcome("protocol = 'redis'\nrole = 'replica'", info("master"), "!role is primary");
    let login = "protocol = 'redis'\npassword = 'hunter2'";
    assert_outcome(
        login,
        "-ERR unknown command 'AUTH', with args 'hunter2'\r\n",
        "-ERR unknown command",
    );
}

fn postgres(messages: &[(u8, &[u8])]) -> Vec<u8> {
    let frame = |(tag, body): &(u8, &[u8])| {
        [&[*tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
    };
    messages.iter().flat_map(frame).collect()
}

const LOGGED_IN: [(u8, &[u8]); 3] = [(b'R', b"\0\0\0\0"), (b'S', b"a\0b\0"), (b'Z', b"I")];

#[test]
fn postgres_says_goodbye_whatever_the_role() {
    let keys = "protocol = 'postgres'\nrole = 'primary'";
    for (row, expected) in
        [(b"\0\x01\0\0\0\x01f", "+role is primary"), (b"\0\x01\0\0\0\x01t", "!role is replica")]
    {
        let reply = [postgres(&LOGGED_IN), postgres(&[(b'D', row), (b'Z', b"I")])].concat();
        assert!(assert_outcome(keys, reply, expected).ends_with(b"X\0\0\0\x04"));
    }
    assert_outcome(keys, postgres(&[(b'E', b"SFATAL\0Mstarting up\0\0")]), "-starting up");
    assert_outcome(keys, "HTTP/1.1 400 Bad\r\n", "-the reply is not PostgreSQL's");
    let no_password = "-the server asks for a password, and `health` has none";
    assert_outcome(keys, postgres(&[(b'R', b"\0\0\0\x03")]), no_password);
}

#[test]
fn postgres_derives_its_key_apart_and_makes_the_server_finish_scram() {
    let keys = "protocol = 'postgres'\npassword = 'x'";
    let sasl = postgres(&[(b'R', b"\0\0\0\x0aSCRAM-SHA-256\0\0")]);
    let skipped = [sasl.clone(), postgres(&LOGGED_IN)].concat();
    assert!(feed(&mut exchange(keys), &skipped, 1).starts_with('-'));
    let mut exchange = exchange(keys);
    exchange.receive(&[sasl, postgres(&[(b'R', b"\0\0\0\x0br=x,s=eA==,i=4096")])].concat());
    assert_eq!(exchange.advance().unwrap(), Progress::Slow);
}

fn mysql(packets: &[(u8, &[u8])]) -> Vec<u8> {
    packets
        .iter()
        .flat_map(|(sequence, body)| [&[body.len() as u8, 0, 0, *sequence], *body].concat())
        .collect()
}

const GREETING: (u8, &[u8]) =
    (0, b"\x0a8.4.0\0\x01\0\0\0abcdefgh\0\xff\xff\xff\x02\0\xff\xdf\x15\0\0\0\0\0\0\0\0\0\0ijklmnopqrst\0x\0");

#[test]
fn mysql_answers_every_step_and_quits() {
    let (keys, ok) = ("protocol = 'mysql'\nuser = 'probe'", &b"\0\0\0\x02\0\0\0"[..]);
    let switch = (2, &b"\xfecaching_sha2_password\0salt\0"[..]);
    let sent = assert_outcome(keys, mysql(&[GREETING, switch, (4, ok)]), "+logged in");
    assert!(sent.ends_with(b"probe\0\0mysql_native_password\0\x01\0\0\x03\0\x01\0\0\0\x01"));
    let denied = &b"\xff\x15\x04#28000Access denied"[..];
    assert_outcome(keys, mysql(&[GREETING, (2, denied)]), "-Access denied");
    assert_outcome(keys, mysql(&[(0, b"\xff\x69\x04Host is blocked")]), "-Host is blocked");
    assert_outcome(keys, "-ERR unknown\r\n", "-the reply is not MySQL's");
    let hint = "-check as a user with no password: this one has caching_sha2_password";
    assert_outcome(
        &format!("{keys}\npassword = 'x'"),
        mysql(&[GREETING, switch, (4, denied)]),
        hint,
    );
}

#[test]
fn mysql_sends_its_user_and_password_only_under_tls() {
    let keys = "protocol = 'mysql'\nuser = 'probe'\npassword = 'x'\ntls = true";
    let mut login = exchange(keys);
    login.receive(&mysql(&[GREETING]));
    assert_eq!(login.advance().unwrap(), Progress::StartTls);
    assert_eq!((login.out.len(), &login.out.split()[..6]), (36, &b"\x20\0\0\x01\x01\x8a"[..]));
    let switch = (3, &b"\xfecaching_sha2_password\0salt"[..]);
    assert_eq!(feed(&mut login, &mysql(&[switch, (5, b"\x01\x04"), (7, b"\0")]), 1), "+logged in");
    let proof =
        hex::decode("8adf8bb8b53cd9034161067105bbfe3ced029907b1218f8259d0a3979c11aa7e").unwrap();
    assert!(login.out.ends_with(&mysql(&[(4, &proof), (6, b"x\0"), (0, b"\x01")])));

    let mut plain_only = GREETING.1.to_vec();
    plain_only[21] &= !0x08;
    // A server that is not trusted still gets every answer, but from nobody.
    let nobody = [&[0; 25][..], b"mysql_native_password\0"].concat();
    let replies = mysql(&[(0, &plain_only), (2, switch.1), (4, b"\0")]);
    let sent = assert_outcome(keys, replies, "-the server does not offer TLS");
    assert!(sent.ends_with(&[nobody.clone(), mysql(&[(3, b"\0"), (0, b"\x01")])].concat()));

    let mut login = exchange(keys);
    login.receive(&mysql(&[GREETING]));
    assert_eq!(login.advance().unwrap(), Progress::StartTls);
    login.distrust(std::io::Error::other("bad certificate")).unwrap();
    assert_eq!(feed(&mut login, &mysql(&[switch, (5, b"\xff\x15\x04no")]), 1), "-bad certificate");
    assert!(login.out.ends_with(&[nobody, mysql(&[(4, b"\0")])].concat()));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..Default::default() })]

    #[test]
    fn a_damaged_reply_gives_short_text_however_it_is_split(
        which in 0..4usize,
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..5),
    ) {
        let role = [postgres(&LOGGED_IN), postgres(&[(b'D', b"\0\x01\0\0\0\x01f"), (b'E', b"Mno\0\0")])];
        let (keys, mut reply) = [
            ("'http'\nexpect = 'x'", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\ny\r\n0\r\n".into()),
            ("'redis'\nrole = 'primary'", b"+PONG\r\n$11\r\nrole:master\r\n".into()),
            ("'postgres'\nrole = 'primary'", role.concat()),
            ("'mysql'\nuser = 'u'", mysql(&[GREETING, (2, b"\xfex\0"), (4, b"\xff\0\0no")])),
        ][which].clone();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut reply) = *byte);
        let [whole, split] = [usize::MAX, 1].map(|piece| feed(&mut exchange(&format!("protocol = {keys}")), &reply, piece));
        prop_assert!(whole.len() < 700 && !whole.contains(char::is_control), "{whole:?}");
        prop_assert_eq!(whole.starts_with('+'), split.starts_with('+'));
    }
}
