//! `ip_filter` and `limit`.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use super::*;
use crate::engine::{Bound, ChannelGroup, EventLoopGroup, LoopDriver, Profile, ServerBootstrap};
use crate::handlers::prepare_accept;
use crate::stats::Stat;
use crate::values::SocketOptions;

fn admits(handlers: &Initializer, peer: &str) -> bool {
    spied(peer, handlers).0.close_reason().is_none()
}

#[test]
fn deny_wins_and_an_allow_list_denies_the_rest() {
    let peers =
        ["10.1.0.1", "::ffff:10.1.0.1", "10.9.0.1", "::ffff:10.9.0.1", "::1", "::2", "unix"];
    for (rules, admitted) in [
        (r#"allow = ["10.0.0.0/8", "::1"], deny = "10.9.0.0/16""#, [1, 1, 0, 0, 1, 0, 0]),
        (r#"deny = "10.9.0.0/16""#, [1, 1, 0, 0, 1, 1, 1]),
        (r#"allow = "::/0""#, [0, 0, 0, 0, 1, 1, 0]),
    ] {
        let filter = handlers(&format!(r#"[{{ type = "ip_filter", {rules} }}]"#));
        assert_eq!(peers.map(|peer| u8::from(admits(&filter, peer))), admitted, "{rules}");
    }
}

#[test]
fn a_refusal_of_the_real_client_is_counted_and_logged_and_lets_nothing_through() {
    let behind_proxy = handlers(
        r#"[{ type = "proxy_protocol", trusted = "10.0.0.1" },
            { type = "ip_filter", deny = "203.0.113.0/24" }]"#,
    );
    let lines = logged(|| {
        let (mut channel, spy) = spied("10.0.0.1", &behind_proxy);
        channel.feed(b"PROXY TCP4 203.0.113.9 10.0.0.2 5 6\r\nearly");
        channel.feed(b"late");
        assert_refused(&channel, Refusal::IpFilter);
        channel.end_input();
        assert_eq!(spy.take(), [""; 0]);
    });
    assert!(lines.len() == 1 && lines[0].starts_with("WARN"), "{lines:?}");
    assert!(lines[0].ends_with("listener=embedded peer=203.0.113.9:5 reason=ip_filter"));
}

#[test]
fn per_ip_counts_open_connections_of_each_address() {
    let limit = handlers(r#"[{ type = "limit", per_ip = 2 }, "echo"]"#);
    let [mut first, _second, third] = [(); 3].map(|()| spied("10.0.0.1", &limit).0);
    assert_refused(&third, Refusal::PerIp);
    drop(third);
    assert!(admits(&limit, "10.0.0.2") && !admits(&limit, "::ffff:10.0.0.1"));
    first.end_input();
    assert!(admits(&limit, "10.0.0.1"));
    let local = [(); 3].map(|()| spied("unix", &limit).0);
    assert!(local.iter().all(|channel| channel.close_reason().is_none()));
}

#[test]
fn counts_outlive_a_change_of_the_limit() {
    let mut reload_state = ReloadState::default();
    let mut limit = |most| {
        prepare(
            &format!(r#"[{{ type = "limit", per_ip = {most} }}]"#),
            Transport::Stream,
            &mut reload_state,
        )
    };
    let _open = spied("10.0.0.1", &limit(5));
    assert!(!admits(&limit(1), "10.0.0.1") && admits(&limit(2), "10.0.0.1"));
}

#[test]
fn a_permit_is_returned_for_the_address_that_a_header_has_since_replaced() {
    let limit = handlers(
        r#"[{ type = "limit", per_ip = 1 }, { type = "proxy_protocol", trusted = "10.0.0.1" }, "echo"]"#,
    );
    let mut channel = spied("10.0.0.1", &limit).0;
    assert_eq!(reply(&mut channel, "PROXY TCP4 203.0.113.9 10.0.0.2 5 6\r\nhi"), "hi");
    assert!(!admits(&limit, "10.0.0.1"));
    channel.end_input();
    assert!(admits(&limit, "10.0.0.1"));
}

#[test]
fn rate_allows_a_burst_of_one_second_and_then_a_steady_trickle() {
    let limit = handlers(r#"[{ type = "limit", rate = 10 }]"#);
    let mut clock = stream(r#"["echo"]"#);
    let mut admitted_after = |wait| {
        clock.advance(wait);
        let clients = [(); 30].map(|()| clock.add_neighbour(Pipeline::from_initializer(&limit)));
        let open = |id: &&_| clock.event_loop.channel(**id).is_some_and(|it| !it.is_closing());
        clients.iter().filter(open).count()
    };
    let waits = [SECOND, Duration::ZERO, SECOND * 3 / 10, 60 * SECOND];
    assert_eq!(waits.map(&mut admitted_after), [10, 0, 3, 10]);
    assert_eq!(clock.counters().get(Refusal::Rate), 120 - 23);
}

#[test]
fn an_accept_pipeline_decides_before_a_channel_exists_and_its_permit_lasts_as_the_socket_does() {
    let accept = entries(
        r#"["logging", { type = "ip_filter", allow = "127.0.0.1" }, { type = "limit", per_ip = 1 }]"#,
    );
    let parent = prepare_accept(
        &accept,
        &mut BuildContext::new(Transport::Stream, &mut ReloadState::default()),
    );
    let (mut driver, mut event_loop) = LoopDriver::new("test".into(), Arc::default()).unwrap();
    let (workers, group) = (
        EventLoopGroup::of(vec![event_loop.handle().clone()]),
        ChannelGroup::new("front", Arc::default()),
    );
    let profile = Profile::new(group.clone(), &SocketOptions::default(), None);
    let bootstrap = ServerBootstrap::new(workers, profile, handlers(r#"["echo"]"#)).parent(parent);
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    socket.set_nonblocking(true).unwrap();
    let address = socket.local_addr().unwrap();
    bootstrap.listen(&mut event_loop, Bound::Tcp(Arc::new(socket.into()))).unwrap();
    let mut turn_until = |is_done: &dyn Fn() -> bool| {
        let mut turns = (0..1000).map(|_| driver.turn(&mut event_loop, Some(SECOND / 100)));
        assert!(turns.any(|()| is_done()));
    };

    let lines = logged(|| {
        let [first, mut second] = [(); 2].map(|()| TcpStream::connect(address).unwrap());
        turn_until(&|| group.counters().get(Refusal::PerIp) == 1);
        assert_eq!((second.read(&mut [0]).unwrap(), group.counters().get(Stat::Opened)), (0, 1));
        drop(first);
        turn_until(&|| group.size() == 0);
        let _third = TcpStream::connect(address).unwrap();
        turn_until(&|| group.counters().get(Stat::Opened) == 2);
    });
    let accepts = lines.iter().filter(|line| line.contains("accepted on=front peer=127.0.0.1:"));
    assert_eq!(accepts.count(), 3);
}
