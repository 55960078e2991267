//! The client's side: its config, and the name that a server must have.

use std::io;
use std::sync::Arc;

use rustls::client::{
    ClientConnectionData, ClientSessionMemoryCache, ClientSessionStore, ResolvesClientCert,
    Resumption, UnbufferedClientConnection,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;
use rustls::unbuffered::UnbufferedStatus;
use rustls::{ClientConfig, CommonState, SignatureScheme};

use super::connection::{Connection, IS_CERTIFICATE_REQUESTED, Side};
use super::files::Files;
use super::trust::{ServerVerifier, Trust};
use crate::tls::loader::LoadError;
use crate::tls::options::ClientOptions;
use crate::tls::session::{Connector, Session};
use crate::values::Host;

/// rustls keeps eight for each name.
const SESSIONS: usize = 512;

pub struct Client {
    config: Arc<ClientConfig>,
    name: Option<Host>,
    /// `None` if certificates are not verified.
    verified_sessions: Option<Arc<dyn ClientSessionStore>>,
}

pub fn load(
    options: &ClientOptions,
    trust: Option<Arc<Trust>>,
    crypto: &Arc<CryptoProvider>,
    files: &mut Files,
) -> Result<Client, LoadError> {
    let own = options.cert.as_ref().map(|cert| files.pair(cert, options.key.as_deref(), None));
    let (defers_distrust, algorithms) =
        (options.defers_distrust, crypto.signature_verification_algorithms);
    let verifier = ServerVerifier { trust, defers_distrust, algorithms };
    let mut config = ClientConfig::builder_with_provider(crypto.clone())
        .with_safe_default_protocol_versions()
        .map_err(LoadError::at("ca"))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(Arc::new(OwnCertificate(own.transpose()?.map(Arc::new))));
    config.alpn_protocols = options.alpn.iter().map(|name| name.0.clone().into()).collect();
    let sessions: Arc<dyn ClientSessionStore> = Arc::new(ClientSessionMemoryCache::new(SESSIONS));
    // A resumed session is not verified again, so a distrusted one would pass.
    config.resumption =
        if defers_distrust { Resumption::disabled() } else { Resumption::store(sessions.clone()) };
    let verified_sessions = (!options.insecure).then_some(sessions);
    Ok(Client { config: config.into(), name: options.server_name.clone(), verified_sessions })
}

impl Connector for Client {
    fn connect(&self, host: Option<&Host>) -> io::Result<Box<dyn Session>> {
        let name = match self.name.as_ref().or(host) {
            Some(Host::Ip(ip)) => ip.to_canonical().into(),
            Some(Host::Name(name)) => ServerName::try_from(name.trim_end_matches('.').to_owned())
                .map_err(|_| {
                io::Error::other("no certificate can be for this host; set `server_name`")
            })?,
            Some(Host::Any) | None => {
                return Err(io::Error::other("it has no host; set `server_name`"));
            }
        };
        let sessions = self.verified_sessions.clone();
        let inner = UnbufferedClientConnection::new(self.config.clone(), name.clone());
        Connection::start(inner.map(|inner| ClientSide { inner, name, sessions }))
    }
}

struct ClientSide {
    inner: UnbufferedClientConnection,
    name: ServerName<'static>,
    sessions: Option<Arc<dyn ClientSessionStore>>,
}

impl Side for ClientSide {
    type Data = ClientConnectionData;
    const IS_SERVER: bool = false;

    fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.inner.process_tls_records(input)
    }

    fn state(&self) -> &CommonState {
        &self.inner
    }

    /// The server may have a new certificate by now, which only a full handshake shows.
    fn note_expired(&self) -> bool {
        let Some(sessions) = &self.sessions else { return true };
        sessions.remove_tls12_session(&self.name);
        while sessions.take_tls13_ticket(&self.name).is_some() {}
        false
    }
}

#[derive(Debug)]
struct OwnCertificate(Option<Arc<CertifiedKey>>);

impl ResolvesClientCert for OwnCertificate {
    fn resolve(&self, _issuers: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        IS_CERTIFICATE_REQUESTED.set(true);
        self.0.clone()
    }

    fn has_certs(&self) -> bool {
        self.0.is_some()
    }
}
