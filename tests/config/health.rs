//! `health`, and the other keys for a database's servers.

use crate::*;

fn config(keys: &str) -> String {
    listener("a", "':1'", "{ type = 'forward', to = 'up' }") + "[upstream.up]\n" + keys
}

fn udp(keys: &str) -> String {
    config(&format!("servers = 'udp://h:2'\nhealth = {{ {keys} }}")).replace("':1'", "'udp://:1'")
}

fn health(keys: &str) -> String {
    config(&format!("servers = 'h:2'\nhealth = {{ {keys} }}"))
}

#[test]
fn a_key_that_the_protocol_would_ignore_is_refused() {
    for (keys, reason) in [
        ("§path = '/'", "`path` needs the `protocol` `http`"),
        ("protocol = 'http', §role = 'primary'", "`redis` or `postgres`"),
        ("protocol = 'redis', §send = 'x'", "no `protocol`"),
        ("protocol = 'postgres', §expect = 'x'", "`http`, or none"),
        ("protocol = 'http', method = 'HEAD', §expect = 'x'", "HEAD"),
        ("protocol = 'redis', §user = 'u'", "needs a `password`"),
        ("protocol = 'mysql', user = 'u', §database = 'd'", "`postgres`"),
        ("address = 'h:3', §port = 4", "only a host"),
        ("protocol = §'postgresql', role = 'primary'", "did you mean `postgres`?"),
    ] {
        assert_errors(&health(keys), reason);
    }
    assert_errors(
        &config("servers = 'h:2'\nhealth = §{ protocol = 'mysql' }"),
        "`user` is missing",
    );
    assert_errors(&config("servers = { address = 'h:2', §health_port = 3 }"), "needs `health`");
    assert_errors(&config("servers = 'unix:/s'\nhealth = §{ port = 3 }"), "no host and port");
    assert_errors(&udp("§protocol = 'http'"), "these servers are UDP");
    assert_errors(
        &config("balance = 'first'\nservers = { address = 'h:2', §weight = 3 }"),
        "other than `first`",
    );
}

#[test]
fn a_value_that_could_break_the_request_is_refused() {
    for (keys, reason) in [
        ("path = §'health'", "starts with `/`"),
        ("path = §\"/a HTTP/1.1\\r\\n\"", "`%20`"),
        ("host = §\"a\\nb\"", "no space"),
        ("status = [200, §'6xx']", "from 200 to 599"),
        ("port = §0", "from 1 to 65535"),
        ("address = §':80'", "needs a host"),
    ] {
        assert_errors(&health(&format!("protocol = 'http', {keys}")), reason);
    }
    assert_errors(&health("protocol = 'postgres', user = §\"a\\u0000b\""), "control character");
}

#[test]
fn check_shows_what_is_checked_and_warns_of_what_has_no_effect() {
    let tree = assert_valid(&health("protocol = 'Redis', role = 'PRIMARY', address = '::1'"));
    assert!(
        tree.contains("by redis for the role primary, refuses clients while all are down"),
        "{tree}"
    );
    assert_valid(&udp("protocol = 'http', port = 80"));
    assert_warning(&config("servers = 'h:2'\nfailback = §'never'"), "has no effect");
    for keys in [
        "servers = { address = 'h:2', §max_connections = 1 }",
        "servers = 'h:2'\n§on_remove = 'close'",
    ] {
        let per_frame = config(keys).replace(
            "{ type = 'forward', to = 'up' }",
            "['line', { type = 'forward', to = 'up', per = 'frame' }]",
        );
        assert_warning(&per_frame, "without `per = \"connection\"`");
    }
}

#[test]
fn bytes_from_the_environment_are_never_printed() {
    let routed = "{ type = 'route', routes = [{ prefix = { env = 'S' }, to = 'h:2' }] }";
    let inserted = "['line', { type = 'insert', text = { env = 'S' } }, 'echo']";
    for (pipeline, code) in [(routed, 0), (inserted, 78)] {
        let outcome = check_with(listener("a", "':1'", pipeline), &[("S", "{hunter2}")]);
        let printed = outcome.stdout + &outcome.stderr;
        assert!(
            outcome.code == code
                && printed.contains("{ env = \"S\" }")
                && !printed.contains("hunter2"),
            "{printed}"
        );
    }
    assert_errors(&health("send = §{ env = 'PIPEWRIGHT_UNSET' }"), "is not set");
    assert_errors(&health("send = §{ hex = '00', file = 'f' }"), "bytes are a string");
    assert_errors(&health("send = §{ file = '/dev/zero' }"), "is larger than 1MiB");
}
