//! `per = "request"`, `requests` and passwords.

use crate::*;

/// A listener with this framer, and an upstream `up` with these keys.
fn config(framer: &str, to: &str, keys: &str) -> String {
    let pipeline = format!("[{framer}, {{ type = 'forward', to = {to}, per = 'Request' }}]");
    listener("a", "':1'", &pipeline) + "[upstream.up]\n" + keys
}

fn lines(keys: &str) -> String {
    config("'line'", "'up'", &format!("servers = 'h:2'\n{keys}"))
}

fn redis(keys: &str) -> String {
    config("'redis'", "'up'", &format!("servers = 'h:2'\n{keys}"))
}

#[test]
fn a_protocol_needs_no_more_than_its_framer() {
    for (framer, to) in [
        ("modbus", "h:2"),
        ("modbus", "udp://h:2"),
        ("dns", "udp://h:2"),
        ("mllp", "h:2"),
        ("redis", "h:2"),
    ] {
        let pipeline =
            format!("['{framer}', {{ type = 'forward', to = '{to}', per = 'request' }}]");
        assert!(
            assert_valid(&listener("a", "':1'", &pipeline)).contains("forward each request to")
        );
    }
    let tree = assert_valid(&redis("balance = 'hash'\nring = 'ketama'\nhash_tag = '{}'"));
    assert!(
        tree.contains("hash of redis_key, ring ketama, hash tag {}, queues for a down server"),
        "{tree}"
    );
}

#[test]
fn what_cannot_work_with_requests_is_refused() {
    let to_up = |framer, keys| config(framer, "§'up'", keys);
    for (marked, reason) in [
        (to_up("'line'", "servers = 'udp://h:2'"), "requests need an id"),
        (to_up("'line'", "servers = 'h:2'\nbalance = 'all'"), "needs `per = \"frame\"`"),
        (to_up("'line'", "servers = 'h:2'\nsend_proxy = 'v1'"), "needs `per = \"connection\"`"),
        (
            to_up("'line'", "servers = 'h:2'\nbalance = 'hash'\nkey = 'redis_key'"),
            "need the `redis` framer",
        ),
        (to_up("'dns'", "servers = 'h:2'\npipeline = 'modbus'"), "these requests are `dns`"),
        (to_up("'redis'", "servers = 'udp://h:2'"), "streams only"),
        (lines("§resend = true"), "this upstream takes requests"),
        (lines("§spool = { size = '1GiB', dir = 'x' }"), "this upstream takes requests"),
        (
            lines("pipeline = ['line', { type = 'idle', write = '1s', heartbeat = §'x' }]"),
            "would pass for a client's",
        ),
        (lines("requests.§password = 'x'"), "needs the `redis` framer"),
        (lines("requests.on_failure = §\"two\\nlines\""), "cannot carry this reply"),
        (lines("requests = { id.length = 1, in_flight = §5 }"), "allows 4 requests"),
        (lines("requests.id.length = §0"), "1"),
        (lines("requests.timeout = §'off'"), "cannot be turned off"),
        (redis("requests.§id = { length = 2 }"), "whose replies have no id"),
        (redis("requests.§user = 'u'"), "needs a `password`"),
        (redis("balance = 'hash'\n§hash_tag = '{}'"), "needs `key = \"redis_key\"`"),
        (redis("balance = 'hash'\nring = 'ketama'\nhash_tag = §'{'"), "two ASCII characters"),
        (
            listener("a", "':1'", "[{ type = 'forward', to = 'h:2', per = §'request' }]"),
            "needs frames",
        ),
        (
            listener(
                "a",
                "':1'",
                "['line', { type = 'mirror', to = 'h:2', per = §'request' }, 'echo']",
            ),
            "drops its replies",
        ),
    ] {
        assert_errors(&marked, reason);
    }
    let per_frame = redis("balance = 'hash'\nkey = 'redis_key'")
        .replace("'up', per = 'Request'", "§'up', per = 'frame'");
    assert_errors(&per_frame, "needs `per = \"request\"`");
    assert_warning(&lines("§requests = {}").replace("Request", "frame"), "no effect");
}

#[test]
fn a_route_for_requests_has_one_destination_and_one_login() {
    let routed = |routes| {
        listener(
            "a",
            "':1'",
            &format!("['redis', {{ type = 'route', per = 'request', routes = [{routes}] }}]"),
        )
    };
    assert!(
        assert_valid(&routed("{ regex = 'GET', to = 'h:2' }, { to = 'h:3' }"))
            .contains("route each request")
    );
    assert_errors(&routed("{ to = §['h:2', 'h:3'] }"), "one destination");
    assert_errors(&routed("{ to = 'h:2', continue = §true }"), "one route");
    let upstream = "[upstream.up]\nservers = 'h:2'\nrequests.password = 'x'";
    assert_errors(
        &(routed("{ regex = 'GET', to = 'up' }, { to = §'h:3' }") + upstream),
        "logs in once",
    );
}

#[test]
fn listeners_that_share_connections_need_the_same_framer() {
    let other =
        listener("b", "':3'", "['json', { type = 'forward', to = §'up', per = 'request' }]");
    assert_errors(
        &format!("{}\n{other}", lines("requests.connections = 1")),
        "needs the same framer",
    );
    assert_valid(&format!("{}\n{}", lines(""), other.replace(MARK, "")));
}

#[test]
fn a_password_comes_from_the_environment_or_a_file_and_is_never_printed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "hunter2\r\n").unwrap();
    let password =
        |value: &str| redis(&format!("requests = {{ password = {value}, retries = 1 }}"));
    for value in ["'hunter2'", "{ env = 'SECRET' }", &format!("{{ file = {:?} }}", file.path())] {
        let Outcome { code, stdout, .. } = check_with(password(value), &[("SECRET", "hunter2")]);
        assert!(code == 0 && stdout.contains("logs in") && !stdout.contains("hunter2"), "{value}");
    }
    assert_errors(&password("§{ env = 'NOT_SET_AT_ALL' }"), "`NOT_SET_AT_ALL` is not set");
    assert_errors(&password("§{ file = 'missing' }"), "cannot read `missing`");
    assert_errors(&password("§''"), "empty");
    for value in [
        "'hunter2', timeout = 1",
        "\"a\\\"hunter2\", bad = 1",
        "hunter2",
        "'it's hunter2'",
        "\"hunter2",
        "271828",
    ] {
        let Outcome { code, stderr, .. } = check(password(value));
        assert!(
            code == 78 && !stderr.contains("hunter2") && !stderr.contains("271828"),
            "{stderr}"
        );
    }
    assert!(!check(redis("requests.pasword = 'hunter2'")).stderr.contains("hunter2"));
}
