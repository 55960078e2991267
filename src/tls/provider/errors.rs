//! rustls's errors in an operator's words. "It" is the peer.

use std::io;
use std::time::{Duration, SystemTime};

use rustls::pki_types::UnixTime;
use rustls::{AlertDescription as Alert, CertificateError, Error, PeerIncompatible};

use crate::values::printable;

/// A certificate can list any number of names.
const LONGEST_MESSAGE: usize = 300;
/// The last second of the year 9999, past which a date cannot be shown.
const LAST_DATE: u64 = 253_402_300_799;

pub fn explain(error: Error) -> io::Error {
    let words = match error {
        Error::InvalidCertificate(error) => format!("its certificate {}", fault_of(error)),
        Error::NoCertificatesPresented => "it has no certificate".into(),
        Error::AlertReceived(Alert::CertificateRequired) => {
            "it requires a client certificate".into()
        }
        Error::AlertReceived(
            alert @ (Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::UnknownCA),
        ) => format!("it refused our certificate, with the alert {alert:?}"),
        Error::AlertReceived(alert) => format!("it sent the alert {alert:?}"),
        Error::NoApplicationProtocol => "it offers none of the protocols in `alpn`".into(),
        Error::PeerIncompatible(
            PeerIncompatible::Tls12NotOffered
            | PeerIncompatible::Tls12NotOfferedOrEnabled
            | PeerIncompatible::SupportedVersionsExtensionRequired
            | PeerIncompatible::SignatureAlgorithmsExtensionRequired
            | PeerIncompatible::ServerDoesNotSupportTls12Or13,
        ) => "its version of TLS is too old".into(),
        other => other.to_string(),
    };
    io::Error::new(io::ErrorKind::InvalidData, printable(words.as_bytes(), LONGEST_MESSAGE))
}

fn fault_of(error: CertificateError) -> String {
    let date = |time: UnixTime| {
        let since = Duration::from_secs(time.as_secs().min(LAST_DATE));
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since)
    };
    match error {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "is not from a trusted issuer".into()
        }
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("expired at {}", date(not_after))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            format!("is not valid before {}", date(not_before))
        }
        CertificateError::NotValidForNameContext { expected, presented } => {
            let names = if presented.is_empty() { "empty".into() } else { presented.join(", ") };
            format!("is not for the name {}; its subjectAltName is {names}", expected.to_str())
        }
        // rustls passes these on only as text.
        CertificateError::Other(other) => match &*other.to_string() {
            "CaUsedAsEndEntity" => "is self-signed or a CA's, and is not itself trusted".into(),
            "UnsupportedCertVersion" => {
                "is not of X.509 version 3; issue it with extensions".into()
            }
            other => format!("is refused: {other}"),
        },
        other => format!("is refused: {other}"),
    }
}
