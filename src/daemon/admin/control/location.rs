//! Where the control socket is.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const FILE_NAME: &str = "control.sock";
/// The runtime directory of the shipped unit, as seen from outside the service.
const UNIT_DIRECTORY: &str = "/run/pipewright";

/// The socket that a daemon under systemd always serves, whatever its config says, so that
/// `systemctl reload` can reach it.
pub fn runtime_socket() -> Option<PathBuf> {
    socket_in(env::var_os("RUNTIME_DIRECTORY"))
}

/// The socket that a command talks to. `named` is from `--control`, else from the config.
pub fn locate(named: Option<PathBuf>) -> Option<PathBuf> {
    named.or_else(runtime_socket).or_else(|| {
        let path = Path::new(UNIT_DIRECTORY).join(FILE_NAME);
        // If permissions hide the path, try it anyway, because connecting gives the more useful
        // error.
        path.try_exists().unwrap_or(true).then_some(path)
    })
}

/// systemd joins several directories with colons.
fn socket_in(directories: Option<OsString>) -> Option<PathBuf> {
    let first = env::split_paths(&directories?).next()?;
    first.is_absolute().then(|| first.join(FILE_NAME))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_runtime_directory_holds_the_socket() {
        assert_eq!(socket_in(Some("/a:/b".into())), Some("/a/control.sock".into()));
        assert_eq!(socket_in(Some("".into())), None);
        assert_eq!(socket_in(None), None);
    }
}
