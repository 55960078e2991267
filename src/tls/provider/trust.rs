//! Which peers' certificates are accepted.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, VerifierBuilderError, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::connection::DISTRUST;
use super::x509::Fields;

/// The names of more would make each handshake large, and some clients refuse that.
const MOST_HINTS: usize = 64;

#[derive(Debug)]
pub struct Trust {
    roots: Arc<RootCertStore>,
    /// A peer may also show one of these as its own. A self-signed certificate is usually marked as a
    /// CA's, and would be refused for that.
    listed: Vec<CertificateDer<'static>>,
}

impl Trust {
    pub fn of(listed: Vec<CertificateDer<'static>>) -> Option<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(listed.iter().cloned());
        (!roots.is_empty()).then(|| Self { roots: roots.into(), listed })
    }

    pub fn of_system() -> Result<Self, String> {
        let found = rustls_native_certs::load_native_certs();
        Self::of(found.certs).ok_or_else(|| {
            let why = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
            format!(
                "the system has no root certificates{why}; set `ca`, or install `ca-certificates`"
            )
        })
    }

    pub fn listed(&self) -> impl Iterator<Item = &[u8]> {
        self.listed.iter().map(AsRef::as_ref)
    }

    fn lists(&self, certificate: &[u8]) -> bool {
        self.listed().any(|listed| listed == certificate)
    }
}

#[derive(Debug)]
pub struct ServerVerifier {
    /// `None` accepts any server.
    pub trust: Option<Arc<Trust>>,
    pub defers_distrust: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerVerifier {
    /// Returns `pass`, unless `verify` fails and that is to end the handshake.
    fn judge<T>(
        &self,
        pass: T,
        verify: impl FnOnce(&Trust) -> Result<(), Error>,
    ) -> Result<T, Error> {
        match self.trust.as_deref().map_or(Ok(()), verify) {
            Err(error) if self.defers_distrust => DISTRUST.set(DISTRUST.take().or(Some(error))),
            outcome => outcome?,
        }
        Ok(pass)
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.judge(ServerCertVerified::assertion(), |trust| {
            let (parsed, all) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
            match trust.lists(own) {
                true => Fields::of(own)?.check_validity(now)?,
                false => verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &trust.roots,
                    intermediates,
                    now,
                    all,
                )?,
            }
            verify_server_name(&parsed, name)
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let verify =
            |_: &Trust| verify_tls12_signature(message, own, signature, &self.algorithms).map(drop);
        self.judge(HandshakeSignatureValid::assertion(), verify)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let verify =
            |_: &Trust| verify_tls13_signature(message, own, signature, &self.algorithms).map(drop);
        self.judge(HandshakeSignatureValid::assertion(), verify)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[derive(Debug)]
pub struct ClientVerifier {
    trust: Arc<Trust>,
    chains: Arc<dyn ClientCertVerifier>,
}

impl ClientVerifier {
    pub fn new(
        trust: Arc<Trust>,
        crypto: &Arc<CryptoProvider>,
    ) -> Result<Self, VerifierBuilderError> {
        let chains =
            WebPkiClientVerifier::builder_with_provider(trust.roots.clone(), crypto.clone());
        Ok(Self { chains: chains.build()?, trust })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        Some(self.chains.root_hint_subjects())
            .filter(|all| all.len() <= MOST_HINTS)
            .unwrap_or_default()
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.trust.lists(own) {
            true => Fields::of(own)?.check_validity(now).map(|()| ClientCertVerified::assertion()),
            false => self.chains.verify_client_cert(own, intermediates, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
