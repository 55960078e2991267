//! Notices when the config file's content changes, for `run --watch`.
//!
//! It polls the path, so it detects any kind of change: a write in place, a rename over the file,
//! or a swapped symlink anywhere along the path.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Content that stays the same over this many polls is taken to be completely written.
const STABLE_POLLS: u32 = 4;
const MAX_BYTES: u64 = 16 << 20;

/// Watches until it is dropped.
pub struct Watcher {
    loaded: Sender<String>,
}

impl Watcher {
    /// `loaded` is the text of the running config, so a change made since it was read is detected.
    /// `on_change` is called once for each stable text that differs from it, on the watcher's
    /// thread.
    pub fn start(
        path: PathBuf,
        loaded: String,
        mut on_change: impl FnMut(String) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, loads) = mpsc::channel();
        let mut changes = Changes::since(loaded);
        thread::Builder::new().name("watch".into()).spawn(move || {
            loop {
                match loads.recv_timeout(POLL_INTERVAL) {
                    Ok(text) => changes.set_loaded(text),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => match changes.observe(read(&path)) {
                        Some(Ok(text)) => on_change(text),
                        Some(Err(error)) => {
                            tracing::warn!(path = %path.display(), error, "cannot read the watched config");
                        }
                        None => {}
                    },
                }
            }
        })?;
        Ok(Self { loaded: sender })
    }

    /// Call this after every successful reload, whatever triggered it.
    pub fn loaded(&self, text: String) {
        let _ = self.loaded.send(text);
    }
}

/// The file's text, or why there is none.
type Content = Result<String, String>;

fn read(path: &Path) -> Content {
    let metadata = fs::metadata(path).map_err(|error| error.to_string())?;
    // Opening a pipe would block.
    if !metadata.is_file() || metadata.len() > MAX_BYTES {
        return Err(format!("it is not a regular file of at most {MAX_BYTES} bytes"));
    }
    match File::open(path).and_then(|file| io::read_to_string(file.take(MAX_BYTES))) {
        // A slow `generate > config` leaves the file empty until its output arrives.
        Ok(text) if text.is_empty() => Err("it is empty".into()),
        content => content.map_err(|error| error.to_string()),
    }
}

struct Changes {
    loaded: String,
    seen: Content,
    /// How many polls in a row have given `seen`.
    polls: u32,
}

impl Changes {
    fn since(loaded: String) -> Self {
        Self { seen: Ok(loaded.clone()), loaded, polls: 0 }
    }

    fn set_loaded(&mut self, text: String) {
        if text != self.loaded {
            *self = Self::since(text);
        }
    }

    /// Returns the content at the one poll at which it becomes stable, unless it is loaded already.
    fn observe(&mut self, content: Content) -> Option<Content> {
        if content != self.seen {
            (self.seen, self.polls) = (content, 0);
        }
        self.polls = self.polls.saturating_add(1);
        let has_changed = self.polls == STABLE_POLLS && self.seen.as_ref() != Ok(&self.loaded);
        has_changed.then(|| self.seen.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Each letter is the file's content at one poll.
    fn reported(changes: &mut Changes, polls: &str) -> String {
        let stable = polls.chars().filter_map(|text| changes.observe(Ok(text.into())));
        stable.map(Result::unwrap).collect()
    }

    #[test]
    fn only_stable_content_is_reported_and_only_once() {
        assert_eq!(reported(&mut Changes::since("a".into()), "aaaaabbbcddddddddd"), "d");
    }

    #[test]
    fn undoing_a_rejected_edit_needs_no_reload() {
        assert_eq!(reported(&mut Changes::since("a".into()), "bbbbaaaabbbb"), "bb");
    }

    #[test]
    fn the_baseline_is_what_was_loaded() {
        let mut changes = Changes::since("a".into());
        assert_eq!(reported(&mut changes, "aaaaab"), "");
        changes.set_loaded("b".into());
        assert_eq!(reported(&mut changes, "bbbbbaaaa"), "a");
    }

    #[test]
    fn a_swapped_symlink_and_a_rename_are_both_seen() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        let publish = |version: &str| {
            fs::create_dir(at(version)).unwrap();
            fs::write(at(version).join("config"), version).unwrap();
            symlink(version, at("next")).unwrap();
            fs::rename(at("next"), at("data")).unwrap();
        };
        publish("one");
        symlink("data/config", at("config")).unwrap();
        let (sender, changes) = mpsc::channel();
        let watcher =
            Watcher::start(at("config"), "one".into(), move |text| sender.send(text).unwrap());
        let next = || changes.recv_timeout(Duration::from_secs(20));

        publish("two");
        assert_eq!(next().unwrap(), "two");
        fs::write(at("draft"), "three").unwrap();
        fs::rename(at("draft"), at("config")).unwrap();
        assert_eq!(next().unwrap(), "three");
        drop(watcher);
        assert_eq!(next(), Err(RecvTimeoutError::Disconnected));
    }
}
