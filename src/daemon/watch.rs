//! Notices when the content of the config's files changes, for `run --watch`.
//!
//! It polls the path, so it detects any kind of change: a write in place, a rename over the file,
//! or a swapped symlink anywhere along the path.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use crate::config::{Files, read_regular_file};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Content that stays the same over this many polls is taken to be completely written.
const STABLE_POLLS: u32 = 4;

/// Watches until it is dropped.
pub struct Watcher {
    loaded: Sender<Files>,
}

impl Watcher {
    /// `loaded` is the text of the running config, so a change made since it was read is detected.
    /// `on_change` is called once for each stable text that differs from it, on the watcher's
    /// thread.
    pub fn start(
        path: PathBuf,
        loaded: Files,
        mut on_change: impl FnMut(Files) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, loads) = mpsc::channel();
        let mut changes = Changes::since(loaded);
        thread::Builder::new().name("watch".into()).spawn(move || {
            loop {
                match loads.recv_timeout(POLL_INTERVAL) {
                    Ok(files) => changes.set_loaded(files),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => match changes.observe(read(&path, &changes)) {
                        Some(Ok(files)) => on_change(files),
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
    pub fn loaded(&self, files: Files) {
        let _ = self.loaded.send(files);
    }
}

/// The config's texts, or why there are none.
type Content = Result<Files, String>;

fn read(path: &Path, changes: &Changes) -> Content {
    let files = Files::including(Some(path), read_regular_file(path)?, changes.seen.as_ref().ok());
    // A slow `generate > file` leaves the file empty until its output arrives.
    let had_text = |path: &PathBuf| {
        changes.loaded.included().any(|loaded| loaded.0 == *path && !loaded.1.is_empty())
    };
    let emptied = files.included().find(|(path, text)| text.is_empty() && had_text(path));
    match emptied {
        _ if files.main.is_empty() => Err("it is empty".into()),
        Some((path, _)) => Err(format!("{} is empty now; remove it, or reload", path.display())),
        None => Ok(files),
    }
}

struct Changes {
    loaded: Files,
    seen: Content,
    /// How many polls in a row have given `seen`.
    polls: u32,
}

impl Changes {
    fn since(loaded: Files) -> Self {
        Self { seen: Ok(loaded.clone()), loaded, polls: 0 }
    }

    fn set_loaded(&mut self, files: Files) {
        if files != self.loaded {
            *self = Self::since(files);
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
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    fn files(main: impl Into<String>) -> Files {
        Files { main: main.into(), ..Files::default() }
    }

    /// Each letter is the file's content at one poll.
    fn reported(changes: &mut Changes, polls: &str) -> String {
        let stable = polls.chars().filter_map(|text| changes.observe(Ok(files(text))));
        stable.map(|files| files.unwrap().main).collect()
    }

    #[test]
    fn only_stable_content_is_reported_and_only_once() {
        assert_eq!(reported(&mut Changes::since(files("a")), "aaaaabbbcddddddddd"), "d");
    }

    #[test]
    fn undoing_a_rejected_edit_needs_no_reload() {
        assert_eq!(reported(&mut Changes::since(files("a")), "bbbbaaaabbbb"), "bb");
    }

    #[test]
    fn the_baseline_is_what_was_loaded() {
        let mut changes = Changes::since(files("a"));
        assert_eq!(reported(&mut changes, "aaaaab"), "");
        changes.set_loaded(files("b"));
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
        let watcher = Watcher::start(at("config"), files("one"), move |files| {
            sender.send(files.main).unwrap()
        });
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
