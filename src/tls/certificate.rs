//! What operators are told about a certificate of the config.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Certificate {
    pub file: PathBuf,
    pub subject: String,
    /// In hexadecimal.
    pub serial: String,
    /// In seconds since 1970.
    pub not_after: u64,
}

impl Certificate {
    const NOTICE: Duration = Duration::from_secs(14 * 24 * 60 * 60);

    /// A warning, if it has expired or will within 14 days.
    pub fn warning(&self, now: SystemTime) -> Option<String> {
        let end = SystemTime::UNIX_EPOCH + Duration::from_secs(self.not_after);
        (end < now + Self::NOTICE).then(|| {
            let (file, subject) = (self.file.display(), &self.subject);
            let verb = if end < now { "expired" } else { "expires" };
            let date = humantime::format_rfc3339_seconds(end);
            format!("the certificate `{subject}` in `{file}` {verb} at {date}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_starts_14_days_before_the_end() {
        const DAY: u64 = 24 * 60 * 60;
        let (subject, serial) = ("CN=a".into(), "01".into());
        let certificate =
            Certificate { file: "a.pem".into(), subject, serial, not_after: 20 * DAY };
        let at =
            |seconds| certificate.warning(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
        assert_eq!(at(6 * DAY), None);
        assert_eq!(
            at(6 * DAY + 1).unwrap(),
            "the certificate `CN=a` in `a.pem` expires at 1970-01-21T00:00:00Z"
        );
        assert!(at(20 * DAY + 1).unwrap().contains("expired at"));
    }
}
