//! The spool that the first release with one has written. Every later release must drain it.

use super::*;
use crate::frames::traffic::all_written;
use crate::support::wait_until;

#[test]
fn a_spool_of_version_1_drains() {
    let (state, collectors) = (State::new(), Collector::several::<2>());
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compatibility/spool-1");
    assert!(
        Command::new("cp").arg("-r").arg(fixture).arg(state.folder()).status().unwrap().success()
    );
    let [a, b] = collectors.each_ref().map(Collector::address);
    let servers = format!("[{{ name = 'a', address = '{a}' }}, {{ name = 'b', address = '{b}' }}]");
    let daemon = state.start(&config([], "balance = 'hash'").replace("[]", &servers));
    assert_eq!(all_written(&daemon, 12).spool.unwrap().bytes_damaged, 0);
    let expected = [
        "any 1\r\nany 2\r\nany 4\r\nchosen 1|chosen 2|chosen 4|copy 1\ncopy 2\n",
        "any 3\r\nchosen 3|copy 1\ncopy 2\n",
    ];
    for (collector, expected) in collectors.iter().zip(expected) {
        wait_until("the frames", || collector.bytes().len() >= expected.len());
        let text = String::from_utf8(collector.bytes()).unwrap();
        let mut frames: Vec<_> = text.split_inclusive(['\n', '|']).collect();
        frames.sort();
        assert_eq!(frames.concat(), expected);
    }
}
