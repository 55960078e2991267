//! `spool`: lists, prints or removes the frames in a stopped daemon's folder.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;

use super::failure::Failure;
use super::remote::{colour, print_json};
use super::table::Column::{Left, Right};
use super::table::{Table, escaped};
use super::units::{age, bytes, count};
use crate::config::state_directory;
use crate::daemon::admin::report::byte_string;
use crate::upstream::spool::{Backlog, Block, Damage, Destination, Offline, find_spools};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show how many frames wait, for which servers, and since when
    List {
        /// A spool, or a folder of spools [default: $STATE_DIRECTORY, else /var/lib/pipewright]
        #[arg(value_hint = clap::ValueHint::DirPath)]
        folder: Option<PathBuf>,
        /// Print JSON, one value a line
        #[arg(long)]
        json: bool,
    },
    /// Print the payloads, one a line, with unprintable bytes escaped
    Dump {
        #[command(flatten)]
        selection: Selection,
        /// Print each payload as it is, and a newline
        #[arg(long, conflicts_with = "json")]
        raw: bool,
        /// Print JSON, one value a line
        #[arg(long)]
        json: bool,
    },
    /// Remove the frames, which are then never sent
    Purge(Selection),
}

#[derive(clap::Args)]
pub struct Selection {
    /// The spool's folder
    #[arg(value_hint = clap::ValueHint::DirPath)]
    folder: PathBuf,
    /// Only the frames that wait for this server, as `spool list` names it
    #[arg(long)]
    server: Option<String>,
}

/// The state directory of the shipped unit and image.
const DEFAULT_FOLDER: &str = "/var/lib/pipewright";

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::List { folder, json } => {
            list(&folder.or_else(state_directory).unwrap_or(DEFAULT_FOLDER.into()), json)
        }
        Command::Dump { selection, raw, json } => dump(&selection, raw, json),
        Command::Purge(selection) => purge(&selection),
    }
}

fn unusable(folder: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Runtime(format!("cannot use the spool {}: {error}", folder.display()))
}

fn server_of(backlog: &Backlog) -> Option<&str> {
    backlog.destination.server().map(|server| &**server)
}

fn list(folder: &Path, json: bool) -> Result<(), Failure> {
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for dir in find_spools(folder).map_err(unusable(folder))? {
        let backlogs = Offline::open(&dir).and_then(|spool| spool.backlogs());
        let backlogs = backlogs.map_err(|error| failures.push(unusable(&dir)(error)));
        for backlog in backlogs.iter().flatten() {
            let oldest =
                backlog.oldest().map_or(0, |it| Block::now().saturating_sub(it)) as f64 / 1e3;
            let (dir, server) = (dir.display().to_string(), server_of(backlog));
            let are_copies = matches!(backlog.destination, Destination::Only(_));
            let framer = Some(&*backlog.inherited).filter(|it| !it.is_empty());
            if json {
                print_json(&json!({
                    "dir": dir, "server": server, "copies": are_copies, "framer": framer,
                    "frames": backlog.frames(), "bytes": backlog.bytes(), "oldest_age_seconds": oldest,
                }))?;
            }
            let server =
                server.unwrap_or("any").to_owned() + if are_copies { " (copies)" } else { "" };
            let (frames, size) = (count(backlog.frames()), bytes(backlog.bytes()));
            rows.push(
                [dir, server, frames, size, age(oldest), framer.unwrap_or("-").into()]
                    .map(Into::into),
            );
        }
    }
    #[rustfmt::skip]
    let columns = [
        Left("FOLDER"), Left("SERVER"), Right("FRAMES"), Right("ON DISK"), Right("OLDEST"), Left("LISTENER'S FRAMER"),
    ];
    match (json, rows.is_empty()) {
        (false, false) => Table::new(columns, rows).write(&mut io::stdout(), colour())?,
        (false, true) if failures.is_empty() => {
            writeln!(io::stdout(), "no frames are spooled in {}", folder.display())?
        }
        _ => {}
    }
    let last = failures.pop();
    failures.iter().for_each(|failure| _ = writeln!(io::stderr(), "{failure}"));
    last.map_or(Ok(()), Err)
}

impl Selection {
    fn open(&self) -> Result<(Offline, Vec<Backlog>), Failure> {
        let (folder, shown) = (&self.folder, self.folder.display());
        if find_spools(folder).map_err(unusable(folder))? != [folder.clone()] {
            return Err(Failure::Runtime(format!(
                "{shown} is not a spool; `pipewright spool list {shown}` shows those in it"
            )));
        }
        let spool = Offline::open(folder).map_err(unusable(folder))?;
        let mut backlogs = spool.backlogs().map_err(unusable(folder))?;
        if let Some(server) = &self.server {
            backlogs.retain(|backlog| server_of(backlog) == Some(server));
            if backlogs.is_empty() {
                return Err(Failure::Runtime(format!("no frames in {shown} wait for `{server}`")));
            }
        }
        Ok((spool, backlogs))
    }
}

#[derive(Serialize)]
struct Dumped<'a> {
    server: Option<&'a str>,
    #[serde(with = "byte_string")]
    payload: &'a [u8],
}

fn dump(selection: &Selection, raw: bool, json: bool) -> Result<(), Failure> {
    let ((spool, backlogs), mut is_damaged) = (selection.open()?, false);
    let mut report = |Damage { file, frames, bytes }| {
        is_damaged |= frames > 0;
        let file = escaped(&file);
        let _ = writeln!(
            io::stderr(),
            "warning: {file}: skipped {bytes} damaged bytes, with {frames} known frames"
        );
    };
    let mut out = BufWriter::new(io::stdout().lock());
    for mut backlog in backlogs {
        while let Some(blocks) =
            spool.read(&mut backlog, &mut report).map_err(unusable(&selection.folder))?
        {
            for payload in blocks.iter().flat_map(Block::payloads) {
                match (raw, json) {
                    (true, _) => out.write_all(payload)?,
                    (_, true) => serde_json::to_writer(
                        &mut out,
                        &Dumped { server: server_of(&backlog), payload },
                    )
                    .map_err(io::Error::from)?,
                    _ => write!(out, "{}", payload.escape_ascii())?,
                }
                writeln!(out)?;
            }
        }
    }
    out.flush()?;
    match is_damaged {
        true => Err(Failure::Runtime("some frames are damaged, and were left out".into())),
        false => Ok(()),
    }
}

fn purge(selection: &Selection) -> Result<(), Failure> {
    let (mut spool, backlogs) = selection.open()?;
    backlogs.iter().try_for_each(|it| spool.purge(it)).map_err(unusable(&selection.folder))?;
    let frames = count(backlogs.iter().map(Backlog::frames).sum());
    Ok(writeln!(io::stdout(), "removed {frames} frames from {}", selection.folder.display())?)
}
