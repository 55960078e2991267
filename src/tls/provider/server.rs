//! The server's side: its config, and the choice of its certificate.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::Ticketer;
use rustls::server::{
    ClientHello, ResolvesServerCert, ServerConnectionData, UnbufferedServerConnection,
};
use rustls::sign::CertifiedKey;
use rustls::unbuffered::UnbufferedStatus;
use rustls::{CommonState, ServerConfig};

use super::connection::{Connection, REQUESTED_NAME, Side};
use super::files::Files;
use super::trust::ClientVerifier;
use super::x509::Fields;
use crate::tls::loader::LoadError;
use crate::tls::options::{ServerOptions, Version};
use crate::tls::session::{Acceptor, Session};

pub struct Server(Arc<ServerConfig>);

pub fn load(
    options: &ServerOptions,
    crypto: &Arc<CryptoProvider>,
    files: &mut Files,
) -> Result<Server, LoadError> {
    let mut certificates = Certificates::default();
    if let Some(cert) = &options.cert {
        certificates.add(files.pair(cert, options.key.as_deref(), None)?);
    }
    for (position, pair) in options.certs.iter().enumerate() {
        certificates.add(files.pair(&pair.cert, pair.key.as_deref(), Some(position))?);
    }
    let versions = match options.min_version {
        Version::V1_2 => rustls::ALL_VERSIONS,
        Version::V1_3 => &[&rustls::version::TLS13],
    };
    let builder = ServerConfig::builder_with_provider(crypto.clone())
        .with_protocol_versions(versions)
        .map_err(LoadError::at("min_version"))?;
    let builder = match &options.client_ca {
        Some(path) => {
            let verifier = ClientVerifier::new(files.trust(path, "client_ca")?, crypto);
            builder
                .with_client_cert_verifier(Arc::new(verifier.map_err(LoadError::at("client_ca"))?))
        }
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(Arc::new(certificates));
    config.alpn_protocols = options.alpn.iter().map(|name| name.0.clone().into()).collect();
    // Each handler has keys of its own, so that a session cannot resume under another `client_ca`.
    config.ticketer = Ticketer::new().map_err(LoadError::at("cert"))?;
    Ok(Server(config.into()))
}

impl Acceptor for Server {
    fn accept(&self) -> io::Result<Box<dyn Session>> {
        Connection::start(UnbufferedServerConnection::new(self.0.clone()))
    }
}

impl Side for UnbufferedServerConnection {
    type Data = ServerConnectionData;
    const IS_SERVER: bool = true;

    fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(input)
    }

    fn state(&self) -> &CommonState {
        self
    }

    fn note_expired(&self) -> bool {
        false
    }
}

#[derive(Debug, Default)]
struct Certificates {
    all: Vec<Arc<CertifiedKey>>,
    by_name: HashMap<String, Vec<Arc<CertifiedKey>>>,
}

impl Certificates {
    fn add(&mut self, pair: CertifiedKey) {
        let names = pair.end_entity_cert().and_then(|own| Fields::of(own)).map(|own| own.names());
        let pair = Arc::new(pair);
        for name in names.unwrap_or_default() {
            self.by_name.entry(name).or_default().push(pair.clone());
        }
        self.all.push(pair);
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().map(|name| name.trim_end_matches('.').to_ascii_lowercase());
        REQUESTED_NAME.set(name.as_deref().map(Into::into));
        if let [only] = &self.all[..] {
            return Some(only.clone());
        }
        let wildcard =
            name.as_ref().and_then(|name| Some(format!("*.{}", name.split_once('.')?.1)));
        let named = [name, wildcard].into_iter().filter_map(|name| self.by_name.get(&name?));
        // One name may have both an ECDSA and an RSA certificate.
        let is_usable =
            |pair: &&Arc<CertifiedKey>| pair.key.choose_scheme(hello.signature_schemes()).is_some();
        named.flatten().chain(&self.all).find(is_usable).or(self.all.first()).cloned()
    }
}
