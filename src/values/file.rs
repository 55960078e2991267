//! Reading a small file whose path comes from the config.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::size::{MIB, Size};

const LARGEST_FILE: Size = Size(MIB);

/// The error names the file.
pub fn read_named_file(path: &Path) -> Result<Vec<u8>, String> {
    match read_at_most(path, LARGEST_FILE.0 + 1) {
        Ok(bytes) if bytes.len() <= LARGEST_FILE.0 => Ok(bytes),
        Ok(_) => Err(format!("`{}` is larger than {LARGEST_FILE}", path.display())),
        Err(error) => Err(format!("cannot read `{}`: {error}", path.display())),
    }
}

pub fn read_at_most(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // Without the flag, a named pipe would hold up a start or a reload for ever.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    file.take(most as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
