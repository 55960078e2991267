//! OpenSSL, curl, Python, rsyslog and Redis.

use std::fs::File;

use super::*;
use crate::peers_syslog::Rsyslog;

/// Runs a command whose words are separated by spaces.
#[track_caller]
fn command(pki: &Pki, line: &str) -> String {
    let line = pki.fill(line);
    let words = Vec::from_iter(line.split_whitespace());
    run(words[0], &words[1..])
}

fn serving(pki: &Pki, line: &str, address: &str) -> Program {
    let line = pki.fill(line);
    let words = Vec::from_iter(line.split_whitespace());
    Program::serving(words[0], &words[1..], address)
}

#[test]
#[ignore = "needs openssl"]
fn s_client_works_with_every_kind_of_key_and_resumes() {
    let pki = Pki::new();
    pki.write("input", "hello\n");
    for (make_key, label) in [
        ("genrsa -traditional", "RSA PRIVATE KEY"),
        ("ecparam -genkey -name prime256v1", "EC PRIVATE KEY"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384", "PRIVATE KEY"),
        ("genpkey -algorithm ed25519", "PRIVATE KEY"),
    ] {
        command(&pki, &format!("openssl {make_key} -out @/own.key"));
        assert!(pki.read("own.key").contains(&format!("BEGIN {label}")));
        command(&pki, "openssl req -x509 -key @/own.key -subj /CN=own -out @/own.pem");
        let idle = "{ type = 'idle', all = '300ms' }";
        let daemon = start(
            &pki,
            &listener(
                &format!(
                    "{{ type = 'tls', cert = '@/own.pem', key = '@/own.key' }}, {idle}, 'echo'"
                ),
                "",
            ),
        );
        for version in ["-tls1_2", "-tls1_3"] {
            for (session, expected) in [("-sess_out", "\nNew, "), ("-sess_in", "\nReused, ")] {
                let (address, ca, file) =
                    (daemon.address("in"), pki.path("own.pem"), pki.path("session"));
                let words = [
                    "s_client",
                    "-ign_eof",
                    "-verify_return_error",
                    version,
                    "-CAfile",
                    &ca,
                    session,
                    &file,
                    "-connect",
                    &address,
                ];
                let output =
                    Program::reading(File::open(pki.path("input")).unwrap(), "openssl", &words)
                        .finish();
                assert!(output.contains("hello\n") && output.contains(expected), "{output}");
            }
        }
    }
}

#[test]
#[ignore = "needs curl and openssl"]
fn curl_reaches_s_server_through_two_sessions_and_an_https_check() {
    let pki = Pki::new();
    for version in ["-tls1_2", "-tls1_3"] {
        let port = Port::reserve();
        let at = port.address();
        let line = format!(
            "openssl s_server -www {version} -accept {at} -cert @/good.pem -CAfile @/ca.pem -Verify 1"
        );
        let _server = serving(&pki, &line, &at);
        let keys = "tls = { ca = '@/ca.pem', cert = '@/client.pem' }\nhealth = { protocol = 'http', timeout = '1m' }";
        let config = listener(
            &format!("{MUTUAL}, {}", forward("pool")),
            &format!("[upstream.pool]\nservers = '{at}'\n{keys}"),
        );
        let daemon = start(&pki, &config);
        wait_for_state(&daemon, 0, ServerState::Up);
        let page = command(
            &pki,
            &format!(
                "curl -sS --cacert @/ca.pem --cert @/client.pem https://{}/",
                daemon.address("in")
            ),
        );
        assert!(page.contains("Subject: CN=client"), "{page}");
    }
}

#[test]
#[ignore = "needs python3"]
fn python_sends_bulk_and_closes_in_order() {
    const SCRIPT: &str = "
import os, socket, ssl, sys
context = ssl.create_default_context(cafile=sys.argv[1])
for context.maximum_version in ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3:
    client = context.wrap_socket(socket.create_connection(('127.0.0.1', int(sys.argv[2]))), server_hostname='localhost')
    with client.makefile('rb') as reader:
        for block in (os.urandom(50000) for _ in range(100)):
            client.sendall(block)
            assert reader.read(len(block)) == block
    client.unwrap()
";
    let pki = Pki::new();
    let daemon = start(&pki, &listener(&format!("{TLS}, 'echo'"), ""));
    run("python3", &["-c", SCRIPT, &pki.path("ca.pem"), port_of(&daemon.address("in"))]);
    daemon.wait_for_closed("in", "client_closed", 2);
}

#[test]
#[ignore = "needs rsyslog with its GnuTLS and OpenSSL drivers"]
fn rsyslog_sends_and_receives_with_either_driver() {
    for driver in ["gtls", "ossl"] {
        let pki = Pki::new();
        let files = pki.fill(&format!(
            r#"global(defaultNetstreamDriver="{driver}" defaultNetstreamDriverCAFile="@/ca.pem"
            defaultNetstreamDriverCertFile="@/good.pem" defaultNetstreamDriverKeyFile="@/good.pem")"#
        ));
        let collector = Rsyslog::with_config(|path| {
            format!(
                r#"{files}
            module(load="imtcp" streamDriver.mode="1" streamDriver.authMode="x509/name" permittedPeer="localhost")
            input(type="imtcp" address="127.0.0.1" port="0" listenPortFileName="{path}/port1")
            template(name="plain" type="string" string="%msg%\n")
            if $msg contains "number" then action(type="omfile" file="{path}/messages" template="plain")"#
            )
        });
        let upstream = format!(
            "[upstream.pool]\nservers = '{}'\ntls = {{ ca = '@/ca.pem', cert = '@/client.pem' }}",
            collector.address(1)
        );
        let daemon = start(
            &pki,
            &listener(
                &format!("{MUTUAL}, 'syslog', {{ type = 'forward', to = 'pool', per = 'frame' }}"),
                &upstream,
            ),
        );
        let port = daemon.socket_address("in").port();
        let sender = Rsyslog::with_rules(|_| {
            format!(
                r#"{files}
            action(type="omfwd" target="127.0.0.1" port="{port}" protocol="tcp" TCP_Framing="octet-counted"
                streamDriver="{driver}" streamDriverMode="1" streamDriverAuthMode="x509/name" streamDriverPermittedPeers="localhost")"#
            )
        });
        let messages = Vec::from_iter((0..2000).map(|number| format!(" number {number:04}")));
        connect(&sender.address(1)).put(String::from_iter(
            messages.iter().map(|it| format!("<13>Jan  1 00:00:00 host app:{it}\n")),
        ));
        wait_until("every message", || {
            collector.read("messages").matches('\n').count() >= messages.len()
        });
        let mut arrived = Vec::from_iter(collector.read("messages").lines().map(String::from));
        arrived.sort();
        assert!(arrived == messages, "{driver}");
    }
}

#[test]
#[ignore = "needs Redis"]
fn redis_cli_reaches_a_redis_that_speaks_only_tls() {
    let (pki, port) = (Pki::new(), Port::reserve());
    let line = format!(
        "redis-server --bind 127.0.0.1 --port 0 --tls-port {} --dir @/ --tls-cert-file @/good.pem \
         --tls-key-file @/good.pem --tls-ca-cert-file @/ca.pem",
        port.number()
    );
    let _redis = serving(&pki, &line, &port.address());
    let upstream = format!(
        "[upstream.pool]\nservers = '{}'\ntls = {{ ca = '@/ca.pem', cert = '@/client.pem' }}\n\
         health = {{ protocol = 'redis', role = 'primary', timeout = '1m' }}",
        port.address()
    );
    let daemon = start(
        &pki,
        &listener(
            &format!("{TLS}, 'redis', {{ type = 'forward', to = 'pool', per = 'request' }}"),
            &upstream,
        ),
    );
    wait_for_state(&daemon, 0, ServerState::Up);
    let cli = format!(
        "redis-cli --tls --cacert @/ca.pem -h 127.0.0.1 -p {}",
        daemon.socket_address("in").port()
    );
    assert_eq!(command(&pki, &format!("{cli} SET key value")), "OK\n");
    assert_eq!(command(&pki, &format!("{cli} GET key")), "value\n");
}
