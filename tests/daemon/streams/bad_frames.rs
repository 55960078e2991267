//! A bad frame closes its connection, but the frames before it are delivered.

use std::net::Shutdown;
use std::thread;

use super::fixture::*;
use crate::support::*;

struct Fault {
    framer: &'static str,
    good: &'static [u8],
    bad: &'static [u8],
    reason: &'static str,
    logged: &'static str,
}

const FAULTS: [Fault; 3] = [
    Fault {
        framer: "{ type = 'line', max_frame = 16 }",
        good: b"a good line\r\n",
        bad: b"a line that is far too long\n",
        reason: "oversize",
        logged: "oversize frame",
    },
    Fault {
        framer: "'length_field'",
        good: b"\0\0\0\x09some data",
        bad: b"\xff\xff\xff\xff",
        reason: "oversize",
        logged: "oversize frame",
    },
    Fault {
        framer: "'json'",
        good: b"{\"good\":true}\n",
        bad: b"stray",
        reason: "corrupt",
        logged: "corrupt frame",
    },
];
const GOOD_FRAMES: usize = 20_000;

impl Fault {
    /// Sends good frames, the bad one, and much more, which the daemon must not answer with a reset.
    fn send(&self, sender: &Stream) {
        sender.put([&self.good.repeat(GOOD_FRAMES), self.bad].concat());
        let _ = sender.send(&self.good.repeat(GOOD_FRAMES));
    }

    fn assert_reported(&self, daemon: &Daemon) {
        let offset = format!("offset={}", self.good.len() * GOOD_FRAMES);
        daemon.wait_for_log(&[self.logged, "peer=", &offset, "reason="]);
        daemon.wait_for_closed("front", self.reason, 1);
        assert_eq!(count(&daemon.listener("front").frames_dropped, self.reason), 1);
    }
}

#[test]
fn echo_still_answers_the_frames_before_a_bad_one() {
    for (fault, family) in FAULTS.iter().flat_map(|f| [(f, Family::Tcp), (f, Family::Unix)]) {
        let (bind, framer) = (bind_address(family), fault.framer);
        let daemon = Daemon::start(&format!(
            "[listener.front]\nbind = '{bind}'\npipeline = [{framer}, 'echo']"
        ));
        let bystander = daemon.connect("front");
        let client =
            connect_with(&daemon.address("front"), |socket| socket.set_recv_buffer_size(4 * KIB));
        thread::scope(|scope| {
            scope.spawn(|| fault.send(&client));
            client.expect(fault.good.repeat(GOOD_FRAMES));
            assert_eq!(client.drain().0, b"");
        });
        fault.assert_reported(&daemon);
        bystander.round_trip(fault.good);
    }
}

#[test]
fn forward_still_delivers_both_ways_what_came_before_a_bad_frame() {
    let cases = Case::all().filter(|case| case.mode == Mode::Lines && !case.is_chained);
    each(cases, 2, |case| {
        for fault in &FAULTS {
            let (server, bind) = (server(case.server), bind_address(case.client));
            let daemon = Daemon::start(&format!(
                "[listener.front]\nbind = '{bind}'\n\
                 pipeline = [{}, {{ type = 'forward', to = '{}' }}]",
                fault.framer,
                server.address()
            ));
            let open = || case.by_role(daemon.connect("front"), server.accept());
            let ((sender, receiver), bystander) = (open(), open());
            receiver.put(fault.good);
            sender.peek(&mut [std::mem::MaybeUninit::uninit()]).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| fault.send(&sender));
                assert!(receiver.rest() == fault.good.repeat(GOOD_FRAMES));
            });
            // Until a server ends, its client waits for replies.
            let _ = receiver.shutdown(Shutdown::Write);
            assert_eq!(sender.drain().0, fault.good);
            fault.assert_reported(&daemon);
            transfer(&bystander.0, &bystander.1, fault.good);
        }
    });
}

#[test]
fn an_unfinished_frame_is_never_passed_on() {
    let daemon = Daemon::start(
        "[listener.front]\nbind = '127.0.0.1:0'\n\
         pipeline = [{ type = 'line', frame_timeout = '500ms' }, 'echo']",
    );
    let [ended, stalled] = ["ended", "stalled"].map(|tail| {
        let client = daemon.connect("front");
        client.put(format!("whole\n{tail}"));
        client
    });
    ended.finish();
    assert_eq!((ended.rest(), stalled.rest()), (b"whole\n".into(), b"whole\n".into()));
    daemon.wait_for_closed("front", "frame_timeout", 1);
    assert_eq!(count(&daemon.listener("front").frames_dropped, "unfinished"), 2);
    daemon.wait_for_log(&["unfinished frame", "offset=6"]);
}
