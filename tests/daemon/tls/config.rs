//! What `check` says about TLS and its files.

use super::*;
use crate::operating::tools::program;

/// The exit code, and standard error.
fn check(pki: &Pki, config: &str) -> (i32, String) {
    pki.write("test.toml", pki.fill(config));
    let output = program()
        .args(["check", "-c", &pki.path("test.toml")])
        .env("SSL_CERT_FILE", "/dev/null")
        .env_remove("SSL_CERT_DIR")
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

/// The only diagnostic must have `words`, and be on the line that has `§`.
#[track_caller]
fn expect(pki: &Pki, marked: &str, code: i32, words: &str) {
    let line = marked.lines().position(|line| line.contains('§')).unwrap() + 1;
    let (found, text) = check(pki, &marked.replace('§', ""));
    assert!(
        text.contains(&format!("test.toml:{line}:")) && text.contains(words),
        "{marked}\n{text}"
    );
    assert_eq!((found, text.matches("test.toml:").count()), (code, 1), "{text}");
}

fn handler(keys: &str) -> String {
    listener(&format!("\n{{ type = 'tls',\n{keys} }}, 'echo'"), "")
}

fn split(pki: &Pki, identity: &str) -> (String, String) {
    let both = pki.read(&format!("{identity}.pem"));
    let (cert, key) = both.split_at(both.find("-----BEGIN PRIVATE").unwrap());
    (cert.into(), key.into())
}

#[test]
fn a_bad_file_is_an_error_on_its_line_that_shows_no_key() {
    let pki = Pki::new();
    let (cert, key) = split(&pki, "good");
    pki.write("cert.pem", &cert);
    pki.write("pkcs8.key", key.replace("PRIVATE", "ENCRYPTED PRIVATE"));
    pki.write(
        "legacy.key",
        key.replacen(
            "KEY-----\n",
            "KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n",
            1,
        ),
    );
    pki.write("cut.key", &key[..100]);
    pki.write("der.crt", pki.certificate("good"));
    for (keys, words) in [
        ("cert = '@/cert.pem',\n§key = '@/client.pem'", "does not match the certificate"),
        ("cert = '@/cert.pem',\n§key = '@/absent.key'", "cannot read"),
        ("cert = '@/cert.pem',\n§key = '@/pkcs8.key'", "encrypted"),
        ("cert = '@/cert.pem',\n§key = '@/legacy.key'", "encrypted"),
        ("cert = '@/cert.pem',\n§key = '@/cut.key'", "cut short"),
        ("§cert = '@/cert.pem'", "has no private key; set `key`"),
        ("§cert = '@/der.crt'", "is not PEM"),
        ("§cert = '/dev/zero'", "is larger than"),
        ("cert = '@/good.pem',\n§client_ca = '@/test.toml'", "is not PEM"),
        (
            "certs = [\n{ cert = '@/good.pem' },\n§{ cert = '@/cert.pem', key = '@/client.pem' }]",
            "does not match",
        ),
        ("cert = '@/good.pem',\n§min_version = '1.1'", "\"1.2\" or \"1.3\""),
        ("cert = '@/good.pem',\n§alpn = 'h2,http/1.1'", "as a list"),
    ] {
        expect(&pki, &handler(keys), 78, words);
        assert!(!check(&pki, &handler(&keys.replace('§', ""))).1.contains(&key[30..60]));
    }
}

#[test]
fn files_load_as_people_save_them() {
    let pki = Pki::new();
    let ((cert, key), ca) = (split(&pki, "good"), pki.read("ca.pem"));
    let indented =
        String::from_iter(pki.read("good.pem").lines().map(|line| format!("  {line} \n")));
    for text in [
        format!("\u{feff}{cert}\u{feff}{key}").replace('\n', "\r\n"),
        format!(
            "# Zürich\nBag Attributes\n    friendlyName: x\n{key}subject=CN = good\n{cert}\n\n{ca}"
        ),
        format!("{}{}{}", ca.trim(), cert.trim(), key.trim()),
        indented,
    ] {
        pki.write("saved.pem", text);
        let daemon = start(&pki, &handler("cert = '@/saved.pem', min_version = 'TLSv1.3'"));
        client(&pki, &daemon).round_trip("x");
    }
}

#[test]
fn an_upstreams_key_may_have_a_file_of_its_own() {
    let pki = Pki::new();
    let (cert, key) = split(&pki, "client");
    pki.write("own.pem", cert);
    pki.write("own.key", key);
    let strict = Recorder::new(pki.server("good", true, &TLS13), true);
    let tls = "tls = { ca = '@/ca.pem', cert = '@/own.pem', key = '@/own.key' }";
    let daemon = start(&pki, &pool(&format!("{}{tls}\nconnect_timeout = '1m'", strict.servers())));
    daemon.connect("in").round_trip("accepted");
}

#[test]
fn tls_where_it_cannot_work_is_an_error() {
    let pki = Pki::new();
    let upstream = |servers: &str, keys: &str| pool(&format!("servers = '{servers}'\n§{keys}"));
    for (config, words) in [
        (listener_on("udp://127.0.0.1:0", &format!("§{TLS}, 'echo'"), ""), "this is UDP"),
        (listener(&format!("'line', §{TLS}, 'echo'"), ""), "must come before `line`"),
        (listener(&format!("{TLS},\n§{TLS}, 'echo'"), ""), "already"),
        (listener("§'tls', 'echo'", ""), "needs a `cert`"),
        (per_frame(&format!("servers = 'udp://127.0.0.1:1'\n§{VERIFIED}")), "this is UDP"),
        (upstream("unix:/run/x", VERIFIED), "needs a `server_name`"),
        (upstream("a:1", "tls = {}"), "the system has no root certificates"),
        (upstream("a:1", "tls = { ca = '@/ca.pem', key = '@/good.pem' }"), "`key` needs a `cert`"),
        (upstream("a:1", "tls = { ca = '@/ca.pem', insecure = true }"), "`ca` needs verification"),
        (upstream("a:1", "health.tls = { ca = '@/absent.pem' }"), "cannot read"),
    ] {
        expect(&pki, &config, 78, words);
    }
}

#[test]
fn check_warns_of_what_is_insecure_or_about_to_expire() {
    let pki = Pki::new();
    pki.issue_until("soon", &["localhost"], SystemTime::now() + 13 * DAY);
    pki.issue_until("later", &["localhost"], SystemTime::now() + 15 * DAY);
    expect(&pki, &handler("§cert = '@/soon.pem'"), 0, "`CN=soon`");
    expect(&pki, &handler("§cert = '@/expired.pem'"), 0, "expired at");
    assert_eq!(check(&pki, &handler("cert = '@/later.pem'")), (0, String::new()));
    expect(&pki, &pool("servers = 'a:1'\n§tls.insecure = true"), 0, "can read and change");
    expect(
        &pki,
        &pool(&format!("servers = 'a:1'\nhealth.protocol = 'postgres'\n§{VERIFIED}")),
        0,
        "`health.tls`",
    );
}

#[test]
fn pipe_takes_plaintext() {
    let pki = Pki::new();
    pki.write("test.toml", pki.fill(&handler("cert = '@/good.pem'")));
    pki.write("input", "plain\n");
    let input = std::fs::File::open(pki.path("input")).unwrap();
    let output =
        program().args(["pipe", "in", "-c", &pki.path("test.toml")]).stdin(input).output().unwrap();
    assert_eq!(output.stdout, b"plain\n", "{output:?}");
}
