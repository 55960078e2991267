//! `filter` and `insert`.

use super::*;
use crate::stats::Dropped;

#[test]
fn filters_pass_frames_with_their_framing_and_count_the_rest() {
    let mut channel = stream(
        r#"["line", { type = "filter", keep = "^[ab]" }, { type = "filter", drop = 'x$' }, "echo"]"#,
    );
    assert_eq!(reply(&mut channel, "a1\r\nc2\nbx\r\n\nb3\n"), "a1\r\nb3\n");
    assert_eq!(channel.counters().get(Dropped::Filtered), 3);
}

#[test]
fn a_filter_passes_one_batch_for_each_and_never_an_empty_one() {
    let filter = handlers(r#"["line", { type = "filter", drop = '\xff' }]"#);
    let (mut channel, spy) = spied("10.0.0.1", &filter);
    channel.feed(b"\xff\n");
    channel.feed(b"a\n\xff\nb\n\xff\nc\n");
    assert_eq!(spy.take()[1..], ["a|b|c"]);
}

#[test]
fn a_filter_takes_a_datagram_as_a_frame() {
    let mut channel = session(r#"[{ type = "filter", keep = "a.b" }, "echo"]"#);
    channel.feed(b"a\nb");
    channel.feed(b"ab");
    assert_eq!(channel.take_writes(), [b"a\nb"]);
}

#[test]
fn insert_fills_in_the_client_and_the_frames_are_encoded_anew() {
    let both_ends = handlers(
        r#"["line", { type = "insert", text = "{client_ip}/{client_port} ", at = "start" },
            { type = "insert", text = " {{listener}}={listener}" }, "echo"]"#,
    );
    for (peer, shown) in [("10.0.0.1", "10.0.0.1/40000"), ("::1", "::1/40000"), ("unix", "unix/0")]
    {
        assert_eq!(
            reply(&mut spied(peer, &both_ends).0, "a\r\n\n"),
            format!("{shown} a {{listener}}=embedded\n{shown}  {{listener}}=embedded\n")
        );
    }
}

#[test]
fn insert_passes_a_long_text_on_in_bounded_batches() {
    let text = "x".repeat(10_000);
    let long = handlers(&format!(r#"["line", {{ type = "insert", text = "{text}" }}]"#));
    let (mut channel, spy) = spied("10.0.0.1", &long);
    channel.feed(&[b'\n'; 500]);
    let batches = &spy.take()[1..];
    assert!(batches.iter().all(|batch| batch.len() < 80_000));
    assert!(batches.join("|") == vec![text; 500].join("|"));
}

#[test]
fn insert_drops_and_counts_what_a_datagram_grows_by_beyond_a_bound() {
    let text = "x".repeat(1000);
    let mut channel =
        session(&format!(r#"["line", {{ type = "insert", text = "{text}" }}, "echo"]"#));
    channel.feed(&[b'\n'; 65_507]);
    let sent = channel.take_writes().len();
    assert!((2000..2200).contains(&sent), "{sent}");
    assert_eq!(channel.counters().get(Dropped::QueueFull), 65_507 - sent as u64);
    channel.feed(b"next");
    assert_eq!(channel.take_writes().len(), 1);
}

#[test]
fn the_first_read_is_capped_for_all_inserts_together() {
    let insert = format!(r#"{{ type = "insert", text = "{}" }}"#, "x".repeat(1000));
    let mut channel = stream(&format!(
        r#"[{{ type = "proxy_protocol", trusted = "192.0.2.1" }}, "line", {}, "echo"]"#,
        [&*insert; 4].join(", ")
    ));
    channel.set_stalled(true);
    channel.feed(&[&b"PROXY UNKNOWN\r\n"[..], &[b'\n'; 16_000]].concat());
    assert!(channel.channel().unwrap().held() < 3 << 20);
}
