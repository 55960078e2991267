//! Seeded random tests. Small alphabets make markers, and near misses of them, common.

use fastrand::Rng;

use super::*;

/// Each framer with the bytes that mean something to it.
const FRAMERS: [(&str, &[u8]); 24] = [
    ("line", b"aaab\r\n"),
    ("line ending = 'crlf', flush_partial = true", b"aaab\r\n"),
    ("delimiter delimiters = ['aab', 'ba', 'bbbb']", b"abc"),
    ("delimiter delimiters = ['a', 'b', 'c', 'xd']", b"abcdxxxxxxxx"),
    ("delimiter start = 'ab', delimiters = ['bab', 'cc'], flush_partial = true", b"aabbc\n"),
    ("delimiter delimiters = ['aab', 'cd']", b"aabcd"),
    ("fixed_length length = 5", b"ab"),
    ("length_field width = 1", b"\0\x01\x02\x09\xc8"),
    ("length_field width = 3, byte_order = 'little', adjustment = -1", b"\0\0\0\x01\x09"),
    ("length_field width = 8", b"\0\0\0\0\0\0\0\0\x03\xff"),
    ("length_field offset = 1, width = 1, adjustment = 1", b"\0\x01\x02\x09"),
    ("dns", b"\0\0\x01\x03"),
    ("varint", b"\0\x01\x09\x80\x81\xff"),
    ("json", b"{}[]\"\\ \na"),
    ("syslog", b"0112 <a\r\n"),
    ("syslog output = 'line'", b"0112aaaa\r"),
    ("mllp", b"\x0b\x1c\r\naa"),
    ("length_field width = 2", b"\0\0\x01\x03"),
    ("length_field encoding = 'ascii', width = 3", b"00001a"),
    ("length_field encoding = 'bcd', width = 2, adjustment = -2", b"\0\0\x03\x10\x1a"),
    ("mllp on_corrupt = 'skip'", b"\x0b\x1c\r\0 aa"),
    ("json on_corrupt = 'skip'", b"{}[]\"\\ \na,"),
    ("delimiter start = 'aab', delimiters = 'ba', on_corrupt = 'skip'", b"aaabc\n"),
    (
        r#"syslog delimiters = ["\n", "\u0000", "ab", " b"], flush_partial = true"#,
        b"12  <<ab\0\r\n",
    ),
];

/// Those that may change a payload when they write it.
const CHANGING: [(&str, &[u8]); 6] = [
    ("syslog output = 'line'", b"012  \t<<a\0\r\n"),
    ("syslog output = 'line', on_newline = 'escape'", b"012  <<a\0\r\n"),
    ("syslog output = 'line', on_newline = 'space'", b"012  <<a\0\r\n"),
    ("line on_newline = 'escape'", b"aa\r\n"),
    ("line on_newline = 'space', ending = 'crlf'", b"aa\r\n"),
    ("json compact = true, on_corrupt = 'skip'", b"{}[]\"\\  \na,"),
];

fn random_bytes(rng: &mut Rng, alphabet: &[u8], longest: usize) -> Vec<u8> {
    (0..rng.usize(..=longest)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
}

/// Random bytes, or a run so long that only its ends are kept when it is skipped. Some are in
/// brackets, and some contain their own length.
fn random_payload(rng: &mut Rng, alphabet: &[u8]) -> Vec<u8> {
    let mut body = random_bytes(rng, alphabet, 6);
    if rng.u8(..4) == 0 {
        body.resize(rng.usize(..250), b'z');
        body.extend(random_bytes(rng, alphabet, 3));
    }
    match rng.u8(..3) {
        0 => [b"[", &body[..], b"]"].concat(),
        1 => [&[b'[', body.len() as u8], &body[..], b"]"].concat(),
        _ => body,
    }
}

fn random_reads<'a>(rng: &mut Rng, mut input: &'a [u8]) -> Vec<&'a [u8]> {
    let longest = rng.choice([1, 4, 70, 300]).unwrap();
    let read = || input.split_off(..rng.usize(1..=longest).min(input.len()));
    std::iter::from_fn(read).take_while(|read| !read.is_empty()).collect()
}

#[test]
fn the_split_does_not_matter() {
    let mut rng = Rng::with_seed(1);
    for (text, alphabet) in FRAMERS.into_iter().chain(CHANGING) {
        let writer = framer(text);
        let mut frames = 0;
        for _ in 0..400 {
            let mut input = Vec::new();
            for _ in 0..8 {
                input.extend(match rng.u8(..6) {
                    0 => random_bytes(&mut rng, alphabet, 8),
                    _ => encode(&*writer, &random_payload(&mut rng, alphabet)).unwrap_or_default(),
                });
            }
            let mut entry = entry(text);
            entry["max_frame"] = rng.choice([5, 7, 150, 1000]).unwrap().into();
            entry["on_oversize"] = rng.choice(["close", "skip", "skip"]).unwrap().into();
            let codec = try_build(entry.clone()).unwrap();
            let whole = decode(&*codec, [&input[..]]);
            let split = decode(&*codec, random_reads(&mut rng, &input));
            assert_eq!(split, whole, "{entry}: {}", input.escape_ascii());
            frames += whole.payloads.len();
        }
        assert!(frames > 100, "{text} decoded only {frames} frames");
    }
}

/// Encodes the payloads that fit, checks that they are read back, and returns those.
fn round_trip(rng: &mut Rng, text: &str, mut payloads: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let (codec, mut wire) = (framer(text), Vec::new());
    // What a syslog line does with these is tested with the framers that change payloads.
    if text.contains("output = 'line'") {
        payloads.retain(|payload| !payload.ends_with(b"\n") && !payload.starts_with(b" "));
    }
    payloads.retain(|payload| codec.encode(payload, &mut wire).is_ok());
    let outcome = decode(&*codec, random_reads(rng, &wire));
    assert_eq!(outcome, Outcome { payloads, faults: vec![], inherited: wire }, "{text}");
    outcome.payloads
}

#[test]
fn what_is_encoded_is_read_back() {
    let mut rng = Rng::with_seed(2);
    for (text, alphabet) in FRAMERS {
        let payloads = (0..2000).map(|_| random_payload(&mut rng, alphabet)).collect();
        assert!(round_trip(&mut rng, text, payloads).len() > 100, "{text}");
    }
}

#[test]
fn a_changed_payload_is_read_back_as_one_frame_and_is_not_changed_again() {
    let mut rng = Rng::with_seed(5);
    for (text, alphabet) in CHANGING {
        let (codec, mut wire, mut written) = (framer(text), Vec::new(), Vec::new());
        for _ in 0..5000 {
            if let Ok(span) = codec.encode(&random_payload(&mut rng, alphabet), &mut wire) {
                written.push(wire[span.payload()].to_vec());
            }
        }
        let outcome = decode(&*codec, random_reads(&mut rng, &wire));
        assert!(written.len() > 500 && outcome.faults.is_empty(), "{text}");
        assert!(outcome.payloads == written, "{text}");
        assert!(round_trip(&mut rng, text, written).len() > 500, "{text}");
    }
}

#[test]
fn compact_json_agrees_with_a_json_library() {
    fn value(rng: &mut Rng, depth: u8) -> Value {
        let text = |rng: &mut Rng| String::from_utf8(random_bytes(rng, b"a \"\\\n[}", 5)).unwrap();
        match rng.u8(..if depth == 0 { 2 } else { 4 }) {
            0 => rng.i32(..).into(),
            1 => text(rng).into(),
            2 => (0..rng.u8(..4)).map(|_| value(rng, depth - 1)).collect(),
            _ => (0..rng.u8(..4)).map(|_| (text(rng), value(rng, depth - 1))).collect(),
        }
    }
    let (mut rng, codec) = (Rng::with_seed(6), framer("json compact = true"));
    for _ in 0..500 {
        let value = Value::from(vec![value(&mut rng, 4)]);
        let outcome = decode(&*codec, random_reads(&mut rng, format!("{value:#}").as_bytes()));
        assert_eq!(outcome.inherited, format!("{value}\n").as_bytes());
    }
}

#[test]
fn no_payload_of_a_shape_that_is_said_to_be_refused_can_be_written() {
    let (mut rng, mut refused) = (Rng::with_seed(7), 0);
    for (text, alphabet) in FRAMERS.into_iter().chain(CHANGING) {
        let codec = framer(text);
        for _ in 0..2000 {
            let [start, middle, end] = [(); 3].map(|()| random_bytes(&mut rng, alphabet, 4));
            let unknown = Shape::unknown(rng.usize(..=middle.len())..=middle.len());
            let shape = Shape::literal(&start).then(&unknown).then(&Shape::literal(&end));
            if let Some(reason) = codec.refuses_all(&shape) {
                let payload = [start, middle, end].concat();
                assert_eq!(encode(&*codec, &payload), None, "{text}: {reason}, {shape:?}");
                refused += 1;
            }
        }
    }
    assert!(refused > 5000);
}

#[test]
fn conversion_between_any_two_framers_keeps_the_payloads() {
    let mut rng = Rng::with_seed(3);
    let fits_all = b"[\x02zz]".to_vec();
    for (from, from_alphabet) in FRAMERS {
        for (to, to_alphabet) in FRAMERS {
            let alphabet = [from_alphabet, to_alphabet].concat();
            let mut payloads = Vec::from_iter((0..40).map(|_| random_payload(&mut rng, &alphabet)));
            payloads.push(fits_all.clone());
            let read = round_trip(&mut rng, from, payloads);
            assert_eq!(round_trip(&mut rng, to, read).last(), Some(&fits_all), "{from} to {to}");
        }
    }
}

/// The length of the array that `input` begins with, found a byte at a time.
fn array_len(input: &[u8]) -> Option<usize> {
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    let last = input.iter().position(|byte| {
        match (byte, in_string) {
            _ if escaped => escaped = false,
            (b'\\', true) => escaped = true,
            (b'"', _) => in_string = !in_string,
            (b'[', false) => depth += 1,
            (b']', false) => depth -= 1,
            _ => {}
        }
        depth == 0
    });
    last.map(|last| last + 1)
}

#[test]
fn json_by_blocks_agrees_with_json_by_bytes() {
    let (mut rng, codec) = (Rng::with_seed(4), framer("json"));
    for _ in 0..5000 {
        let input = [&b"[[[["[..], &random_bytes(&mut rng, b"[]]{}\"\"\\\\aaaa", 300)].concat();
        let outcome = decode(&*codec, random_reads(&mut rng, &input));
        assert_eq!(
            outcome.payloads.first().map(Vec::len),
            array_len(&input),
            "{}",
            input.escape_ascii()
        );
    }
}
