//! Invalid pipelines, and similar ones that are valid.

use crate::{assert_errors, assert_valid, assert_warning, listener};

const TCP: &str = "'127.0.0.1:80'";
const UDP: &str = "'udp://127.0.0.1:80'";
const BOTH: &str = "['127.0.0.1:80', 'udp://127.0.0.1:80']";
/// A framer that can decode but not encode.
const ODD_LAYOUT: &str = "{ type = 'length_field', offset = 2, strip = 6 }";

#[test]
fn entries_and_their_options() {
    for (entry, reason) in [
        ("§5", "a handler is a name"),
        ("§{ to = 'a:1' }", "a table with `type"),
        ("§'mirror'", "write { type = \"mirror\", to = ... }"),
        ("§{ type = 'mirror' }", "`to` is missing"),
        ("{ type = 'mirror', §too = 'a:1' }", "did you mean `to`?"),
        ("{ type = 'logging', §max-bytes = 1 }", "did you mean `max_bytes`?"),
        ("{ type = 'logging', max_bytes = §'65KiB' }", "to 64KiB"),
        ("{ type = 'line', max_frame = §'2GiB' }", "1GiB"),
        ("{ type = 'length_field', width = §5 }", "1, 2, 3, 4 or 8"),
        ("{ type = 'length_field', offset = §-1 }", "a number from 0 to"),
        ("{ type = 'delimiter', delimiters = { hex = §'0' } }", "pairs of hex digits"),
        ("§'idle'", "needs a time"),
        ("§{ type = 'idle', write = '1s' }", "needs a `heartbeat`"),
        ("§{ type = 'idle', heartbeat = 'a' }", "needs `write`"),
        ("{ type = 'idle', read = §30 }", "with a unit"),
        ("{ type = 'idle', write = '1s', heartbeat = §'' }", "sends nothing"),
        ("'line', { type = 'idle', write = '1s', heartbeat = §\"a\\n\" }", "cannot carry"),
        ("§'limit'", "needs `per_ip` or `rate`"),
        ("{ type = 'limit', rate = §0 }", "from 1 to"),
        ("§'throttle'", "needs `read` or `write`"),
        ("§'ip_filter'", "needs `allow` or `deny`"),
        ("{ type = 'ip_filter', allow = §[] }", "cannot be empty"),
        ("{ type = 'ip_filter', deny = [§'10.0.0/8'] }", "not an IP address"),
        ("§'proxy_protocol'", "trusted = ..."),
        ("'line', §'filter'", "needs `keep` or `drop`"),
        ("'line', §{ type = 'filter', keep = 'a', drop = 'b' }", "use two filters"),
        ("'line', { type = 'filter', keep = §'(' }", "invalid regular expression"),
        ("'line', { type = 'insert', text = §'{clientip}' }", "did you mean `client_ip`?"),
    ] {
        assert_errors(&listener("a", TCP, &format!("[{entry}, 'echo']")), reason);
    }
}

#[test]
fn the_order_of_handlers() {
    for (pipeline, reason) in [
        ("[§'line']", "must end in"),
        ("['echo', §'logging']", "never reached"),
        ("['line', §'json', 'echo']", "one framer at most"),
        ("[{ type = §'filter', keep = 'a' }, 'line', 'echo']", "works on frames"),
        ("[{ type = §'insert', text = 'a' }, 'echo']", "works on frames"),
        ("['line', { type = §'proxy_protocol', trusted = '::1' }, 'echo']", "before `line`"),
        ("['line', { type = §'route', routes = { pipeline = 'echo' } }]", "before any framer"),
        (&format!("[{ODD_LAYOUT}, {{ type = 'insert', text = 'a' }}, §'echo']"), "changed frames"),
    ] {
        assert_errors(&listener("a", TCP, pipeline), reason);
    }
    assert_errors("[listener.a]\nbind = ':80'\n§pipeline = []", "must end in");
    assert_valid(&listener("a", TCP, &format!("[{ODD_LAYOUT}, 'echo']")));
    let behind_a_balancer = "['logging', { type = 'proxy_protocol', trusted = ['::1', 'unix'] }, \
                             { type = 'limit', per_ip = 1 }, 'line', 'echo']";
    assert_valid(&listener("a", TCP, behind_a_balancer));
}

#[test]
fn each_transport_is_checked() {
    for (pipeline, reason) in [
        ("[{ type = §'throttle', read = 1 }, 'echo']", "streams only"),
        ("[{ type = §'proxy_protocol', trusted = '::1' }, 'echo']", "streams only"),
        ("{ type = §'route', routes = { to = 'a:1' } }", "streams only"),
        ("{ type = 'forward', to = §'a:1' }", "datagrams would run together"),
        ("{ type = 'forward', to = §'udp://a:1' }", "is UDP, and needs frames"),
        ("[{ type = §'filter', keep = 'a' }, 'echo']", "works on frames"),
        (&format!("[{ODD_LAYOUT}, {{ type = 'forward', to = §'a:1' }}]"), "datagrams need framing"),
    ] {
        assert_errors(&listener("a", BOTH, pipeline), reason);
    }
    let datagrams_are_frames = "[{ type = 'limit', rate = 5 }, { type = 'filter', keep = 'a' }, \
                                { type = 'forward', to = 'udp://a:1', per = 'frame' }]";
    assert_valid(&listener("a", UDP, datagrams_are_frames));
    assert_valid(&listener("a", BOTH, "['length_field', { type = 'forward', to = 'a:1' }]"));
}

#[test]
fn handlers_in_the_wrong_pipeline() {
    let echo = listener("a", BOTH, "'echo'");
    assert_errors(&format!("{echo}accept_pipeline = §'line'"), "`logging`, `ip_filter` or `limit`");
    assert_valid(&format!("{echo}accept_pipeline = ['logging', {{ type = 'limit', rate = 1 }}]"));
}

#[test]
fn routes() {
    for (routes, reason) in [
        ("§[]", "cannot be empty"),
        ("[§'a:1']", "expected a table"),
        ("[§{ sni = 'a' }]", "either `to` or a `pipeline`"),
        ("[§{ to = 'a:1', pipeline = 'echo' }]", "either `to` or a `pipeline`"),
        ("[§{ to = 'a:1' }, { sni = 'a', to = 'b:1' }]", "put the default last"),
        ("[{ §sin = 'a', to = 'a:1' }, { to = 'b:1' }]", "did you mean `sni`?"),
        ("[{ sni = §'a.*.com', to = 'a:1' }]", "not a name"),
        ("[{ sni = §[], to = 'a:1' }]", "cannot be empty"),
        ("[{ prefix = §'', to = 'a:1' }]", "cannot be empty"),
        ("[{ alpn = §'', to = 'a:1' }]", "1 to 255 bytes"),
        ("[{ to = §'nobody' }]", "unknown upstream"),
        ("[{ pipeline = [§'line'] }]", "must end in"),
        ("[{ pipeline = { type = 'route', routes = { pipeline = §'ecko' } } }]", "`echo`?"),
    ] {
        let pipeline = format!("{{ type = 'route', routes = {routes} }}");
        assert_errors(&listener("a", TCP, &pipeline), reason);
    }
}

/// `before` is the handlers in front of `forward`. `mark` is inserted before the value of `to`.
fn forwarding_to(before: &str, per: &str, mark: &str, upstream: &str) -> String {
    let pipeline = format!("[{before} {{ type = 'forward', to = {mark}'u', per = '{per}' }}]");
    format!("{}[upstream.u]\n{upstream}", listener("a", TCP, &pipeline))
}

#[test]
fn upstreams_that_do_not_match_their_listener() {
    let frames = "needs `per = \"frame\"`";
    for (before, per, upstream, reason) in [
        ("", "connection", "pipeline = 'line'", "has a framer, and needs frames"),
        ("'line',", "frame", "pipeline = 'logging'", "frames would run together"),
        ("'line',", "connection", "pipeline = 'logging'", "frames would run together"),
        ("'varint',", "connection", "pipeline = []", "frames would run together"),
        ("'line',", "frame", "send_proxy = 'v1'", "needs `per = \"connection\"`"),
        ("'line',", "connection", "balance = 'all'", frames),
        ("'line',", "connection", "balance = 'hash'\nkey = { length = 4 }", frames),
        ("'line',", "connection", "balance = 'hash'\nunavailable = 'queue'", frames),
    ] {
        assert_errors(
            &forwarding_to(before, per, "§", &format!("servers = 'a:1'\n{upstream}")),
            reason,
        );
    }
    let packing = "servers = 'udp://a:1'\nmax_datagram = 1400\n";
    assert_errors(&forwarding_to("'line',", "connection", "§", packing), frames);
    assert_errors(&forwarding_to("'json',", "frame", "§", packing), "needs the `line` framer");
    assert_valid(&forwarding_to("'line',", "frame", "", packing));
    assert_valid(&forwarding_to("'json',", "frame", "", &format!("{packing}pipeline = 'line'")));
    assert_valid(&forwarding_to(
        "'line',",
        "connection",
        "",
        "servers = 'udp://a:1'\npipeline = []",
    ));
    for handler in ["forward", "mirror"] {
        let pipeline = format!("[{{ type = '{handler}', to = 'a:1', per = §'frame' }}");
        let end = if handler == "mirror" { ", 'echo']" } else { "]" };
        assert_errors(&listener("a", TCP, &(pipeline + end)), "needs frames");
    }
}

#[test]
fn the_pipeline_of_an_upstream() {
    let with = |before, server, pipeline: &str| {
        forwarding_to(
            before,
            "connection",
            "",
            &format!("servers = '{server}'\npipeline = {pipeline}"),
        )
    };
    assert_errors(&with("'line',", "a:1", "§'echo'"), "cannot be in an upstream's `pipeline`");
    assert_errors(&with("'line',", "a:1", "['line', §'json']"), "one framer at most");
    assert_errors(&with("'line',", "a:1", &ODD_LAYOUT.replace("= '", "= §'")), "`strip` is 0");
    assert_errors(
        &with("'line',", "udp://a:1", "{ type = §'throttle', read = 1 }"),
        "streams only",
    );
    assert_warning(&with("'line',", "udp://a:1", "§'varint'"), "without this framing");
    let converting = "servers = 'a:1'\npipeline = 'line'";
    assert_warning(
        &forwarding_to(&format!("{ODD_LAYOUT},"), "connection", "§", converting),
        "replies",
    );
}
