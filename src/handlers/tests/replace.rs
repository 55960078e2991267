//! `replace`, and the limits of any rewrite.

use regex::bytes::Regex;

use super::*;
use crate::engine::Frames;
use crate::handlers::frames::edit::{ClientText, EditChain, EditScratch, Edited};
use crate::stats::Dropped;
use crate::values::Pattern;

fn replacing(framer: &str, options: &str) -> String {
    format!("[{framer}, {{ type = 'replace', {options} }}, 'echo']")
}

#[test]
fn the_template_is_filled_in() {
    for (options, input, expected) in [
        (r"regex = '^servers\.(\w+)\.', with = 'hosts.$1.'", "servers.a.cpu", "hosts.a.cpu"),
        ("regex = '(a)(?<b>b)', with = '${b}$b-${1}0$1_x$1abc$$1$0'", "ab", "bb-a0a_xaabc$1ab"),
        ("regex = '(a)|(b)', with = '[$1$2]', all = true", "abc", "[a][b]c"),
        ("regex = 'a', with = ''", "banana", "bnana"),
        ("regex = 'a', with = { hex = '24 31' }", "a", "$1"),
        (r"regex = 'a', with = '\\1\x'", "a", r"\1\x"),
        ("regex = 'x*', with = '-', all = true", "axxb", "-a-b-"),
        ("regex = '^a', with = '', all = true", "aaa", "aa"),
    ] {
        let mut channel = stream(&replacing("'line'", options));
        assert_eq!(reply(&mut channel, format!("{input}\n")), format!("{expected}\n"), "{options}");
    }
}

#[test]
fn every_match_is_the_one_that_the_regex_crate_replaces() {
    let mut random = fastrand::Rng::with_seed(12);
    for pattern in ["(a*)", "(a|)b?", r"\b()", "(b+)$|a", "(.)a*?", r"(?u)(\b)", "()"] {
        let regex: Regex = pattern.parse::<Pattern>().unwrap().0;
        let options = format!("regex = '{pattern}', with = '<$1>', all = true");
        let mut channel = session(&format!("[{{ type = 'replace', {options} }}, 'echo']"));
        for _ in 0..200 {
            let pieces = (0..random.usize(1..60)).map(|_| ["a", "b", " ", "é"][random.usize(..4)]);
            let input = String::from_iter(pieces);
            channel.feed(input.as_bytes());
            let expected = regex.replace_all(input.as_bytes(), b"<$1>");
            assert_eq!(channel.take_output(), *expected, "{pattern} on {input}");
        }
    }
}

#[test]
fn a_frame_that_does_not_change_keeps_its_framing() {
    let mut lines = stream(&replacing("'line'", "regex = '[ab]', with = 'b'"));
    assert_eq!(reply(&mut lines, "x\r\ny\r\na\r\nb\r\nz\n"), "x\r\ny\r\nb\nb\r\nz\n");
    let mut syslog = stream(&replacing("'syslog'", "regex = 'a', with = 'bb'"));
    assert_eq!(reply(&mut syslog, "<1>x\n<1>y\n<1>a\n4 <1>z"), "<1>x\n<1>y\n5 <1>bb4 <1>z");
}

#[test]
fn changed_and_unchanged_frames_share_batches_of_bounded_size() {
    let with = "x".repeat(1000);
    let rule = format!("['line', {{ type = 'replace', regex = 'a', with = '{with}' }}]");
    let (mut channel, spy) = spied("10.0.0.1", &handlers(&rule));
    channel.feed(b"first\n");
    channel.feed("a\nb\n".repeat(100).as_bytes());
    let batches = &spy.take()[2..];
    assert_eq!(batches.len(), 2);
    assert!(batches.join("|") == [&*with, "b"].repeat(100).join("|"));
}

#[test]
fn a_batch_with_no_change_is_not_copied() {
    struct Places(Rc<RefCell<Vec<*const u8>>>);
    impl Inbound for Places {
        fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
            self.0.borrow_mut().extend(message.parts().map(<[u8]>::as_ptr));
            ctx.fire_read(message);
        }
    }
    let places = Rc::<RefCell<Vec<_>>>::default();
    let rule = "[{ type = 'replace', regex = 'a', with = 'b' }]";
    let rule = prepare(rule, Transport::Datagram, &mut ReloadState::default());
    let mut channel = EmbeddedChannel::datagram(|pipeline| {
        rule(pipeline.add("before", Places(places.clone())));
        pipeline.add("after", Places(places.clone()));
    });
    channel.feed(b"other");
    assert_eq!(places.borrow()[0], places.borrow()[1]);
}

#[test]
fn a_bad_result_is_dropped_alone() {
    let short = "{ type = 'line', max_frame = 4 }";
    let fixed = "{ type = 'fixed_length', length = 2 }";
    for (framer, with, reason, line) in [
        ("'line'", r#""x\ny""#, Dropped::Unencodable, "read as several"),
        ("'line'", r#""x\r""#, Dropped::Unencodable, "cannot be encoded"),
        (fixed, "''", Dropped::Unencodable, "cannot be encoded"),
        (fixed, "'xyz'", Dropped::Unencodable, "read as several"),
        (short, "'12345'", Dropped::Oversize, "longer than `max_frame`"),
    ] {
        let mut channel = stream(&replacing(framer, &format!("regex = 'a', with = {with}")));
        let log = logged(|| assert_eq!(reply(&mut channel, "1\n2\na\n3\n"), "1\n2\n3\n"));
        assert!(log.len() == 1 && log[0].contains(line), "{log:?}");
        assert_eq!((channel.counters().get(reason), channel.close_reason()), (1, None));
    }
    let mut channel = stream(&replacing(short, "regex = 'a', with = '1234'"));
    assert_eq!(reply(&mut channel, "a\n"), "1234\n");
}

#[test]
fn a_datagram_never_gains_a_line_or_grows_too_large() {
    let newline = r#"regex = 'a', with = "x\ny""#;
    let long = format!("regex = 'a', with = '{}'", "x".repeat(65_508));
    for (framer, options, expected) in [
        ("'line'", newline, &["b"][..]),
        ("{ type = 'line', on_newline = 'escape' }", newline, &["x#012y", "b"]),
        ("'line'", &long, &["b"]),
    ] {
        let mut channel = session(&replacing(framer, options));
        channel.feed(b"a\nb\n");
        assert_eq!(channel.take_writes(), Vec::from_iter(expected.iter().map(|it| it.as_bytes())));
        assert_eq!(channel.close_reason(), None);
    }
}

#[test]
fn a_result_need_not_suit_the_listeners_framer() {
    let rule = r#"['json', { type = 'replace', regex = '^\["(.*)"\]$', with = '$1' }]"#;
    let (mut channel, spy) = spied("10.0.0.1", &handlers(rule));
    channel.feed(br#"["plain text"]"#);
    assert_eq!(spy.take()[1..], ["plain text"]);
}

#[test]
fn only_a_search_that_is_quadratic_is_given_up() {
    let line = "a".repeat(1 << 20) + "\n";
    let mut quadratic = stream(&replacing("'line'", "regex = 'a.*z|a', with = 'b', all = true"));
    let log = logged(|| assert_eq!(reply(&mut quadratic, format!("{line}aaa\n")), "bbb\n"));
    assert!(log.len() == 1 && log[0].contains("far past each match"), "{log:?}");
    assert_eq!(quadratic.counters().get(Dropped::Oversize), 1);

    let mut linear = stream(&replacing("'line'", "regex = 'az*', with = 'b', all = true"));
    assert!(reply(&mut linear, &line) == line.replace('a', "b"));
}

#[test]
fn tiny_frames_that_grow_take_bounded_memory() {
    let pipeline = replacing("'line'", &format!("regex = '^', with = '{}'", "x".repeat(1000)));
    let mut stalled = stream(&pipeline);
    stalled.set_stalled(true);
    stalled.feed(&[b'\n'; 16_000]);
    assert!(stalled.channel().unwrap().held() < 5 << 20);
    stalled.set_stalled(false);
    assert_eq!(stalled.take_output().len(), 16_000 * 1001);

    let mut session = session(&pipeline);
    session.feed(&[b'\n'; 16_000]);
    let sent = session.take_writes().len() as u64;
    assert!((2000..2200).contains(&sent), "{sent}");
    assert_eq!(session.counters().get(Dropped::QueueFull), 16_000 - sent);
}

/// Runs a chain as a route does, and answers each datagram with the outcome.
struct Chained(EditChain, ClientText);

impl Inbound for Chained {
    fn read(&mut self, ctx: &mut Context<'_>, message: Message<'_>) {
        let scratch = &mut EditScratch::default();
        for payload in message.parts() {
            let outcome = match self.0.apply(ctx, &mut self.1, payload, scratch) {
                Edited::Changed(payload) => payload.to_vec(),
                other => format!("{other:?}").into(),
            };
            let spans = [crate::engine::Span::bare(0..outcome.len())];
            ctx.write(Message::Frames(Frames::bare(&outcome, &spans)));
            ctx.flush();
        }
    }
}

#[test]
fn each_edit_of_a_chain_sees_the_result_of_the_last() {
    let entries = entries(
        "[{ type = 'replace', regex = 'a', with = 'b' }, { type = 'filter', drop = '^bb' },
          { type = 'insert', text = '{client_ip}:{client_port} {listener} ', at = 'start' },
          { type = 'insert', text = '!' }, { type = 'replace', regex = '.* (x)!', with = '$1' }]",
    );
    let edits = entries.iter().map(|entry| entry.spec.clone().frame_edit().unwrap()).collect();
    let state = &mut ReloadState::default();
    let chain = EditChain::new(edits, &BuildContext::new(Transport::Datagram, state));
    let mut channel = EmbeddedChannel::datagram(|pipeline| {
        pipeline.add("chained", Chained(chain, ClientText::default()));
    });
    assert_eq!(reply(&mut channel, "a"), "192.0.2.1:40000 embedded b!");
    assert_eq!(reply(&mut channel, "x"), "Unchanged");
    assert!(logged(|| assert_eq!(reply(&mut channel, "ab"), "Dropped(Filtered)")).is_empty());
    assert_eq!(channel.counters().get(Dropped::Filtered), 1);
}
