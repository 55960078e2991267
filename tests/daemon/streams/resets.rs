//! A reset must be passed on as a reset, after the data that came before it.

use std::io::ErrorKind::ConnectionReset;
use std::thread;
use std::time::Duration;

use super::fixture::*;
use crate::support::*;

/// A Unix socket is reset by closing it with input unread.
fn abort(case: Case, sender: Stream, receiver: &Stream) {
    if case.sender_family() == Family::Unix {
        receiver.put("unread\n");
        sender.peek(&mut [std::mem::MaybeUninit::uninit()]).unwrap();
    }
    sender.reset();
}

/// The daemon has no way to reset a Unix socket.
fn expected_end(case: Case) -> Option<std::io::ErrorKind> {
    (case.receiver_family() == Family::Tcp).then_some(ConnectionReset)
}

fn reason(case: Case) -> String {
    format!("{}_reset", case.sender_name())
}

#[test]
fn a_reset_arrives_as_a_reset_after_its_data() {
    each(Case::all(), 3, |case| {
        let fixture = Fixture::start(case);
        for is_bulk in [false, true] {
            let ((sender, receiver), last) = (fixture.open(), random_lines(1, KIB));
            if is_bulk {
                fixture.warm_up(&sender, &receiver);
            }
            sender.put(&last);
            abort(case, sender, &receiver);
            receiver.expect(&last);
            assert_eq!(receiver.drain(), (vec![], expected_end(case)));
        }
        fixture.daemon.wait_for_closed("front", &reason(case), 2);
        fixture.daemon.wait_for_log(&[&format!("connection broken by the {}", case.sender_name())]);
        fixture.wait_until_empty();
        fixture.assert_spliced_only_if_it_may();
    });
}

#[test]
fn a_reset_waits_for_a_slow_reader() {
    each(Case::all(), 6, |case| {
        let fixture = Fixture::start(case);
        let ((sender, receiver), last) =
            (fixture.open_with_small_window(), random_lines(2, 48 * KIB));
        sender.put(&last);
        // A reset discards the sender's unsent data, so wait until the daemon has it all.
        wait_until("the daemon to read it all", || {
            let front = fixture.daemon.listener("front");
            front.bytes_in.max(front.bytes_out) == last.len() as u64
        });
        abort(case, sender, &receiver);
        thread::sleep(Duration::from_millis(200));
        receiver.expect(&last);
        assert_eq!(receiver.drain(), (vec![], expected_end(case)));
    });
}

/// The daemon may then see the error on a write instead of a read.
#[test]
fn a_reset_in_the_middle_of_a_bulk_stream_toward_it_is_not_a_clean_end() {
    const ROUNDS: u64 = 8;
    let block = random_lines(3, MIB);
    each(Case::all().filter(|case| case.receiver_family() == Family::Tcp), 2, |case| {
        let fixture = Fixture::start(case);
        for round in 0..ROUNDS as usize {
            let (sender, receiver) = fixture.open();
            thread::scope(|scope| {
                scope.spawn(|| while sender.send(&block).is_ok() {});
                receiver.get(MIB / 2 + round * 100_000);
                receiver.reset();
            });
        }
        fixture.wait_until_empty();
        let reason = case.by_role("client_reset", "server_reset").1;
        assert_eq!(count(&fixture.daemon.listener("front").connections_closed, reason), ROUNDS);
    });
}

#[test]
fn a_reset_does_not_wait_forever_for_a_reader_that_has_stopped() {
    let cases = Case::all().filter(|case| case.sender_family() == Family::Tcp);
    each(cases.filter(|case| case.mode != Mode::Copy), 12, |case| {
        let fixture = Fixture::with(case, Settings::SMALL_BUFFERS);
        let (open, half_closed) = (fixture.open(), fixture.open());
        half_closed.1.finish();
        let receivers = [open, half_closed].map(|(sender, receiver)| {
            fixture.warm_up(&sender, &receiver);
            send_until_stalled(&sender, &random_lines(4, 64 * KIB), || has_stall(&fixture.daemon));
            (sender, receiver)
        });
        // After this, the half-closed connection is waiting on `half_close_timeout`, which is much
        // longer.
        thread::sleep(Duration::from_millis(1200));
        let receivers = receivers.map(|(sender, receiver)| {
            sender.reset();
            receiver
        });
        fixture.daemon.wait_for_closed("front", &reason(case), 2);
        fixture.wait_until_empty();
        assert!(fixture.daemon.listener("front").bytes_lost > 0);
        for receiver in receivers {
            assert_eq!(receiver.drain().1, expected_end(case));
        }
    });
}
