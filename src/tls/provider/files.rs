//! Reads the PEM files of one `tls`, and remembers what was in them.

use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use twox_hash::XxHash3_64;

use super::trust::Trust;
use super::x509::Fields;
use crate::tls::certificate::Certificate;
use crate::tls::loader::{LoadError, Loaded, Place};
use crate::values::read_named_file;

pub struct Files<'a> {
    folder: &'a Path,
    crypto: &'a CryptoProvider,
    digest: XxHash3_64,
    certificates: Vec<Certificate>,
    essential: Vec<(Place, Certificate)>,
}

struct PemFile {
    path: PathBuf,
    place: Place,
    text: String,
}

impl<'a> Files<'a> {
    pub fn new(folder: &'a Path, crypto: &'a CryptoProvider) -> Self {
        let (digest, certificates, essential) = Default::default();
        Self { folder, crypto, digest, certificates, essential }
    }

    pub fn into_loaded<T: ?Sized>(self, config: Arc<T>) -> Loaded<T> {
        let Self { digest, certificates, essential, .. } = self;
        Loaded { config, digest: digest.finish(), certificates, essential }
    }

    pub fn add_to_digest(&mut self, bytes: &[u8]) {
        self.digest.write(bytes);
    }

    /// A chain and its key. `position` is the pair's in `certs`.
    pub fn pair(
        &mut self,
        cert: &Path,
        key: Option<&Path>,
        position: Option<usize>,
    ) -> Result<CertifiedKey, LoadError> {
        let cert_file = self.read(cert, ("cert", position))?;
        let (mut chain, described): (Vec<_>, Vec<_>) =
            cert_file.certificates()?.into_iter().unzip();
        let key_file = key.map(|key| self.read(key, ("key", position))).transpose()?;
        let key_file = key_file.as_ref().unwrap_or(&cert_file);
        let key = self.crypto.key_provider.load_private_key(key_file.key()?).map_err(|_| {
            key_file
                .error("has a key that is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
        })?;
        let is_own = |der: &CertificateDer| {
            Fields::of(der)
                .is_ok_and(|it| key.public_key().is_some_and(|own| *own == *it.public_key()))
        };
        let Some(own) = chain.iter().position(is_own) else {
            let cert = cert_file.path.display();
            return Err(key_file
                .error(&format!("has a key that does not match the certificate in `{cert}`")));
        };
        // Bundles are often joined in the wrong order, and a peer takes the first for the sender's own.
        chain[..=own].rotate_right(1);
        self.essential.extend(described.iter().map(|it| (cert_file.place, it.clone())));
        self.certificates.extend(described);
        Ok(CertifiedKey::new(chain, key))
    }

    pub fn trust(&mut self, path: &Path, key: &'static str) -> Result<Arc<Trust>, LoadError> {
        let file = self.read(path, (key, None))?;
        let (roots, described): (Vec<_>, Vec<_>) = file.certificates()?.into_iter().unzip();
        // Bundles often keep an expired root beside its successor.
        let last = described.iter().max_by_key(|certificate| certificate.not_after);
        self.essential.extend(last.map(|last| (file.place, last.clone())));
        self.certificates.extend(described);
        Trust::of(roots)
            .map(Arc::new)
            .ok_or_else(|| file.error("has no certificate that can be trusted"))
    }

    fn read(&mut self, path: &Path, place: Place) -> Result<PemFile, LoadError> {
        let path = self.folder.join(path);
        let bytes = read_named_file(&path).map_err(|message| LoadError { place, message })?;
        self.add_to_digest(&bytes);
        // Joining files can leave a BOM at the start of any line, or a section's start on the line of
        // the last one's end.
        let text = String::from_utf8_lossy(&bytes).replace("-----BEGIN ", "\n-----BEGIN ");
        let lines =
            Vec::from_iter(text.lines().map(|line| line.trim_matches([' ', '\t', '\u{feff}'])));
        Ok(PemFile { path, place, text: lines.join("\n") })
    }
}

impl PemFile {
    fn error(&self, what: &str) -> LoadError {
        LoadError { place: self.place, message: format!("`{}` {what}", self.path.display()) }
    }

    /// The parser's own messages may quote a key.
    fn damaged(&self) -> LoadError {
        self.error("is damaged, or cut short")
    }

    fn lacks(&self, what: &str) -> LoadError {
        match self.text.contains("-----BEGIN ") {
            true => self.error(&format!("has no {what}")),
            false => self.error("is not PEM: it has no `-----BEGIN` line in ASCII or UTF-8"),
        }
    }

    /// At least one.
    fn certificates(&self) -> Result<Vec<(CertificateDer<'static>, Certificate)>, LoadError> {
        self.refuse_encrypted_key()?;
        let describe = |der: Result<CertificateDer<'static>, pem::Error>| {
            let der = der.map_err(|_| self.damaged())?;
            let fields = Fields::of(&der).map_err(|_| self.damaged())?;
            let (subject, serial, not_after) =
                (fields.subject(), fields.serial(), fields.not_after());
            Ok((der.clone(), Certificate { file: self.path.clone(), subject, serial, not_after }))
        };
        let all = CertificateDer::pem_slice_iter(self.text.as_bytes()).map(describe);
        Some(all.collect::<Result<Vec<_>, _>>()?)
            .filter(|all| !all.is_empty())
            .ok_or_else(|| self.lacks("certificate"))
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>, LoadError> {
        self.refuse_encrypted_key()?;
        PrivateKeyDer::from_pem_slice(self.text.as_bytes()).map_err(|error| match error {
            pem::Error::NoItemsFound if self.place.0 == "cert" => {
                self.lacks("private key; set `key`")
            }
            pem::Error::NoItemsFound => self.lacks("private key"),
            _ => self.damaged(),
        })
    }

    fn refuse_encrypted_key(&self) -> Result<(), LoadError> {
        let marks = ["BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];
        match marks.iter().any(|mark| self.text.contains(mark)) {
            true => Err(self.error("has an encrypted key; decrypt it with `openssl pkey`")),
            false => Ok(()),
        }
    }
}
