use std::ops::ControlFlow;

use super::*;

#[test]
fn timers_run_in_order_and_a_cancelled_one_really_goes() {
    let (journal, mut channel) = (Journal::default(), EmbeddedChannel::stream(|_| ()));
    let schedule = |channel: &mut EmbeddedChannel, seconds: u32| {
        let journal = journal.clone();
        channel.event_loop.schedule(seconds * SECOND, move |_| journal.note(seconds))
    };
    let [_, cancelled, spent] = [2, 60, 1].map(|seconds| schedule(&mut channel, seconds));
    channel.event_loop.cancel(cancelled);
    channel.advance(2 * SECOND);
    assert_eq!(
        (journal.take(), channel.event_loop.core.timers.next_deadline()),
        ("1, 2".into(), None)
    );

    for seconds in [3, 4, 5] {
        schedule(&mut channel, seconds);
    }
    channel.event_loop.cancel(spent);
    channel.advance(5 * SECOND);
    assert_eq!(journal.take(), "3, 4, 5");
}

/// The seconds at which a task runs, four times, if its loop is held up until `late`.
fn runs(repeat: Repeat, late: u32) -> String {
    let (journal, mut channel) = (Journal::default(), EmbeddedChannel::stream(|_| ()));
    let (start, noted, mut left) = (channel.event_loop.now(), journal.clone(), 4);
    channel.event_loop.repeat(repeat, move |event_loop| {
        noted.note((event_loop.now() - start).as_secs());
        left -= 1;
        if left > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    channel.run();
    channel.event_loop.core.now += late * SECOND;
    channel.advance(1000 * SECOND);
    journal.take()
}

#[test]
fn a_fixed_rate_makes_up_for_lateness_and_a_fixed_delay_does_not() {
    assert_eq!(runs(Repeat::FixedRate(10 * SECOND), 13), "0, 13, 20, 30");
    assert_eq!(runs(Repeat::FixedDelay(10 * SECOND), 13), "0, 13, 23, 33");
}

#[test]
fn a_fixed_rate_skips_the_runs_that_it_has_missed() {
    assert_eq!(runs(Repeat::FixedRate(10 * SECOND), 55), "0, 55, 65, 75");
}
