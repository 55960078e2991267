//! Certificates made for one test, and TLS peers that use them.

use std::borrow::Borrow;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
    SupportedProtocolVersion,
};
use tempfile::TempDir;

use super::Stream;

pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const LOCAL: &[&str] = &["localhost", "127.0.0.1"];

/// A folder with `ca.pem`, and for each identity a `NAME.pem` that holds its certificate and its key.
/// `good`, `client` and `expired` are for localhost, `misnamed` is not, and `foreign` has another issuer.
pub struct Pki {
    dir: TempDir,
    ca: CertifiedIssuer<'static, KeyPair>,
}

#[expect(deprecated, reason = "it is the daemon's provider")]
fn crypto() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn parameters(subject: &str, names: &[&str], end: SystemTime) -> CertificateParams {
    let mut parameters =
        CertificateParams::new(Vec::from_iter(names.iter().map(|&it| it.into()))).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, subject);
    parameters.not_after = end.into();
    parameters
}

impl Pki {
    #[expect(clippy::new_without_default, reason = "it makes keys and files")]
    pub fn new() -> Self {
        let (pki, other) = (Self::empty("Test CA"), Self::empty("Other CA"));
        pki.issue("good", LOCAL);
        pki.issue("client", LOCAL);
        pki.issue("misnamed", &["other.test"]);
        pki.issue_until("expired", LOCAL, SystemTime::now() - DAY);
        other.issue("foreign", LOCAL);
        pki.write("foreign.pem", other.read("foreign.pem"));
        pki
    }

    fn empty(subject: &str) -> Self {
        let mut parameters = parameters(subject, &[], SystemTime::now() + 365 * DAY);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(parameters, new_key()).unwrap();
        let pki = Self { dir: TempDir::new().unwrap(), ca };
        pki.write("ca.pem", pki.ca.pem());
        pki
    }

    pub fn issue(&self, identity: &str, names: &[&str]) {
        self.issue_until(identity, names, SystemTime::now() + 90 * DAY);
    }

    /// Its subject is `CN=identity`.
    pub fn issue_until(&self, identity: &str, names: &[&str], end: SystemTime) {
        let key = new_key();
        let certificate = parameters(identity, names, end).signed_by(&key, &self.ca).unwrap();
        self.write(&format!("{identity}.pem"), certificate.pem() + &key.serialize_pem());
    }

    /// Like those of `openssl req -x509`, it is marked as a CA's.
    pub fn self_sign(&self, identity: &str) {
        let (key, mut parameters) =
            (new_key(), parameters(identity, LOCAL, SystemTime::now() + 90 * DAY));
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        self.write(
            &format!("{identity}.pem"),
            parameters.self_signed(&key).unwrap().pem() + &key.serialize_pem(),
        );
    }

    pub fn path(&self, file: &str) -> String {
        self.dir.path().join(file).to_str().unwrap().into()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    /// Replaces the file in one step.
    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path("draft"), content).unwrap();
        fs::rename(self.path("draft"), self.path(file)).unwrap();
    }

    /// Puts the folder in place of each `@/`.
    pub fn fill(&self, text: &str) -> String {
        text.replace("@/", &self.path(""))
    }

    fn identity(&self, identity: &str) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let path = self.path(&format!("{identity}.pem"));
        (
            vec![CertificateDer::from_pem_file(&path).unwrap()],
            PrivateKeyDer::from_pem_file(&path).unwrap(),
        )
    }

    pub fn certificate(&self, identity: &str) -> CertificateDer<'static> {
        self.identity(identity).0.remove(0)
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.ca.der().clone()).unwrap();
        roots.into()
    }

    pub fn client(
        &self,
        identity: Option<&str>,
        version: &'static SupportedProtocolVersion,
    ) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(crypto())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(self.roots());
        match identity.map(|identity| self.identity(identity)) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
            None => builder.with_no_client_auth(),
        }
    }

    pub fn server(
        &self,
        identity: &str,
        needs_certificate: bool,
        version: &'static SupportedProtocolVersion,
    ) -> ServerConfig {
        let verifier = match needs_certificate {
            true => {
                WebPkiClientVerifier::builder_with_provider(self.roots(), crypto()).build().unwrap()
            }
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(crypto())
            .with_protocol_versions(&[version])
            .unwrap();
        let (chain, key) = self.identity(identity);
        builder.with_client_cert_verifier(verifier).with_single_cert(chain, key).unwrap()
    }
}

/// A blocking TLS connection. Dropping it sends no `close_notify`.
pub struct Tls<S = Stream> {
    pub session: Connection,
    pub socket: S,
}

impl<S: Borrow<Stream>> Tls<S> {
    /// The handshake runs with the first read or write.
    pub fn client(socket: S, config: impl Into<Arc<ClientConfig>>, name: &str) -> Self {
        let session = ClientConnection::new(config.into(), name.to_owned().try_into().unwrap());
        Self { session: session.unwrap().into(), socket }
    }

    pub fn server(socket: S, config: impl Into<Arc<ServerConfig>>) -> Self {
        Self { session: ServerConnection::new(config.into()).unwrap().into(), socket }
    }

    pub fn handshake(&mut self) -> io::Result<()> {
        while self.session.is_handshaking() {
            self.session.complete_io(&mut self.socket.borrow())?;
        }
        self.flush()
    }

    #[track_caller]
    pub fn put(&mut self, bytes: impl AsRef<[u8]>) {
        self.write_all(bytes.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn expect(&mut self, expected: impl AsRef<[u8]>) {
        let mut got = vec![0; expected.as_ref().len()];
        self.read_exact(&mut got).unwrap();
        assert!(got == expected.as_ref(), "got {:.200}", got.escape_ascii().to_string());
    }

    #[track_caller]
    pub fn round_trip(&mut self, message: impl AsRef<[u8]>) {
        self.put(&message);
        self.expect(&message);
    }

    /// Sends `close_notify`, and no FIN.
    #[track_caller]
    pub fn finish(&mut self) {
        self.handshake().unwrap();
        self.session.send_close_notify();
        self.flush().unwrap();
    }

    /// Reads up to any end, and returns the error too if that was not `close_notify`.
    #[track_caller]
    pub fn drain(&mut self) -> (Vec<u8>, Option<ErrorKind>) {
        let mut bytes = Vec::new();
        let error = self.read_to_end(&mut bytes).err().map(|error| error.kind());
        assert_ne!(error, Some(ErrorKind::WouldBlock), "no end, after {} bytes", bytes.len());
        (bytes, error)
    }

    /// The records that carry `bytes`, for a test to send as it likes.
    #[track_caller]
    pub fn records(&mut self, bytes: impl AsRef<[u8]>) -> Vec<u8> {
        self.handshake().unwrap();
        self.session.writer().write_all(bytes.as_ref()).unwrap();
        let mut records = Vec::new();
        while self.session.write_tls(&mut records).unwrap() > 0 {}
        records
    }
}

impl<S: Borrow<Stream>> Read for Tls<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.handshake()?;
        loop {
            match self.session.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            self.session.read_tls(&mut self.socket.borrow())?;
            let outcome = self.session.process_new_packets();
            outcome.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        }
    }
}

impl<S: Borrow<Stream>> Write for Tls<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.handshake()?;
        let length = self.session.writer().write(bytes)?;
        self.flush().map(|()| length)
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.session.wants_write() {
            self.session.write_tls(&mut self.socket.borrow())?;
        }
        Ok(())
    }
}
