//! Signals that come in numbers, or that mean nothing to the daemon.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::signal::Signal::{self, SIGHUP, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::stat::Mode;

use super::ECHO;
use crate::support::*;

#[test]
fn the_signals_of_log_rotation_are_logged_and_ignored() {
    let mut daemon = Daemon::start(ECHO);
    for signal in [SIGUSR1, SIGUSR2] {
        daemon.signal(signal);
        daemon.wait_for_log(&["ignored", signal.as_str()]);
        daemon.connect("front").round_trip("alive");
    }
    daemon.stop();
}

/// Sends `signals` one by one while a reload waits for its file, and then lets the reload finish.
fn signal_during_a_reload(daemon: &Daemon, signals: &[Signal]) {
    let (path, text) = (daemon.config_path(), fs::read(daemon.config_path()).unwrap());
    fs::remove_file(&path).unwrap();
    nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
    daemon.signal(SIGHUP);
    let open = || File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&path).ok();
    let mut pipe = wait_for("the reload to begin", open);
    daemon.write_config(ECHO);
    let mut marks = 0;
    for &signal in signals {
        daemon.signal(signal);
        // The second mark is handled in a later round than the signal, whatever their numbers.
        for _ in 0..2 {
            daemon.signal(SIGUSR1);
            marks += 1;
            wait_until("the mark", || daemon.log_lines(&["SIGUSR1"]).len() == marks);
        }
    }
    pipe.write_all(&text).unwrap();
}

#[test]
fn waiting_reloads_merge() {
    let mut daemon = Daemon::start(ECHO);
    signal_during_a_reload(&daemon, &[SIGHUP; 100]);
    wait_until("the merged reload", || daemon.status().reloads_ok >= 2);
    daemon.control().reload().unwrap();
    daemon.stop();
    assert_eq!(daemon.log_lines(&["reloaded"]).len(), 3);
}

#[test]
fn a_stop_comes_before_waiting_reloads() {
    let mut daemon = Daemon::start(ECHO);
    signal_during_a_reload(&daemon, &[&[SIGHUP; 100][..], &[SIGTERM]].concat());
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
    assert_eq!(daemon.log_lines(&["reloaded"]).len(), 1);
}
