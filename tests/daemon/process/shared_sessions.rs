//! The UDP addresses of one listener share its `max_connections`.

use super::{LineCounter, per_frame};
use crate::proxying::helpers::Udp;
use crate::support::*;

#[test]
fn a_full_address_makes_room_for_another() {
    for (workers, cap) in [(1, 20), (2, 20), (2, 1)] {
        let lines = LineCounter::start();
        let listener = per_frame("BOTH", lines.server.address())
            .replace("'BOTH'", "['udp://127.0.0.1:0', 'udp://127.0.0.1:0']");
        let daemon = Daemon::start(&format!(
            "{listener}max_connections = {cap}\n[runtime]\nworker_threads = {workers}"
        ));
        let mut sent = 0;
        for address in daemon.listener("front").addresses {
            let address = address.strip_prefix("udp://").unwrap().parse().unwrap();
            let sources: Vec<_> = (0..50).map(|_| Udp::client_of(address)).collect();
            sources.iter().for_each(|source| source.put("line\n"));
            sent += sources.len();
            lines.wait_for(sent);
            wait_until("the cap to hold", || daemon.listener("front").connections_open <= cap);
        }
    }
}
