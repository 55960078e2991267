//! The options for what real senders send: padding, stray bytes, other delimiters and newlines.

use super::*;

fn shown(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

/// The payloads and faults of `input` in order, however it is split. A fault is `!OFFSET`.
#[track_caller]
fn read(text: &str, input: &[u8]) -> String {
    let outcome = decode_every_way(&*framer(text), input);
    let mut items = Vec::from_iter(outcome.payloads.iter().map(|payload| shown(payload)));
    for (before, fault) in outcome.faults.iter().rev() {
        items.insert(*before, format!("!{}", fault.offset));
    }
    items.join("|")
}

#[track_caller]
fn inherited(text: &str, input: &[u8]) -> String {
    shown(&decode_every_way(&*framer(text), input).inherited)
}

#[track_caller]
fn assert_writes(text: &str, cases: &[(&str, Option<&str>)]) {
    for (payload, wire) in cases {
        let written = encode(&*framer(text), payload.as_bytes());
        assert_eq!(written.as_deref().map(shown), wire.map(|wire| shown(wire.as_bytes())));
    }
}

const LF_OR_NUL: &str = r#"syslog delimiters = ["\n", "\u0000"]"#;

#[test]
fn syslog_ends_a_message_without_a_count_at_any_of_its_delimiters() {
    assert_eq!(read(LF_OR_NUL, b"<1>a\0<2>b\r\n6 <3>\0\nc<4>d\n\0"), r"<1>a|<2>b|<3>\x00\nc|<4>d");
    assert_eq!(read(r#"syslog delimiters = "\u0000""#, b"<1>a\nb\0<2>c\0"), r"<1>a\nb|<2>c");
    assert_eq!(read("syslog delimiters = 'END'", b"<1>aENDEND4 <2>bEND12END"), "<1>a|<2>b|12");
    assert_eq!(read("syslog", b"<1>a\0b\n"), r"<1>a\x00b");
}

#[test]
fn syslog_padding_is_not_part_of_the_next_message() {
    let padded = b"4 <1>a\0 \t4 <2>b  <3>c\n\0 \r\n \0<4>d\n  ";
    assert_eq!(read("syslog", padded), "<1>a|<2>b|<3>c|<4>d");
    assert_eq!(inherited("syslog", padded), r"4 <1>a4 <2>b<3>c\n<4>d\n");
}

#[test]
fn syslog_keeps_the_indentation_of_a_line() {
    let trace = b"\tat main\n  12 more\n <tag>\n 0 <1>\n";
    assert_eq!(read("syslog", trace), r"\tat main|  12 more| <tag>| 0 <1>");
}

#[test]
fn syslog_flushes_no_message_that_is_known_to_be_incomplete() {
    let flushing = "syslog flush_partial = true";
    assert_eq!(read(flushing, b"<1>a\n<14>done"), "<1>a|<14>done");
    assert_eq!(read(flushing, b"<1>a\n9 <14>cu"), "<1>a|!5");
    assert_eq!(read(flushing, b"<1>a\n12"), "<1>a|!5");
    assert_eq!(read(flushing, b"<1>a\n\0 "), "<1>a");
    assert_eq!(read("syslog", b"<14>done"), "!0");
}

#[test]
fn an_inherited_syslog_writes_only_what_any_server_reads() {
    let mixed = b"<1>a\r\n<2>b\0<3>c\n6 <4>d\ne";
    assert_eq!(inherited(LF_OR_NUL, mixed), r"<1>a\r\n4 <2>b<3>c\n6 <4>d\ne");
    let lines = format!("{LF_OR_NUL}, output = 'line', on_newline = 'escape'");
    assert_eq!(inherited(&lines, mixed), r"<1>a\r\n<2>b\n<3>c\n<4>d#012e\n");
    assert_eq!(inherited(r#"syslog delimiters = "\r\n""#, b"<1>a\nb\r\n"), r"6 <1>a\nb");
    assert_eq!(inherited("syslog flush_partial = true, output = 'line'", b"<1>a"), r"<1>a\n");
}

#[test]
fn a_datagram_loses_its_delimiter_but_not_its_newline() {
    for (text, datagram, payload) in [
        (LF_OR_NUL, "<1>a\0b\0", "<1>a\0b"),
        (LF_OR_NUL, "<1>a\r\n", "<1>a\r\n"),
        ("syslog", "<1>a\0", "<1>a\0"),
        ("json compact = true", " { \"a\" : 1 }\n", "{\"a\":1}"),
        ("json compact = true", "not , json", "not , json"),
        ("json", "{ }\n", "{ }\n"),
    ] {
        let mut scratch = Vec::new();
        let found = framer(text).datagram_payload(datagram.as_bytes(), &mut scratch);
        assert_eq!(found, payload.as_bytes());
    }
}

#[test]
fn a_final_newline_is_the_ending_of_a_syslog_line() {
    assert_writes(
        "syslog output = 'line', max_frame = 6",
        &[
            ("<13>hi\n", Some("<13>hi\n")),
            ("<13>hi\r\n", Some("<13>hi\n")),
            ("<13>hi!\n", None),
            ("<1>\n\n", None),
            ("<1>\na", None),
            ("\n", None),
            ("\0<1>", None),
            (" 1 <1>", None),
        ],
    );
    assert_writes("syslog", &[("<13>hi\n", Some("7 <13>hi\n"))]);
}

#[test]
fn on_newline_replaces_what_would_end_the_line() {
    assert_writes(
        "line on_newline = 'escape', max_frame = 12",
        &[
            ("a\n\tb\n", Some("a#012\tb#012\n")),
            ("a\r\nb\r", Some("a\r#012b#015\n")),
            ("\n\n\n", Some("#012#012#012\n")),
            ("\n\n\na", None),
        ],
    );
    assert_writes("line on_newline = 'space', ending = 'crlf'", &[("a\nb\r", Some("a b\r\r\n"))]);
    assert_writes(
        "syslog output = 'line', on_newline = 'space'",
        &[("<1>a\nb\n\n", Some("<1>a b \n")), ("12\nmonkeys", None), ("\n\n", None)],
    );
}

#[test]
fn mllp_drops_nul_and_blanks_between_blocks() {
    assert_eq!(read("mllp", b" \x0bA\x1c\r\0\t \r\n\x0b \0\x1c\r\0"), r"A| \x00");
}

#[test]
fn skipping_resumes_at_the_next_frame_and_reports_each_run_once() {
    let mllp = b"\x0bA\x1c\rMSH| x\x1c\r\n\x0bB\x1c\r?\x0bC\x1c\rtail";
    assert_eq!(read("mllp on_corrupt = 'skip'", mllp), "A|!4|B|!17|C|!22");
    assert_eq!(read("json on_corrupt = 'skip'", b"[1],\n17 null}{}x\n[2]"), "[1]|!3|{}|!15|[2]");
    let marked = "delimiter start = 'aab', delimiters = ';', on_corrupt = 'skip'";
    assert_eq!(read(marked, b"aaaab1;\na;axaab2;?aa"), "!0|1|!8|2|!17|!18");
    assert_eq!(inherited(marked, b"aaaab1;\na;axaab2;"), "aab1;aab2;");
}

#[test]
fn stray_bytes_are_neither_held_nor_limited_by_max_frame() {
    let (codec, mut decoder) = (framer("mllp on_corrupt = 'skip', max_frame = 9"), Decoder::at(0));
    let mut faults = 0;
    for mut read in [&[b'x'; 5000][..]; 3] {
        while let Some(decoded) = codec.decode(&mut decoder, &mut read, &mut Batch::new(1)) {
            faults += usize::from(decoded.is_err());
        }
        assert_eq!((faults, decoder.held_bytes(), decoder.is_inside_frame()), (1, 0, false));
    }
}

#[test]
fn lengths_are_read_and_written_as_digits() {
    let ascii = "length_field encoding = 'ascii'";
    assert_eq!(read(ascii, b"0005hello0000000x"), "hello||!13");
    assert_eq!(read(ascii, b" 005hello"), "!0");
    let bcd = "length_field encoding = 'bcd', width = 2";
    assert_eq!(read(bcd, b"\x00\x12hello, world\x00\x0a"), "hello, world|!14");
    assert_eq!(read(bcd, b"\xa0"), "!0");
    assert_writes(ascii, &[("hello", Some("0005hello"))]);
    assert_writes(bcd, &[("hello, world", Some("\0\x12hello, world"))]);
    assert_writes(
        "length_field encoding = 'ascii', width = 1, adjustment = -1",
        &[("12345678", Some("912345678")), ("123456789", None)],
    );
    let header = "length_field encoding = 'ascii', offset = 1, width = 2";
    assert_writes(header, &[("T01a", Some("T01a")), ("T02a", None), ("Tx1a", None)]);
    assert_eq!(read("length_field encoding = 'ascii', width = 18", &[b'9'; 18]), "!0");
}

#[test]
fn compact_json_is_one_line_with_its_strings_untouched() {
    let compact = "json compact = true";
    assert_eq!(inherited(compact, b"{\n  \"a\": 1\n}[ ]\n"), shown(b"{\"a\":1}\n[]\n"));
    assert_eq!(read(compact, b"[ 1,\r\n\t2 ]\n"), "[1,2]");
    assert_writes(
        compact,
        &[
            (r#" [ "a \" b" , "\\" , " " ] "#, Some("[\"a \\\" b\",\"\\\\\",\" \"]\n")),
            ("[1 \n 2, tr ue]", Some("[1 2,tr ue]\n")),
            ("[\"a\nb\"]", None),
            ("[] []", None),
            (" ", None),
        ],
    );
    assert_writes(
        "json compact = true, max_frame = 3",
        &[("[ 1 ]", Some("[1]\n")), ("[12]", None)],
    );
}

#[test]
fn options_that_contradict_each_other_are_refused() {
    for (text, complaint) in [
        ("syslog on_newline = 'escape'", "`on_newline` needs `output"),
        ("syslog delimiters = []", "1 to 16"),
        ("syslog delimiters = ' '", "other than digits"),
        ("delimiter delimiters = ';', on_corrupt = 'skip'", "`on_corrupt` needs `start`"),
        ("length_field encoding = 'ascii', byte_order = 'little'", "`byte_order` needs"),
        ("length_field encoding = 'ascii', width = 19", "1 to 18"),
        ("length_field encoding = 'bcd', width = 0", "1 to 9"),
        ("length_field encoding = 'ascii', width = 1, adjustment = -10", "too short"),
    ] {
        let error = try_build(entry(text)).err().unwrap_or_else(|| panic!("{text} was accepted"));
        assert!(error.contains(complaint), "{text}: {error}");
    }
}
