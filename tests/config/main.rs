//! The config and the commands that need no daemon, tested through the real binary.

mod commands;
mod diagnostics;
mod framers;
mod health;
mod include;
mod mutations;
mod pipelines;
mod plan;
mod requests;
mod rewriting;
mod routes;
mod shipped;
mod spellings;
mod spools;
#[cfg(not(feature = "tls"))]
mod without_tls;

use std::fs;
use std::process::Command;

/// Put in a test's config just before the text that a diagnostic must point at.
const MARK: char = '§';

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

fn pipewright(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pipewright"));
    command.args(args).env_remove("PIPEWRIGHT_CONFIG").env_remove("STATE_DIRECTORY");
    command
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    Outcome {
        code: output.status.code().expect("it was killed by a signal"),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// Runs `check` on a file that is always named `test.toml`.
fn check_with(config: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("test.toml"), config).unwrap();
    let mut command = pipewright(&["check", "-c", "test.toml"]);
    run(command.current_dir(&directory).envs(variables.iter().copied()))
}

fn check(config: impl AsRef<[u8]>) -> Outcome {
    check_with(config, &[])
}

/// `test.toml:LINE:COLUMN` for each mark.
fn marked_positions(marked: &str) -> Vec<String> {
    let place = |(at, _)| {
        let before = marked[..at].replace(MARK, "");
        let column = before.rsplit('\n').next().unwrap().chars().count() + 1;
        format!("test.toml:{}:{column}", before.split('\n').count())
    };
    marked.match_indices(MARK).map(place).collect()
}

/// Asserts that errors are reported at the marks and nowhere else, and that one contains `reason`.
#[track_caller]
fn assert_errors(marked: &str, reason: &str) {
    let Outcome { code, stdout, stderr } = check(marked.replace(MARK, ""));
    let places: Vec<_> =
        stderr.lines().filter_map(|line| line.trim().strip_prefix("--> ")).collect();
    assert_eq!(places, marked_positions(marked), "{marked}\n{stderr}");
    assert!(stderr.contains(reason), "no `{reason}` for\n{marked}\n{stderr}");
    assert_eq!((code, &*stdout), (78, ""), "{marked}");
}

#[track_caller]
fn assert_warning(marked: &str, reason: &str) {
    let Outcome { code, stderr, .. } = check(marked.replace(MARK, ""));
    let start = format!("warning: {}: ", marked_positions(marked)[0]);
    assert!(stderr.starts_with(&start) && stderr.contains(reason), "{marked}\n{stderr}");
    assert_eq!((code, stderr.lines().count()), (0, 1), "{marked}\n{stderr}");
}

/// Returns the tree that `check` prints.
#[track_caller]
fn assert_valid(config: &str) -> String {
    let Outcome { code, stdout, stderr } = check(config);
    assert_eq!((code, &*stderr), (0, ""), "{config}");
    stdout
}

fn listener(name: &str, bind: &str, pipeline: &str) -> String {
    format!("[listener.{name}]\nbind = {bind}\npipeline = {pipeline}\n")
}
