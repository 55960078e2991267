//! A TCP urgent byte is not part of the stream. It ends a read or a splice early, and must not
//! stall the stream.

use std::thread;

use nix::sys::signal::Signal;

use super::fixture::*;
use crate::support::*;

fn from_tcp() -> impl Iterator<Item = Case> + Send {
    Case::all().filter(|case| case.sender_family() == Family::Tcp)
}

#[test]
fn data_behind_an_urgent_byte_arrives() {
    each(from_tcp(), 3, |case| {
        let fixture = Fixture::start(case);
        for is_bulk in [false, true] {
            let (sender, receiver) = fixture.open();
            transfer(&sender, &receiver, b"connected\n");
            if is_bulk {
                fixture.warm_up(&sender, &receiver);
            }
            for round in 0..4 {
                // Every other time, the daemon finds all three parts at once.
                if round % 2 == 0 {
                    fixture.daemon.signal(Signal::SIGSTOP);
                }
                sender.put("before ");
                sender.send_out_of_band(b"!").unwrap();
                sender.put("after\n");
                fixture.daemon.signal(Signal::SIGCONT);
                receiver.expect("before after\n");
            }
        }
        fixture.assert_spliced_only_if_it_may();
        fixture.daemon.wait_for_log(&["urgent"]);
    });
}

#[test]
fn an_urgent_byte_in_a_bulk_stream_leaves_the_rest_intact() {
    let half = random_lines(1, MIB);
    each(from_tcp(), 3, |case| {
        let fixture = Fixture::start(case);
        let (sender, receiver) = fixture.open();
        fixture.warm_up(&sender, &receiver);
        thread::scope(|scope| {
            scope.spawn(|| {
                sender.put(&half);
                sender.send_out_of_band(b"!").unwrap();
                sender.put(&half);
            });
            receiver.expect(half.repeat(2));
        });
    });
}

#[test]
fn an_end_right_behind_an_urgent_byte_arrives() {
    each(from_tcp(), 3, |case| {
        let fixture = Fixture::start(case);
        let (sender, receiver) = fixture.open();
        fixture.warm_up(&sender, &receiver);
        fixture.daemon.signal(Signal::SIGSTOP);
        sender.send_out_of_band(b"last\n!").unwrap();
        sender.finish();
        fixture.daemon.signal(Signal::SIGCONT);
        assert_eq!(receiver.rest(), b"last\n");
    });
}
