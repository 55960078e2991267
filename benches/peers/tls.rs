//! The certificate of the TLS workloads, and their clients' settings.

use std::sync::{Arc, LazyLock};

use rcgen::{CertificateParams, CertifiedKey, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::Result;

/// In a server's directory. It holds the key too.
pub const CERTIFICATE_FILE: &str = "server.pem";
const NAME: &str = "localhost";

static CERTIFICATE: LazyLock<CertifiedKey<KeyPair>> = LazyLock::new(|| {
    let signing_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).expect("random bytes");
    let cert = CertificateParams::new([NAME.into()]).and_then(|it| it.self_signed(&signing_key));
    CertifiedKey { cert: cert.expect("a valid name"), signing_key }
});

/// It offers one version, cipher and key exchange, so that every server does the same work.
static CLIENT: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    #[expect(deprecated, reason = "it is the daemon's provider")]
    let crypto = CryptoProvider {
        cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![ring::kx_group::X25519],
        ..ring::default_provider()
    };
    let mut roots = RootCertStore::empty();
    roots.add(CERTIFICATE.cert.der().clone()).expect("a valid certificate");
    let mut config = ClientConfig::builder_with_provider(crypto.into())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("a cipher of this version")
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.into()
});

pub fn certificate() -> String {
    CERTIFICATE.cert.pem() + &CERTIFICATE.signing_key.serialize_pem()
}

pub fn client() -> Result<ClientConnection> {
    Ok(ClientConnection::new(CLIENT.clone(), NAME.try_into()?)?)
}
