//! Filters that would hide errors by accident.

use super::ECHO;
use crate::support::*;

fn log_of_a_failed_reload(launch: Launch) -> String {
    let mut daemon = launch.start();
    daemon.reload("[listener.").unwrap_err();
    daemon.stop();
    daemon.log()
}

#[test]
fn errors_show_unless_they_are_turned_off() {
    let with_variable = |value| log_of_a_failed_reload(Launch::new(ECHO).env("RUST_LOG", value));
    let log = with_variable("warning");
    assert!(log.contains("reload failed") && log.contains("`warning`"), "{log}");
    for value in ["another_program=debug", "traffic", "warning,warn"] {
        let log = with_variable(value);
        assert!(log.contains("reload failed") && !log.contains("ready"), "{log}");
    }
    assert_eq!(with_variable("off"), "");

    let config = format!("{ECHO}[log]\nlevel = 'traffic=info'");
    assert!(log_of_a_failed_reload(Launch::new(&config)).contains("reload failed"));
}
