//! What `check` says about framers that cannot carry their frames, and about their idle options.

use crate::{assert_errors, assert_valid, assert_warning, listener};

const TCP: &str = "'127.0.0.1:80'";
const UDP: &str = "'udp://127.0.0.1:80'";

/// `mark` goes before the value of `to`, and `keys` into the upstream's table.
fn sending(bind: &str, before: &str, mark: &str, keys: &str) -> String {
    let pipeline = format!("[{before}, {{ type = 'forward', to = {mark}'u', per = 'frame' }}]");
    let servers = if keys.contains("servers") { "" } else { "servers = 'a:1'\n" };
    format!("{}[upstream.u]\n{servers}{keys}", listener("a", bind, &pipeline))
}

fn fixed(length: usize) -> String {
    format!("{{ type = 'fixed_length', length = {length} }}")
}

fn inserting(framer: &str, text: &str, at: &str) -> String {
    format!("{framer}, {{ type = 'insert', text = \"{text}\", at = '{at}' }}")
}

fn own(framer: &str) -> String {
    format!("pipeline = {framer}")
}

const SYSLOG_LINES: &str = "{ type = 'syslog', output = 'line' }";

#[test]
fn a_path_that_no_frame_can_pass_is_a_warning() {
    let own_header = "{ type = 'length_field', offset = 1 }";
    for (before, keys, reason) in [
        (fixed(4), own(&fixed(8)), "at most 4 bytes, and the framer writes at least 8"),
        (fixed(300), own("{ type = 'length_field', width = 1 }"), "writes at most 255"),
        (fixed(10), own("{ type = 'line', max_frame = 9 }"), "writes at most 9"),
        (fixed(70_000), "servers = 'udp://a:1'".into(), "a datagram at most 65507"),
        ("{ type = 'line', max_frame = 4 }".into(), own(&fixed(8)), "at most 4 bytes"),
        (inserting(&fixed(4), "{client_port}", "end"), String::new(), "at least 5 bytes"),
        (inserting("'line'", r"\n", "end"), String::new(), "line feed"),
        (inserting("'varint'", r"a\nb", "start"), own("'line'"), "line feed"),
        (inserting("'line'", r"\r", "end"), String::new(), "ends in CR"),
        (inserting("'syslog'", r"a\n", "start"), own(SYSLOG_LINES), "line feed"),
        (inserting("'syslog'", "1 ", "start"), own(SYSLOG_LINES), "like an octet count"),
        (inserting("'json'", "x", "start"), String::new(), "one JSON object"),
        (inserting("'json'", "{}", "end"), String::new(), "one JSON object"),
        (inserting("'mllp'", r"\u001c\r", "end"), String::new(), "end of an MLLP block"),
        (
            inserting("'line'", ";", "start"),
            own("{ type = 'delimiter', delimiters = ';' }"),
            "holds",
        ),
        (inserting(own_header, "x", "end"), String::new(), "own length field"),
    ] {
        let config = sending(TCP, &before, "§", &keys);
        assert_warning(&config, "no frame can pass to `u`: ");
        assert_warning(&config, reason);
    }
    let lines = inserting("'line'", r"\n", "end");
    for last in ["§'echo'", "{ type = 'mirror', to = §'a:1' }, 'discard'"] {
        assert_warning(&listener("a", TCP, &format!("[{lines}, {last}]")), "no frame can pass");
    }
    assert_warning(&sending(UDP, &lines, "§", ""), "no frame can pass");
}

#[test]
fn a_path_that_some_frame_can_pass_is_not() {
    for (before, keys) in [
        (inserting(&fixed(4), "four", "end"), own(&fixed(8))),
        (inserting(&fixed(4), "{client_ip}", "end"), own(&fixed(12))),
        (inserting("{ type = 'line', on_newline = 'escape' }", r"\n", "end"), String::new()),
        (inserting("{ type = 'line', ending = 'crlf' }", r"\r", "end"), String::new()),
        (inserting("'line'", r"\n", "end"), own(SYSLOG_LINES)),
        (inserting("'line'", r"\n", "end"), "servers = 'udp://a:1'".into()),
        (inserting(&inserting("'json'", "[", "start"), "]", "end"), String::new()),
        (inserting("{ type = 'json', compact = true }", " ", "end"), String::new()),
    ] {
        assert_valid(&sending(TCP, &before, "", &keys));
    }
    // A datagram is one frame, whatever its length.
    assert_valid(&sending(UDP, &fixed(4), "", &own(&fixed(8))));
}

#[test]
fn a_framer_that_cannot_write_says_why() {
    let framer = "{ type = §'delimiter', delimiters = ['ab', 'a'] }";
    assert_errors(&sending(TCP, "'line'", "", &own(framer)), "the first of `delimiters`");
    let changed = inserting(&framer.replace('§', ""), "x", "end");
    assert_errors(&sending(TCP, &changed, "§", ""), "the first of `delimiters`");
}

#[test]
fn options_that_contradict_each_other_are_errors() {
    for (framer, reason) in [
        ("'syslog', on_newline = §'space'", "needs `output = \"line\"`"),
        ("'delimiter', delimiters = ';', on_corrupt = §'skip'", "needs `start`"),
        ("'length_field', encoding = 'bcd', byte_order = §'little'", "needs `encoding"),
        ("'length_field', encoding = 'ascii', width = §19", "1 to 18"),
    ] {
        assert_errors(&listener("a", TCP, &format!("[{{ type = {framer} }}, 'echo']")), reason);
    }
}

#[test]
fn options_with_nothing_to_act_on_are_warnings() {
    let escaping = "{ type = 'line', on_newline = §'escape' }";
    let to_udp = format!("servers = 'udp://a:1'\n{}", own(escaping));
    for (bind, before, keys, reason) in [
        (TCP, escaping, own("'line'"), "this framer writes nothing"),
        (TCP, "'varint'", to_udp.clone(), "toward UDP"),
        (UDP, "{ type = 'mllp', on_corrupt = §'skip' }", String::new(), "on UDP"),
        (UDP, "{ type = 'syslog', flush_partial = §true }", String::new(), "on UDP"),
        (TCP, "'line'", own("{ type = 'syslog', delimiters = §';' }"), "replies are dropped"),
    ] {
        assert_warning(&sending(bind, before, "", &keys), reason);
    }
    assert_valid(
        &sending(TCP, "'varint'", "", &(to_udp + "\nmax_datagram = 512")).replace('§', ""),
    );
}

#[test]
fn resend_needs_per_frame() {
    let config = |per| {
        let pipeline = format!("['line', {{ type = 'forward', to = 'u', per = '{per}' }}]");
        format!("{}[upstream.u]\nservers = 'a:1'\n§resend = true", listener("a", TCP, &pipeline))
    };
    assert_valid(&config("frame").replace('§', ""));
    assert_warning(&config("connection"), "`resend` has no effect");
}

#[test]
fn queue_also_bounds_a_mirror_per_connection() {
    let config = |pipeline| {
        format!("{}[upstream.u]\nservers = 'a:1'\n§queue = '1MiB'", listener("a", TCP, pipeline))
    };
    assert_valid(&config("[{ type = 'mirror', to = 'u' }, 'echo']").replace('§', ""));
    assert_warning(&config("{ type = 'forward', to = 'u' }"), "`queue` has no effect");
}
