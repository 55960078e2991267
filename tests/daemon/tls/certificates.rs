//! Choosing, replacing and watching certificates.

use std::fs;

use super::*;
use crate::operating::tools::{http_get, metrics_address};

#[track_caller]
fn expect_certificate(pki: &Pki, daemon: &Daemon, name: &str, identity: &str) {
    let mut client = Tls::client(daemon.connect("in"), pki.client(None, &TLS13), name);
    client.round_trip("x");
    assert!(client.session.peer_certificates().unwrap()[0] == pki.certificate(identity), "{name}");
}

#[test]
fn the_name_chooses_the_certificate_and_the_first_is_the_default() {
    let pki = Pki::new();
    pki.issue("wild", &["*.example.test"]);
    pki.issue("exact", &["WWW.example.test", "example.test"]);
    let tls = "{ type = 'tls', cert = '@/good.pem', certs = [{ cert = '@/wild.pem' }, { cert = '@/exact.pem' }] }";
    let daemon = start(&pki, &listener(&format!("{tls}, 'echo'"), ""));
    for (name, identity) in [
        ("www.Example.test", "exact"),
        ("example.test", "exact"),
        ("a.example.test", "wild"),
        ("127.0.0.1", "good"),
    ] {
        expect_certificate(&pki, &daemon, name, identity);
    }
}

#[test]
fn a_reload_takes_a_new_certificate_and_a_bad_one_changes_nothing() {
    let pki = Pki::new();
    let daemon = start(&pki, &listener(&format!("{TLS}, 'echo'"), ""));
    let mut established = client(&pki, &daemon);
    established.round_trip("before");
    pki.issue("good", &["localhost"]);
    daemon.control().reload().unwrap();
    expect_certificate(&pki, &daemon, "localhost", "good");
    let renewed = pki.read("good.pem");
    pki.write("renewed.pem", &renewed);
    pki.write("good.pem", &renewed[..200]);
    assert!(daemon.control().reload().unwrap_err().to_string().contains("damaged"));
    expect_certificate(&pki, &daemon, "localhost", "renewed");
    established.round_trip("after");
}

#[test]
fn watch_takes_new_certificates_beside_the_config_even_after_a_failed_reload() {
    let pki = Pki::new();
    let config = |file: &str| listener(&format!("{{ type = 'tls', cert = '{file}' }}, 'echo'"), "");
    let launch = Launch::new(&config("a.pem")).arg("--watch").prefix(&["env", "-C", "/"]);
    fs::write(launch.dir().join("a.pem"), pki.read("good.pem")).unwrap();
    let daemon = launch.start();
    let wait_for_reloads = |expected| {
        wait_until("the reload", || {
            Some(daemon.status()).is_some_and(|it| (it.reloads_ok, it.reloads_failed) == expected)
        })
    };
    fs::write(daemon.dir().join("a.pem"), pki.read("client.pem")).unwrap();
    wait_for_reloads((1, 0));
    expect_certificate(&pki, &daemon, "localhost", "client");
    daemon.write_config(&config("b.pem"));
    wait_for_reloads((1, 1));
    fs::write(daemon.dir().join("b.pem"), pki.read("good.pem")).unwrap();
    wait_for_reloads((2, 1));
    expect_certificate(&pki, &daemon, "localhost", "good");
}

#[test]
fn a_new_client_certificate_is_used_from_the_next_connection_and_drops_none() {
    let (pki, server) = (Pki::new(), Server::tcp());
    let keys = format!(
        "servers = '{}'\ntls = {{ ca = '@/ca.pem', cert = '@/client.pem' }}",
        server.address()
    );
    let daemon = start(&pki, &per_frame(&keys));
    let (sender, accept) =
        (daemon.connect("in"), || Tls::server(server.accept(), pki.server("good", true, &TLS13)));
    sender.put("one\n");
    let mut link = accept();
    link.expect("one\n");
    pki.issue("client", &[]);
    daemon.control().reload().unwrap();
    sender.put("two\n");
    link.expect("two\n");
    link.finish();
    let mut link = accept();
    link.handshake().unwrap();
    assert!(link.session.peer_certificates().unwrap()[0] == pki.certificate("client"));
}

#[test]
fn each_certificates_expiry_is_a_metric_once() {
    let pki = Pki::new();
    pki.issue_until(
        "good",
        &["localhost"],
        SystemTime::UNIX_EPOCH + Duration::from_secs(4_000_000_000),
    );
    let more = format!(
        "[upstream.pool]\nservers = '127.0.0.1:1'\n{VERIFIED}\n[admin]\nmetrics = '127.0.0.1:0'"
    );
    let daemon = start(&pki, &listener(&format!("{MUTUAL}, {}", forward("pool")), &more));
    let (_, page) = http_get(&metrics_address(&daemon), "/metrics");
    let name = "pipewright_certificate_expiry_timestamp_seconds";
    let samples = Vec::from_iter(page.lines().filter(|line| line.starts_with(name)));
    let [ca, own] = samples[..] else { panic!("{samples:?}") };
    assert!(ca.contains("ca.pem\",subject=\"CN=Test CA\""), "{ca}");
    assert!(
        own.contains("good.pem\",subject=\"CN=good\"") && own.ends_with("} 4000000000"),
        "{own}"
    );
    let documented = format!("`{}`", name.trim_start_matches("pipewright_"));
    assert!(include_str!("../../../docs/operations.md").contains(&documented));
}

#[test]
fn a_self_signed_certificate_can_be_trusted_by_itself() {
    let (pki, port) = (Pki::new(), Port::reserve());
    ["own", "another"].into_iter().for_each(|identity| pki.self_sign(identity));
    let config = |ca: &str| {
        let at = port.address();
        pki.fill(&pool(&format!(
            "servers = '{at}'\ntls = {{ ca = '@/{ca}.pem', cert = '@/own.pem' }}\n[listener.inner]\nbind = '{at}'\n\
             pipeline = [{{ type = 'tls', cert = '@/own.pem', client_ca = '@/own.pem' }}, 'echo']"
        )))
    };
    let daemon = Daemon::start(&config("own"));
    daemon.connect("in").round_trip("trusted");
    daemon.reload(&config("another")).unwrap();
    expect_closed_without_data(&daemon.connect("in"));
    wait_for_error(&daemon, 0, "is self-signed");
}
