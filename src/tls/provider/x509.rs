//! The few fields of a certificate that rustls does not show.

use std::time::Duration;

use rustls::pki_types::UnixTime;
use rustls::{CertificateError, Error};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::values::printable;

const LONGEST_SUBJECT: usize = 256;

pub struct Fields<'a>(X509Certificate<'a>);

impl<'a> Fields<'a> {
    pub fn of(der: &'a [u8]) -> Result<Self, Error> {
        let (_, parsed) =
            X509Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
        Ok(Self(parsed))
    }

    pub fn subject(&self) -> String {
        printable(self.0.subject().to_string().as_bytes(), LONGEST_SUBJECT)
    }

    pub fn serial(&self) -> String {
        hex::encode(self.0.raw_serial())
    }

    /// In seconds since 1970.
    pub fn not_after(&self) -> u64 {
        self.0.validity().not_after.timestamp().try_into().unwrap_or(0)
    }

    /// With its algorithm.
    pub fn public_key(&self) -> &[u8] {
        self.0.public_key().raw
    }

    /// The DNS names that it is for, in lower case. A wildcard keeps its `*.`.
    pub fn names(&self) -> Vec<String> {
        let extension = self.0.subject_alternative_name().ok().flatten();
        let names = extension.iter().flat_map(|extension| &extension.value.general_names);
        let dns = |name: &GeneralName| match name {
            GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
            _ => None,
        };
        names.filter_map(dns).collect()
    }

    pub fn check_validity(&self, time: UnixTime) -> Result<(), Error> {
        let at = |seconds| UnixTime::since_unix_epoch(Duration::from_secs(seconds));
        let not_before = at(self.0.validity().not_before.timestamp().try_into().unwrap_or(0));
        let not_after = at(self.not_after());
        if time < not_before {
            Err(CertificateError::NotValidYetContext { time, not_before }.into())
        } else if time > not_after {
            Err(CertificateError::ExpiredContext { time, not_after }.into())
        } else {
            Ok(())
        }
    }
}
