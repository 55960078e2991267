//! Routes for frames, and rings.

use crate::{assert_errors, assert_valid, assert_warning, listener};

const TCP: &str = "'127.0.0.1:80'";

fn with_routes(routes: &str) -> String {
    listener(
        "a",
        TCP,
        &format!("['syslog', {{ type = 'route', per = 'frame', routes = [{routes}] }}]"),
    )
}

fn with_upstream(per: &str, keys: &str) -> String {
    let pipeline = format!(
        "['line', {{ type = 'forward', per = '{per}', to = {}'u' }}]",
        if per == "frame" { "" } else { "§" }
    );
    listener("a", TCP, &pipeline) + &format!("[upstream.u]\nbalance = 'hash'\n{keys}\n")
}

#[test]
fn a_bad_route_is_an_error_at_its_place() {
    for (route, reason) in [
        ("{ facility = §'auht', to = 'a:1' }, { to = 'b:1' }", "did you mean `auth`?"),
        ("{ facility = ['auth', §24], to = 'a:1' }", "from 0 to 23"),
        ("{ severity = §'loud', to = 'a:1' }", "expected `emerg`, `alert`"),
        ("{ severity = §'=<err', to = 'a:1' }", "unknown comparison"),
        ("{ severity = §true, to = 'a:1' }", "expected"),
        ("{ regex = ['a', §'('], to = 'a:1' }", "invalid regular expression"),
        (r"{ regex = §'(?u)\b', to = 'a:1' }", "word boundary"),
        ("{ regex = §'a{1000}{1000}{1000}', to = 'a:1' }", "too large"),
        ("{ prefix = §'', to = 'a:1' }", "cannot be empty"),
        ("{ to = §[] }", "cannot be empty"),
        ("{ to = ['a:1', §'nowhere'] }", "unknown upstream"),
        ("{ to = §'127.0.0.1:80' }", "in a circle"),
        ("§{ prefix = 'a' }", "either `to` or `drop = true`"),
        ("§{ prefix = 'a', drop = false }", "either `to` or `drop = true`"),
        ("{ drop = true, to = §'a:1' }", "has no `to`"),
        ("{ drop = true, continue = §true }", "has no `continue`"),
        ("{ §sni = 'a.b', to = 'a:1' }", "needs `per = \"connection\"`"),
        ("{ pipeline = §'logging', to = 'a:1' }", "takes `filter`, `insert`, `replace` or"),
        ("{ pipeline = { type = 'replace', regex = '(a)', with = §'$3' }, to = 'a:1' }", "group"),
        ("{ name = §'', to = 'a:1' }", "1 to 128 bytes"),
        ("{ name = 'x', prefix = 'a', to = 'a:1' }, { name = §'x', to = 'a:1' }", "`x` too"),
    ] {
        assert_errors(&with_routes(route), reason);
    }
}

#[test]
fn each_per_refuses_the_keys_and_the_place_of_the_other() {
    for (pipeline, reason) in [
        ("{ type = 'route', routes = { §regex = 'a', to = 'a:1' } }", "needs `per = \"frame\"`"),
        ("{ type = 'route', routes = { §drop = true } }", "needs `per = \"frame\"`"),
        ("{ type = 'route', routes = { to = §['a:1', 'b:1'] } }", "needs `per = \"frame\"`"),
        ("['line', { type = §'route', routes = { to = 'a:1' } }]", "or set `per = \"frame\"`"),
        ("{ type = 'route', per = §'frame', routes = { to = 'a:1' } }", "needs frames"),
        ("['line', { type = 'route', per = §'line', routes = { drop = true } }]", "unknown value"),
        (
            "['line', { type = 'route', per = 'frame', §timeout = '1s', routes = { drop = true } }]",
            "needs `per = \"connection\"`",
        ),
    ] {
        assert_errors(&listener("a", TCP, pipeline), reason);
    }
}

#[test]
fn a_route_that_can_never_match_is_a_warning() {
    let routes = "{ name = 'all', to = 'a:1' }, §{ prefix = 'a', to = 'b:1' }";
    assert_warning(&with_routes(routes), "no frame for it gets past route `all`");
}

#[test]
fn check_draws_the_routes_and_each_upstream_once() {
    let routes = "{ name = 'noise', severity = 'DEBUG', drop = true },
      { facility = ['auth', 10], regex = 'a+', to = ['u', 'b:1'], continue = true },
      { pipeline = 'syslog_host', to = 'u' }";
    let tree = assert_valid(&(with_routes(routes) + "[upstream.u]\nservers = 'c:1'"));
    let expected = "\
└─ route each frame
   ├─ noise: if severity DEBUG
   │  └─ drop
   ├─ 2: if facility auth, 10 and regex /a+/, and continue
   │  ├─ to u
   │  └─ to b:1
   ├─ 3: otherwise
   │  ├─ syslog_host
   │  └─ to u
   └─ upstream u (round_robin)
      └─ server c:1
";
    assert!(tree.contains(expected), "{tree}");
}

#[test]
fn ten_thousand_routes_load_and_one_more_is_refused() {
    let routes: String =
        (0..10_000).map(|n| format!("{{ regex = 'app={n} ', to = 'a:1' }},\n")).collect();
    assert!(assert_valid(&with_routes(&routes)).contains("10000: if regex /app=9999 /"));
    assert_errors(&with_routes(&(routes + "§{ drop = true }")), "at most 10000 routes");
}

#[test]
fn a_ring_refuses_what_it_cannot_honour() {
    for (keys, reason) in [
        ("servers = ['a:1', 'b:1']\nreplicas = §3", "more than the number of servers, 2"),
        ("servers = ['a:1', { address = 'b:1', backup = true }]\nreplicas = §2", "not counting"),
        ("servers = 'a:1'\nreplicas = §0", "from 1 to 64"),
        ("servers = 'a:1'\nring = §'carbon'", "did you mean `carbon_ch`?"),
        ("servers = { address = 'a:1', weight = §2 }\nring = 'Carbon-CH'", "no `weight`"),
        ("servers = { address = 'a:1', §instance = 'a' }", "needs a Graphite `ring`"),
        ("servers = 'a:1'\nring = 'fnv1a_ch'\nkey = §'client_ip'", "not the client"),
        (
            "servers = { address = 'a:1', name = 'a', expand = §true }\nring = 'fnv1a_ch'",
            "`expand`",
        ),
        ("servers = 'a:1'\nwhen_full = §'drop'", "did you mean"),
    ] {
        assert_errors(&with_upstream("frame", keys), reason);
    }
    for keys in ["ring = 'carbon_ch'", "replicas = 2"] {
        let keys = format!("servers = ['a:1', 'b:1']\n{keys}");
        assert_errors(&with_upstream("connection", &keys), "needs `per = \"frame\"`");
    }
    let unhashed = with_upstream("frame", "servers = 'a:1'\n§ring = 'carbon_ch'");
    assert_errors(&unhashed.replace("'hash'", "'all'"), "needs `balance = \"hash\"`");
}

#[test]
fn graphites_rings_have_their_own_defaults_and_warn_of_twins() {
    let servers =
        "servers = [{ address = 'a:1', instance = 'x' }, { address = 'b:1', instance = 'x' }]";
    let tree = assert_valid(&with_upstream("frame", &format!("{servers}\nring = 'carbon_ch'")));
    assert!(tree.contains("until \" \", ring carbon_ch, queues for a down server)"), "{tree}");
    let twins = with_upstream("frame", "servers = ['a:1', §'a:2']\nring = 'carbon_ch'");
    assert_warning(&twins, "cannot tell this server from `a:1`");
}
