use super::*;

#[test]
fn each_direction_keeps_to_its_rate_and_loses_nothing() {
    let sent = Vec::from_iter((0..10_000u32).map(|index| index as u8));
    for direction in ["read", "write"] {
        let mut channel =
            stream(&format!(r#"[{{ type = "throttle", {direction} = 1000 }}, "echo"]"#));
        channel.feed(&sent);
        channel.advance(4 * SECOND);
        let totals = channel.channel().unwrap().totals();
        assert!((4000..=4100).contains(&totals.bytes_out), "{direction}: {totals:?}");
        assert_eq!(totals.bytes_in, if direction == "read" { totals.bytes_out } else { 10_000 });
        channel.advance(7 * SECOND);
        assert!(channel.take_output() == sent);
    }
}

#[test]
fn idle_time_allows_no_large_burst() {
    let mut channel = stream(r#"[{ type = "throttle", read = 1000 }, "echo"]"#);
    channel.advance(60 * SECOND);
    assert_eq!(reply(&mut channel, [b'x'; 5000]).len(), 100);
}
