//! Connecting to servers with TLS, and checking them.

use std::io::ErrorKind::ConnectionReset;

use rustls::HandshakeKind;

use super::*;

#[test]
fn a_server_that_cannot_be_verified_gets_no_payload_and_the_next_one_does() {
    let pki = Pki::new();
    for version in [&TLS12, &TLS13] {
        for (identity, needs_certificate, cause) in [
            ("foreign", false, "is not from a trusted issuer"),
            ("misnamed", false, "is not for the name 127.0.0.1"),
            ("expired", false, "its certificate expired at"),
            ("good", true, "it requires a client certificate"),
        ] {
            let bad = Recorder::new(pki.server(identity, needs_certificate, version), true);
            let good = Recorder::new(pki.server("good", false, version), true);
            let servers = format!(
                "servers = ['{}', {{ address = '{}', backup = true }}]",
                bad.server.address(),
                good.server.address()
            );
            let daemon = start(&pki, &pool(&format!("{servers}\n{VERIFIED}")));
            // A refusal that takes the server longer than the wait for it costs the first client.
            wait_until("a client to be served", || {
                let client = daemon.connect("in");
                client.put("payload");
                (&client).read_exact(&mut [0; 7]).is_ok()
            });
            wait_for_error(&daemon, 0, cause);
            assert!(server_status(&daemon, 0).connect_failures > 0 && bad.received().is_empty());
        }
    }
}

#[test]
fn a_server_that_is_plain_or_silent_is_a_failed_connect() {
    let pki = Pki::new();
    for (server, cause) in
        [(named_server('a'), "is not TLS"), (Server::tcp(), "did not answer in time")]
    {
        let keys = format!(
            "servers = '{}'\ntls.ca = '@/ca.pem'\nconnect_timeout = '1s'",
            server.address()
        );
        let daemon = start(&pki, &pool(&keys));
        assert_eq!(daemon.connect("in").drain(), (Vec::new(), Some(ConnectionReset)));
        wait_for_error(&daemon, 0, cause);
    }
}

#[test]
fn the_name_the_roots_and_the_protocols_come_from_the_options() {
    let (pki, server) = (Pki::new(), Server::tcp());
    let port = port_of(server.address());
    for (servers, tls, identity, name) in [
        (format!("'localhost:{port}'"), "true", "good", Some("localhost")),
        (
            format!("{{ address = 'localhost:{port}', expand = true }}"),
            "{}",
            "good",
            Some("localhost"),
        ),
        (
            format!("'127.0.0.1:{port}'"),
            "{ server_name = 'Other.test', alpn = 'x' }",
            "misnamed",
            Some("other.test"),
        ),
        (format!("'127.0.0.1:{port}'"), "{ insecure = true }", "foreign", None),
    ] {
        let config = pool(&format!("servers = {servers}\ntls = {tls}\nconnect_timeout = '1m'"));
        let daemon = Launch::new(&config).env("SSL_CERT_FILE", &pki.path("ca.pem")).start();
        let (client, mut config) = (daemon.connect("in"), pki.server(identity, false, &TLS13));
        config.alpn_protocols = vec![b"x".into()];
        let mut accepted = Tls::server(server.accept(), config);
        client.put("payload");
        accepted.expect("payload");
        let rustls::Connection::Server(session) = &accepted.session else { unreachable!() };
        assert_eq!(
            (session.server_name(), session.alpn_protocol().is_some()),
            (name, tls.contains("alpn"))
        );
    }
}

#[test]
fn it_follows_the_tunnel_and_the_proxy_header() {
    let (pki, proxy) = (Pki::new(), Server::tcp());
    let keys = format!(
        "servers = 'other.test:1'\nvia = 'http://{}'\nsend_proxy = 'v1'\n{VERIFIED}",
        proxy.address()
    );
    let daemon = start(&pki, &pool(&keys));
    let (client, tunnel) = (daemon.connect("in"), proxy.accept());
    client.put("payload");
    tunnel.expect("CONNECT other.test:1 HTTP/1.1\r\nHost: other.test:1\r\n\r\n");
    tunnel.put("HTTP/1.1 200 OK\r\n\r\n");
    tunnel.expect(proxy_v1(&own_address(&client).to_string(), &daemon.address("in")));
    Tls::server(tunnel, pki.server("misnamed", false, &TLS13)).expect("payload");
}

#[test]
fn sessions_with_a_server_resume() {
    let (pki, server) = (Pki::new(), Server::tcp());
    let daemon = start(&pki, &pool(&format!("servers = '{}'\n{VERIFIED}", server.address())));
    let config = Arc::new(pki.server("good", false, &TLS13));
    let resumed = [(); 4].map(|()| {
        let (client, mut accepted) =
            (daemon.connect("in"), Tls::server(server.accept(), config.clone()));
        accepted.put("x");
        client.expect("x");
        accepted.session.handshake_kind() == Some(HandshakeKind::Resumed)
    });
    assert_eq!(resumed, [false, true, true, true]);
}

#[test]
fn requests_and_both_kinds_of_mirror_use_it() {
    let pki = Pki::new();
    let [answering, copies, frames] =
        [true, false, false].map(|echoes| Recorder::new(pki.server("good", true, &TLS13), echoes));
    let tls = "tls = { ca = '@/ca.pem', cert = '@/client.pem' }\nconnect_timeout = '1m'";
    let upstreams = [("pool", &answering), ("copies", &copies), ("frames", &frames)]
        .map(|(name, recorder)| format!("[upstream.{name}]\n{}{tls}\n", recorder.servers()));
    let pipeline = "{ type = 'mirror', to = 'copies' }, 'line', { type = 'mirror', to = 'frames', per = 'frame' }, \
                    { type = 'forward', to = 'pool', per = 'request' }";
    let daemon = start(&pki, &listener(pipeline, &upstreams.concat()));
    daemon.connect("in").round_trip("one\ntwo\n");
    [answering, copies, frames].iter().for_each(|recorder| recorder.expect("one\ntwo\n"));
}

#[test]
fn the_requests_of_a_client_that_ends_without_close_notify_are_answered() {
    let (pki, server) = (Pki::new(), Server::start(echo));
    let forward = format!("{{ type = 'forward', to = '{}', per = 'request' }}", server.address());
    let daemon = start(&pki, &listener(&format!("{TLS}, 'line', {forward}"), ""));
    let mut client = client(&pki, &daemon);
    client.put("one\ntwo\n");
    client.socket.finish();
    assert_eq!(client.drain().0, b"one\ntwo\n");
}

#[test]
fn checks_use_the_upstreams_tls_unless_they_have_their_own() {
    let pki = Pki::new();
    let [good, foreign, strict] = [("good", false), ("foreign", false), ("good", true)]
        .map(|(identity, is_strict)| Recorder::new(pki.server(identity, is_strict, &TLS13), true));
    let plain = Server::start(echo);
    let dialogue = "send = 'ping', expect = 'ping'";
    for (server, own, health, expected) in [
        (good.server.address(), VERIFIED, dialogue.to_owned(), Ok(())),
        (foreign.server.address(), VERIFIED, "rise = 1".into(), Err("trusted issuer")),
        (
            strict.server.address(),
            VERIFIED,
            "rise = 1".into(),
            Err("requires a client certificate"),
        ),
        (plain.address(), VERIFIED, format!("{dialogue}, tls = false"), Ok(())),
        (good.server.address(), "", format!("{dialogue}, tls.ca = '@/ca.pem'"), Ok(())),
    ] {
        let health = format!(
            "health = {{ port = {}, interval = '20ms', timeout = '1m', {health} }}",
            port_of(server)
        );
        let daemon = start(&pki, &pool(&format!("servers = '127.0.0.1:1'\n{own}\n{health}")));
        match expected {
            Ok(()) => wait_for_state(&daemon, 0, ServerState::Up),
            Err(cause) => wait_for_error(&daemon, 0, cause),
        }
    }
}

#[test]
fn a_postgres_check_takes_nothing_from_before_the_handshake() {
    let pki = Pki::new();
    for (answer, cause) in
        [("N", "does not offer TLS"), ("SR", "sent more before its TLS handshake")]
    {
        let server = Server::tcp();
        let health = "health = { protocol = 'postgres', tls.ca = '@/ca.pem', timeout = '1m' }";
        let daemon = start(&pki, &pool(&format!("servers = '{}'\n{health}", server.address())));
        let accepted = server.accept();
        accepted.expect([0, 0, 0, 8, 4, 210, 22, 47]);
        accepted.put(answer);
        assert!(wait_for("a check", || server_status(&daemon, 0).last_check).contains(cause));
        assert_eq!(accepted.rest(), b"");
    }
}
