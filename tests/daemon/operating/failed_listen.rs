//! A socket that is bound, but that its loop cannot watch.

use super::tools::*;
use crate::support::*;

#[test]
#[ignore = "needs strace"]
fn a_listen_that_fails_in_a_reload_is_tried_again() {
    let config = |names: &[&str]| {
        let listeners = names.iter().map(|name| listener(name, "127.0.0.1:0", "'echo'"));
        listeners.collect::<String>() + "[runtime]\nworker_threads = 1\n"
    };
    for reloads_again in [true, false] {
        // Calls are counted for each thread, and only the boss makes a third: for `b`.
        let fault = ["-e", "trace=epoll_ctl", "-e", "inject=epoll_ctl:error=ENOSPC:when=3"];
        let strace = Launch::new(&config(&["a"])).prefix(&["strace", "-f", "-o", "calls"]);
        let daemon = strace.prefix(&fault).start();
        let notes = daemon.reload(&config(&["a", "b"])).unwrap();
        assert!(notes[0].contains("listener `b` cannot serve"), "{notes:?}");
        if reloads_again {
            assert_eq!(daemon.control().reload().unwrap(), [""; 0]);
        }
        daemon.connect("b").round_trip("served");
    }
}
