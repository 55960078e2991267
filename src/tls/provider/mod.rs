//! TLS by rustls, with ring's cryptography.

mod client;
mod connection;
mod errors;
mod files;
mod server;
mod trust;
mod x509;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};

use self::files::Files;
use self::trust::Trust;
use super::loader::{LoadError, Loaded};
use super::options::{ClientOptions, ServerOptions};
use super::session::{Acceptor, Connector};

/// Loads the TLS of one config.
pub struct Loader {
    folder: PathBuf,
    crypto: Arc<CryptoProvider>,
    /// Read at most once, however many upstreams use them.
    system_roots: OnceCell<Result<Arc<Trust>, String>>,
}

impl Loader {
    /// Paths are relative to `folder`.
    pub fn new(folder: &Path) -> Self {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, which the manual says"
        )]
        let crypto = Arc::new(ring::default_provider());
        Self { folder: folder.into(), crypto, system_roots: OnceCell::new() }
    }

    pub fn server(&self, options: &ServerOptions) -> Result<Loaded<dyn Acceptor>, LoadError> {
        let mut files = Files::new(&self.folder, &self.crypto);
        let acceptor = server::load(options, &self.crypto, &mut files)?;
        Ok(files.into_loaded(Arc::new(acceptor)))
    }

    pub fn client(&self, options: &ClientOptions) -> Result<Loaded<dyn Connector>, LoadError> {
        let mut files = Files::new(&self.folder, &self.crypto);
        let trust = match &options.ca {
            _ if options.insecure => None,
            Some(path) => Some(files.trust(path, "ca")?),
            None => {
                let roots = self.system_roots.get_or_init(|| Trust::of_system().map(Arc::new));
                let roots = roots.clone().map_err(LoadError::at("ca"))?;
                roots.listed().for_each(|root| files.add_to_digest(root));
                Some(roots)
            }
        };
        let connector = client::load(options, trust, &self.crypto, &mut files)?;
        Ok(files.into_loaded(Arc::new(connector)))
    }
}
