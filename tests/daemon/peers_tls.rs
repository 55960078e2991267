//! curl and OpenSSL, routed by SNI and ALPN to two TLS servers.

use tempfile::TempDir;

use crate::proxying::helpers::{Program, listener, run};
use crate::support::{Daemon, Port};

struct TlsServer {
    port: Port,
    certificate: String,
    _process: Program,
}

fn tls_server(dir: &TempDir, name: &str) -> TlsServer {
    let path = |kind: &str| format!("{}/{name}.{kind}", dir.path().display());
    let (key, certificate, port) = (path("key"), path("crt"), Port::reserve());
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName=DNS:{name}"
    );
    let files = ["-keyout", &key, "-out", &certificate];
    run("openssl", &request.split(' ').chain(files).collect::<Vec<_>>());
    let address = port.address();
    let arguments = ["s_server", "-www", "-accept", &address, "-key", &key, "-cert", &certificate];
    let _process = Program::serving("openssl", &arguments, &address);
    TlsServer { port, certificate, _process }
}

#[test]
#[ignore = "needs curl and openssl"]
fn each_name_gets_the_certificate_of_its_own_server() {
    let dir = TempDir::new().unwrap();
    let names = ["one.test", "www.two.test"];
    let servers = names.map(|name| tls_server(&dir, name));
    let [one, two] = servers.each_ref().map(|server| server.port.address());
    let routes = format!(
        "[{{ sni = 'one.test', to = '{one}' }}, {{ sni = '*.two.test', to = '{two}' }}, \
         {{ alpn = 'imap', to = '{two}' }}]"
    );
    let daemon = Daemon::start(&listener(&format!("{{ type = 'route', routes = {routes} }}"), ""));
    let address = daemon.address("in");
    let subject = |options: &[&str]| {
        let output = run("openssl", &[&["s_client", "-connect", &address], options].concat());
        let line = output.lines().find(|line| line.starts_with("subject=")).expect(&output);
        line.rsplit(['=', ' ']).next().unwrap().to_owned()
    };
    for (name, server) in names.into_iter().zip(&servers) {
        let (connect_to, url) = (format!("::{address}"), format!("https://{name}/"));
        let arguments = ["-sS", "--cacert", &server.certificate, "--connect-to", &connect_to, &url];
        assert!(run("curl", &arguments).contains(&format!("{name}.crt")));
        for version in ["-tls1_2", "-tls1_3"] {
            assert_eq!(subject(&["-servername", name, version]), name);
        }
    }
    assert_eq!(subject(&["-noservername", "-alpn", "h2,imap"]), names[1]);
}
