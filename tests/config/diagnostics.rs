//! The messages and positions of errors in syntax, keys, values and addresses.

use crate::{assert_errors, assert_valid, assert_warning, check, listener};

fn echo_on(name: &str, bind: &str) -> String {
    listener(name, bind, "'echo'")
}

fn forwarder(name: &str, bind: &str, to: &str) -> String {
    listener(name, bind, &format!("{{ type = 'forward', to = {to} }}"))
}

#[test]
fn an_error_shows_its_position_its_line_and_the_near_match() {
    let outcome = check(listener("a", "':80'", r#"["lien", "echo"]"#));
    let expected = r#"error: unknown handler `lien`; did you mean `line`?
 --> test.toml:3:13
  |
3 | pipeline = ["lien", "echo"]
  |             ^^^^^^

test.toml has 1 error
"#;
    assert_eq!(outcome.stderr, expected);
}

#[test]
fn one_run_reports_every_error_and_no_follow_on_error() {
    let config = "
        [runtime]
        §worker_thread = 2
        io_ratio = §101
        [listener.a]
        bind = [':80', §'nowhere', §'127.0.0.1:80']
        §pipline = 'echo'
        socket = { mode = §660, nodelay = §'yes' }
        [listener.b]
        bind = ':81'
        pipeline = [§'lien', { type = 'forward', to = §'pol', per = 'frame' }]
        [upstream.pool]
        servers = [{ §adress = 'a:1' }, { address = 'b:1', weight = §0 }]
        balance = §'hsah'
        key = { §untl = ':' }
    ";
    assert_errors(config, "test.toml has 13 errors");
}

#[test]
fn a_long_list_of_errors_is_truncated() {
    let config: String = (0..5000).map(|n| format!("key{n} = 1\n")).collect();
    assert!(check(config).stderr.ends_with("test.toml has at least 100 errors\n"));
}

#[test]
fn syntax_errors() {
    assert_errors("a = §5s\nb = §line\n", "must be quoted");
    assert_errors("bind = 127.0§.0.1:80\n", "an address goes in quotes");
    assert_errors("keep = \"\\§d\"\n", "single quotes");
    assert_errors("a =§\u{a0}4\n", "no-break space");
    assert_errors("a =§\u{a0}\"line\"\n", "no-break space");
    assert_errors("a = §“line”\n", "curly quote");
    assert_errors("[log]\n[§log]\n", "duplicate key");
    assert_errors("a = { b = 1\n§[c]\nd = 1\ne = 2\n", "inline table");
}

#[test]
fn deep_nesting_is_refused() {
    let deep = format!("{{ {}a = ", "a.".repeat(78)).repeat(76) + "1" + &"}".repeat(76);
    let config = listener("a", "':80'", &format!("{{ type = 'logging', x = {deep} }}"));
    // Loaded here, because a test's thread has a smaller stack than the binary's main thread.
    let error = pipewright::config::Source::Embedded.parse(&config).unwrap_err().to_string();
    assert!(error.contains("nest at most 64 deep"), "{error}");
}

#[test]
fn the_shape_of_the_file() {
    assert_errors("§", "there is no listener");
    assert_errors("§# Nothing yet.\n[listener]\n", "there is no listener");
    assert_errors("[§listeners.a]\nbind = ':80'\n", "did you mean `listener`?");
    assert_errors("[listener]\n§bind = ':80'\npipeline = 'echo'\n", "`[listener.NAME]`");
    assert_errors("[[§listener]]\nbind = ':80'\n", "`[listener.NAME]`");
    assert_errors("§[listener.a]\npipeline = 'echo'\n", "`bind` is missing");
    assert_errors("§[listener.a]\nbind = ':80'\n", "`pipeline` is missing");
    assert_errors(&echo_on("§'a:b'", "':80'"), "a name cannot hold `:`");
    assert_errors(&echo_on("§''", "':80'"), "a name has 1 to");
}

#[test]
fn process_wide_settings() {
    for (settings, reason) in [
        ("format = §2", "reads format 1"),
        ("runtime = §4", "expected a table"),
        ("runtime.worker_threads = §0", "from 1 to 1024"),
        ("runtime.boss_threads = §1025", "from 0 to 1024"),
        ("runtime.worker_threads = §'4'", "a whole number"),
        ("runtime.shutdown_timeout = §8", "with a unit"),
        ("runtime.shutdown_timeout = §'8'", "has no unit"),
        ("runtime.shutdown_timeout = §00:00:08", "a date or time"),
        ("runtime.buffer_limit = §'lots'", "not a size"),
        ("log.level = §'inof'", "did you mean `info`?"),
        ("log.level = §'warn,pipewright=loud'", "invalid log filter"),
        ("log.level = §''", "unknown level"),
        ("log.format = §'xml'", "expected `text` or `json`"),
        ("admin.metrics = §'udp://:9100'", "served on TCP"),
        ("admin.metrics = §'127.0.0.1:80'", "overlaps `:80`"),
        ("admin.control = §'127.0.0.1:9000'", "give its path"),
        ("admin.control = §'unix:@name'", "give its path"),
    ] {
        assert_errors(&format!("{settings}\n{}", echo_on("a", "':80'")), reason);
    }
}

#[test]
fn listener_keys_that_would_be_ignored_or_contradict() {
    for (bind, keys, reason) in [
        ("§[]", "", "cannot be empty"),
        ("§8080", "", "expected an address"),
        ("':80'", "max_connections = §0", "from 1 to"),
        ("':80'", "§session_timeout = '1s'", "needs a `udp://` address"),
        ("'udp://:80'", "§half_close_timeout = '1s'", "needs a stream address"),
        ("'udp://:80'", "socket.§nodelay = false", "needs a TCP address"),
        ("'unix:@a'", "socket.§mode = '0660'", "needs a `unix:/path` address"),
        ("'127.0.0.1:80'", "socket.§v6_only = true", "can be IPv6"),
        ("'local:a'", "socket.§backlog = 5", "needs a TCP or Unix address"),
        ("'unix:/a'", "socket.mode = §'0880'", "not an octal mode"),
        ("':80'", "socket.keepalive = §'500ms'", "from 1s"),
        ("':80'", "socket = { low_water = §9, high_water = 8 }", "above `high_water`"),
    ] {
        assert_errors(&(listener("a", bind, "'discard'") + keys), reason);
    }
}

#[test]
fn upstream_keys_that_would_be_ignored_or_contradict() {
    let sender = listener("a", "':80'", "['line', { type = 'forward', to = 'u', per = 'frame' }]");
    for (servers, keys, reason) in [
        ("§[]", "", "cannot be empty"),
        ("§':80'", "", "needs a host"),
        ("§'a:0'", "", "cannot be 0"),
        ("[§{ name = 'a' }]", "", "`address` is missing"),
        ("['a:1', §'a:1']", "", "listed twice"),
        ("['a:1', §'udp://b:1']", "", "all streams, or all UDP"),
        ("§{ address = 'a:1', backup = true }", "", "every server is a backup"),
        ("{ address = 'a:1', weight = §1001 }", "", "from 1 to 1000"),
        ("{ address = 'a:1', §weight = 2 }", "balance = 'all'", "other than `all`"),
        ("{ address = 'unix:/a', §expand = true }", "", "needs a TCP or UDP address"),
        ("{ address = 'a:1', expand = §true }", "via = 'http://p:1'", "the proxy resolves"),
        ("'a:1'", "§key = 'client_ip'", "needs `balance = \"hash\"`"),
        ("'a:1'", "§unavailable = 'queue'", "needs `balance = \"hash\"`"),
        ("'a:1'", "balance = 'hash'\nkey = §{ regex = 'a+' }", "first group"),
        ("'a:1'", "balance = 'hash'\nkey = §{ until = ':', length = 1 }", "one of `until`"),
        ("'a:1'", "balance = 'hash'\nkey.until = §''", "cannot be empty"),
        ("'a:1'", "queue = §'2GiB'", "to 1GiB"),
        ("'a:1'", "§max_datagram = 1400", "needs UDP servers"),
        ("'udp://a:1'", "§resend = true", "needs a TCP server"),
        ("'unix:/a'", "socket.§ack_timeout = '5s'", "needs a TCP address"),
        ("'udp://a:1'", "max_datagram = §65508", "to 65507B"),
        ("'udp://a:1'", "health = §{ send = 'ping' }", "both `send` and `expect`"),
        ("'udp://a:1'", "§via = 'http://p:1'", "needs TCP servers"),
        ("'a:1'", "via = §'socks5://p:1'", "http://host:port"),
        ("'a:1'", "socket.§backlog = 5", "for listeners only"),
        ("'a:1'", "§pipelin = 'line'", "did you mean `pipeline`?"),
    ] {
        assert_errors(&format!("{sender}[upstream.u]\nservers = {servers}\n{keys}"), reason);
    }
    assert_errors(&format!("{sender}§[upstream.u]\n"), "`servers` is missing");
    let udp = forwarder("a", "'udp://:80'", "'u'") + "[upstream.u]\nservers = 'udp://a:1'\n";
    assert_errors(&(udp + "§send_proxy = 'v2'"), "needs stream servers");
}

#[test]
fn addresses_that_overlap() {
    for (first, second) in [
        ("127.0.0.1:80", "tcp://127.0.0.1:80"),
        (":80", "10.0.0.1:80"),
        ("[::1]:80", ":80"),
        ("0.0.0.0:80", "[::]:80"),
        ("localhost:80", "127.0.0.1:80"),
        ("host.example:80", ":80"),
        ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
        ("udp://:80", "udp://10.0.0.1:80"),
        ("unix:/run/a", "unix:/run//./a"),
        ("local:a", "local:a"),
    ] {
        let config = echo_on("a", &format!("'{first}'")) + &echo_on("b", &format!("§'{second}'"));
        assert_errors(&config, "listener `a`");
    }
    let control = "admin.control = §'/run/a'\n".to_owned() + &echo_on("a", "'unix:/run/a'");
    assert_errors(&control, "already bound by listener `a`");
}

#[test]
fn addresses_that_only_look_alike() {
    assert_valid(&listener(
        "a",
        "[':80', 'udp://:80', ':0', ':0', 'unix:@a', 'local:a']",
        "'discard'",
    ));
    assert_valid(&echo_on("a", "['10.0.0.1:80', '10.0.0.2:80', '[::1]:80', 'host.example:80']"));
    assert_valid(&(echo_on("a", "['0.0.0.0:80', '[::]:80']") + "socket.v6_only = true"));
}

#[test]
fn forwarding_loops() {
    for (bind, to) in [
        (":80", "127.0.0.9:80"),
        (":80", "[::1]:80"),
        ("127.0.0.1:80", "localhost:80"),
        ("127.0.0.1:80", "0.0.0.0:80"),
        ("10.0.0.1:80", "10.0.0.1:80"),
        ("udp://:80", "udp://127.0.0.1:80"),
        ("unix:/run/a", "unix:/run/a"),
        ("local:a", "local:a"),
    ] {
        let config = forwarder("a", &format!("'{bind}'"), &format!("§'{to}'"));
        assert_errors(&config, "circle: listener `a` -> listener `a`");
    }
    let long_way = listener("a", "':80'", "{ type = 'route', routes = { to = 'local:b' } }")
        + &listener("b", "'local:b'", "[{ type = 'mirror', to = 'u' }, 'echo']")
        + "[upstream.u]\nservers = ['other:80', §'127.0.0.1:80']";
    assert_errors(&long_way, "listener `a` -> listener `b` -> upstream `u` -> listener `a`");
    let tunnel = forwarder("a", "':80'", "'u'") + "[upstream.u]\nservers = 'far:1'\n";
    assert_errors(&(tunnel + "via = §'http://localhost:80'"), "circle");
}

#[test]
fn paths_that_are_not_loops() {
    assert_valid(&forwarder("a", "':80'", "'10.0.0.1:80'"));
    assert_valid(&forwarder("a", "'127.0.0.1:80'", "'127.0.0.2:80'"));
    let twice = "[{ type = 'mirror', to = 'local:b' }, { type = 'forward', to = 'local:b' }]";
    assert_valid(&(listener("a", "':80'", twice) + &echo_on("b", "'local:b'")));
}

#[test]
fn a_chain_of_thousands_of_listeners_loads() {
    let link =
        |n| forwarder(&format!("l{n}"), &format!("'local:{n}'"), &format!("'local:{}'", n + 1));
    assert_valid(&((0..5000).map(link).collect::<String>() + &echo_on("end", "'local:5000'")));
}

#[test]
fn targets_that_do_not_exist() {
    let rest = echo_on("b", "'local:inner'") + "[upstream.pool]\nservers = 'a:1'";
    assert_errors(&(forwarder("a", "':80'", "§'pol'") + &rest), "did you mean `pool`?");
    assert_errors(&(forwarder("a", "':80'", "§'db.internal'") + &rest), "needs a port");
    assert_errors(&(forwarder("a", "':80'", "§'local:iner'") + &rest), "did you mean `inner`?");
}

#[test]
fn warnings() {
    assert_warning(&listener("a", "'udp://:7'", "§'echo'"), "reflection");
    assert_valid(&echo_on("a", "['udp://127.0.0.1:7', 'udp://10.0.0.1:7']"));
    assert_warning(&(echo_on("a", "':7'") + "[upstream.§u]\nservers = 'a:1'"), "nothing sends to");
    let upstream = forwarder("a", "':80'", "'u'") + "[upstream.u]\nservers = 'a:1'\n";
    assert_warning(&format!("{upstream}§queue = '1MiB'"), "no effect");
    assert_warning(&format!("{upstream}failback = §'manual'"), "no effect");
    let large = listener("a", "':7'", "[{ type = 'line', max_frame = §'1GiB' }, 'echo']");
    assert_warning(&large, "more than `buffer_limit`");
}

#[test]
fn control_characters_from_the_file_stay_off_the_terminal() {
    let outcome = check(listener("a", "':80'", r#""\u001b[2J\n""#) + "# \u{1b}[2J\n");
    assert!(outcome.code == 78 && !outcome.stderr.contains('\u{1b}'), "{}", outcome.stderr);
    let outcome = check(listener("a", "':80'", r#""\u001b[2J\n""#));
    assert!(outcome.stderr.contains(r"unknown handler `\u{1b}[2J\n`"), "{}", outcome.stderr);

    for control in ['\u{1}', '\u{1b}', '\u{7f}', '\u{80}', '\u{85}', '\u{9b}', '\u{9f}'] {
        let stderr = check(format!("'{control}' = '{control}31m'\n")).stderr;
        assert!(stderr.contains("31m") && !stderr.contains(control), "{stderr:?}");
    }
    assert_errors(&listener("a", "['unix:@\u{9b}', §5]", "'echo'"), "'unix:@\u{fffd}', 5]");
}
