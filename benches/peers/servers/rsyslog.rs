//! rsyslog relaying lines unchanged, through a disk-assisted queue.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{Kind, Server, Tuning, first_line, locate};
use crate::Result;
use crate::scenario::Addresses;

pub const ARGUMENTS: &[&str] = &["-n", "-iNONE", "-f"];

/// The queue's files are this, a dot and a number.
const QUEUE_FILE: &str = "queue";
/// Each message in them starts so.
const MESSAGE_START: &[u8] = b"<Obj:1:msg:";

pub fn find() -> Result<Server> {
    let path = locate("rsyslogd")?;
    let banner = first_line(Command::new(&path).arg("-v"))?;
    let version = banner.split_whitespace().nth(1).unwrap_or(&banner).to_owned();
    Ok(Server { kind: Kind::Rsyslog, name: "rsyslog".to_owned(), version, path })
}

pub fn config(tuning: Tuning, addresses: &Addresses, directory: &Path) -> String {
    // The queue uses the disk only when its memory is nearly full, and is fastest if it never is.
    let in_memory = if tuning == Tuning::Best { 1_000_000 } else { 40_000 };
    let (listener, backend) = (addresses.listeners[0], addresses.backends[0]);
    format!(
        r#"global(workDirectory="{}")
module(load="imtcp")
template(name="unchanged" type="string" string="%rawmsg%\n")
input(type="imtcp" address="{}" port="{}" ruleset="relay")
ruleset(name="relay" queue.type="FixedArray" queue.size="100000" queue.dequeueBatchSize="2048") {{
  action(type="omfwd" protocol="tcp" target="{}" port="{}" template="unchanged"
    action.resumeRetryCount="-1" action.resumeInterval="1"
    queue.type="FixedArray" queue.size="{in_memory}" queue.dequeueBatchSize="2048"
    queue.filename="{QUEUE_FILE}" queue.maxFileSize="8m" queue.saveOnShutdown="on")
}}
"#,
        directory.display(),
        listener.ip(),
        listener.port(),
        backend.ip(),
        backend.port(),
    )
}

pub fn lines_on_disk(directory: &Path) -> Result<usize> {
    let mut lines = 0;
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.file_stem().is_some_and(|stem| stem == QUEUE_FILE) {
            lines += memchr::memmem::find_iter(&fs::read(path)?, MESSAGE_START).count();
        }
    }
    Ok(lines)
}
