//! `route` with `per = "request"`.

use super::*;

fn routed(framer: &str, routes: &str) -> String {
    format!(
        "[listener.in]\nbind = '127.0.0.1:0'\npipeline = ['{framer}', {{ type = 'route', per = 'request', routes = [{routes}] }}]\n"
    )
}

#[test]
fn each_request_takes_its_route_and_the_replies_keep_their_order() {
    let (slow, fast) = (Server::tcp(), named("fast"));
    let edit = "{ type = 'replace', regex = '^f', with = 'F' }";
    let routes = |last: &str| {
        routed(
            "line",
            &format!(
                "{{ prefix = 's', to = '{}' }}, {{ prefix = 'f', pipeline = [{edit}], to = '{last}' }}",
                slow.address()
            ),
        )
    };
    let daemon = Daemon::start(&routes(fast.address()));
    let client = daemon.connect("in");
    client.put("f1\ns2\nf3\n");
    client.expect("fast F1\n");
    let link = slow.accept();
    link.expect("s2\n");
    link.put("slow\n");
    client.expect("slow\nfast F3\n");
    assert_eq!(
        Vec::from_iter(daemon.listener("in").routes.iter().map(|route| route.frames)),
        [1, 2]
    );

    let other = named("other");
    daemon.reload(&routes(other.address())).unwrap();
    assert_eq!(ask(&client, "f4"), "other F4");
    wait_until("the unused connection to close", || fast.open() == 0);
    client.put("f5\nunknown\nf6\n");
    assert_eq!(client.rest(), b"other F5\n");
}

#[test]
fn a_dropped_request_gets_the_protocols_refusal() {
    let server = Server::start(super::redis::say_ok);
    let daemon = Daemon::start(&routed(
        "redis",
        &format!("{{ regex = '(?i)flushall', drop = true }}, {{ to = '{}' }}", server.address()),
    ));
    let client = daemon.connect("in");
    client.put("SET a 1\r\nFLUSHALL\r\nPING\r\n");
    client.expect("+OK\r\n-ERR pipewright's config does not let this command through\r\n+PONG\r\n");
}
