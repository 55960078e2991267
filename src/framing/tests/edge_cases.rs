//! What each framer does in the cases that its protocol leaves open.

use super::*;

/// Checks the frames of `input`, and its fault as `OFFSET: the start of the reason`.
#[track_caller]
fn assert_decodes(text: &str, input: &[u8], payloads: &[&str], fault: Option<&str>) {
    let outcome = decode_every_way(&*framer(text), input);
    assert_eq!(
        Vec::from_iter(outcome.payloads.iter().map(|p| String::from_utf8_lossy(p))),
        payloads
    );
    let found =
        outcome.faults.first().map(|(_, fault)| format!("{}: {}", fault.offset, fault.kind));
    match (found, fault) {
        (Some(found), Some(fault)) => assert!(found.starts_with(fault), "{found}"),
        (found, fault) => assert_eq!(found.as_deref(), fault),
    }
}

#[test]
fn syslog_tells_the_framings_apart_at_each_message() {
    assert_decodes(
        "syslog",
        b"5 <1>a\n<2>b\r\n4 <3>c<4>d\n",
        &["<1>a\n", "<2>b", "<3>c", "<4>d"],
        None,
    );
}

#[test]
fn syslog_drops_blank_lines() {
    assert_decodes("syslog", b"\n4 <1>a\r\n4 <2>b\n\n", &["<1>a", "<2>b"], None);
}

#[test]
fn syslog_reads_digits_without_a_space_as_a_line() {
    assert_decodes(
        "syslog",
        b"2031-01-02 up\n007: x\n42\n",
        &["2031-01-02 up", "007: x", "42"],
        None,
    );
}

#[test]
fn syslog_refuses_impossible_counts() {
    assert_decodes("syslog", b"1 a0 1 b", &["a"], Some("3: the octet count begins with a zero"));
    assert_decodes("syslog", &[b'9'; 20], &[], Some("0: the octet count has too many digits"));
    assert_decodes("syslog", b"9999999999999999999 x", &[], Some("0: the frame is longer"));
}

#[test]
fn mllp_allows_only_padding_between_blocks() {
    assert_decodes("mllp", b"\r\n\x0bA\r\x1c\r\n\x0bB\x1c\r\r\n", &["A\r", "B"], None);
    assert_decodes("mllp", b"\x0bA\x1c\rMSH|\x0bB\x1c\r", &["A"], Some("4: stray bytes"));
}

#[test]
fn mllp_ends_a_block_only_at_the_pair() {
    assert_decodes("mllp", b"\x0bA\x1cB\x0bC\x1c\x1c\r", &["A\x1cB\x0bC\x1c"], None);
    assert_decodes("mllp", b"\x0bA\x1c", &[], Some("0: the input ended"));
}

#[test]
fn a_start_marker_is_required_and_is_no_part_of_a_delimiter() {
    let quoted = "delimiter start = '|', delimiters = '|'";
    assert_decodes(quoted, b"|a|\r\n||x|b|", &["a", ""], Some("7: stray bytes"));
    assert_decodes("delimiter start = 'ab', delimiters = 'bc'", b"abcbc", &["c"], None);
    assert_decodes("delimiter start = \"\\n\", delimiters = ';'", b"\r\na;\nb;", &["a", "b"], None);
}

#[test]
fn an_unfinished_frame_is_passed_on_only_with_flush_partial() {
    assert_decodes("line", b"a\nb", &["a"], Some("2: the input ended"));
    assert_decodes("line flush_partial = true", b"a\nb\r", &["a", "b\r"], None);
    assert_decodes(
        "line flush_partial = true, max_frame = 1",
        b"b\r",
        &[],
        Some("0: the frame is longer"),
    );
    let marked = "delimiter start = '<<', delimiters = '>>', flush_partial = true";
    assert_decodes(marked, b"<<a>><<b>", &["a", "b>"], None);
    assert_decodes(marked, b"<<a>><", &["a"], Some("5: the input ended"));
}

#[test]
fn an_inherited_framer_keeps_the_bytes_that_came() {
    let cases: [(_, &[u8], &[u8]); 6] = [
        ("line", b"a\r\nb\n", b"a\r\nb\n"),
        ("line flush_partial = true", b"a\r\nb", b"a\r\nb\n"),
        ("varint", b"\x81\x00a", b"\x81\x00a"),
        ("syslog", b"1 a\nb\n", b"1 ab\n"),
        ("length_field offset = 1, width = 1, strip = 2", b"T\x01a", b"T\x01a"),
        ("json", b"{}[1]\n {}\r\n[]\n\n", b"{}\n[1]\n{}\n[]\n"),
    ];
    for (text, input, output) in cases {
        assert_eq!(decode_every_way(&*framer(text), input).inherited, output, "{text}");
    }
}

#[test]
fn encoders_write_their_protocols() {
    let cases: [(_, &[u8], &[u8]); 9] = [
        ("line ending = 'crlf'", b"a\r", b"a\r\r\n"),
        ("delimiter start = '<', delimiters = ['>', ';']", b"a", b"<a>"),
        ("length_field width = 3", b"ab", b"\0\0\x02ab"),
        ("length_field width = 2, byte_order = 'little', adjustment = -2", b"a", b"\x03\0a"),
        ("length_field offset = 1, width = 1", b"T\x01a", b"T\x01a"),
        ("json", b"{\n}", b"{\n}\n"),
        ("syslog", b"<1>a\nb c d", b"10 <1>a\nb c d"),
        ("syslog output = 'line'", b"12:00 a", b"12:00 a\n"),
        ("mllp", b"A\r", b"\x0bA\r\x1c\r"),
    ];
    for (text, payload, wire) in cases {
        assert_eq!(encode(&*framer(text), payload).as_deref(), Some(wire), "{text}");
    }
}

#[test]
fn encoders_refuse_what_would_not_be_read_back() {
    let cases: [(_, &[u8]); 17] = [
        ("line", b"a\nb"),
        ("line", b"a\r"),
        ("delimiter delimiters = [';', ',']", b"a,b"),
        ("delimiter delimiters = '=='", b"a="),
        ("delimiter delimiters = ['!', '?!']", b"a?"),
        ("fixed_length length = 2", b"abc"),
        ("length_field width = 1", &[0; 256]),
        ("length_field adjustment = 2", b"a"),
        ("length_field width = 1, strip = 0", b"\x02a"),
        ("json", b"{}{}"),
        ("json", b"{}\n"),
        ("json", b"{\"}"),
        ("json", b"17"),
        ("syslog", b""),
        ("syslog output = 'line'", b"12 monkeys"),
        ("syslog output = 'line'", b"\ra"),
        ("mllp", b"A\x1c\rB"),
    ];
    for (text, payload) in cases {
        assert_eq!(encode(&*framer(text), payload), None, "{text}: {}", payload.escape_ascii());
    }
}

#[test]
fn some_layouts_cannot_be_rebuilt() {
    for text in [
        "length_field width = 2, strip = 1",
        "length_field offset = 1, width = 2, strip = 3",
        "delimiter delimiters = ['ab', 'a']",
    ] {
        assert!(framer(text).cannot_write().is_some(), "{text}");
        assert_eq!(encode(&*framer(text), b"x"), None);
    }
    for text in ["length_field", "length_field offset = 2"] {
        assert_eq!(framer(text).cannot_write(), None);
    }
}
