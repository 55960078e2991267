//! `balance = "first"`, backups, `max_connections`, `failback` and `on_remove`.

use super::*;

/// The two ways to write one server and its standby.
fn pairs(a: &Node, b: &Node) -> [String; 2] {
    [
        servers([a, b]) + "balance = 'first'\n",
        format!("servers = [{}, {}]\n", a.entry(""), b.entry(", backup = true")),
    ]
}

#[test]
fn a_standby_waits_for_the_results_before_it_and_for_fall_failures() {
    for form in 0..2 {
        let (a, b) = (Node::new('a', None), Node::new('b', Some(200)));
        let config =
            |fall: &str| pool(&(pairs(&a, &b)[form].clone() + &CHECKS.replace("fall = 2", fall)));
        let daemon = Daemon::start(&config("fall = 1000"));
        wait_for_states(&daemon, "?U");
        let client = waiting_client(&daemon);
        a.set(503);
        a.wait_for_checks(3);
        assert_eq!(a.server.accepted() + b.server.accepted(), 0);
        daemon.reload(&config("fall = 2")).unwrap();
        assert_eq!(server_name(&client), Some('b'));
        assert_eq!(daemon.upstream("pool").failed_over_to, ["b"]);
    }
}

#[test]
fn first_goes_down_the_list_and_back_and_fails_no_client() {
    let mut all = ['a', 'b', 'c'].map(named_server);
    let daemon = Daemon::start(&pool(&format!(
        "servers = {:?}\nbalance = 'first'\nconnect_timeout = '1m'",
        all.each_ref().map(Server::address)
    )));
    let address = daemon.address("in");
    assert_eq!(servers_reached(&address, 3), "aaa");
    all[0].stop();
    assert_eq!(
        (servers_reached(&address, 3), server_status(&daemon, 0).connect_failures),
        ("bbb".into(), 3)
    );
    all[1].stop();
    assert_eq!(servers_reached(&address, 3), "ccc");
    all[0].restart();
    wait_until("the return", || servers_reached(&address, 3) == "aaa");
}

fn capped(a: &Server, b: &Server, keys: &str) -> Daemon {
    let [a, b] = [(a, 2), (b, 1)]
        .map(|(it, most)| format!("{{ address = '{}', max_connections = {most} }}", it.address()));
    Daemon::start(&pool(&format!("servers = [{a}, {b}]\n{keys}")))
}

#[test]
fn clients_past_a_cap_go_to_the_next_server_and_then_wait_for_room() {
    let [a, b] = ['a', 'b'].map(named_server);
    let daemon = capped(&a, &b, "balance = 'first'\nconnect_timeout = '1m'\non_down = 'close'");
    let [first, _second, spare] = ['a', 'a', 'b'].map(|name| {
        let client = daemon.connect("in");
        assert_eq!(server_name(&client), Some(name));
        client
    });
    let waiting = waiting_client(&daemon);
    drop(first);
    assert_eq!(server_name(&waiting), Some('a'));
    spare.round_trip("still here");

    let hasty = capped(&a, &b, "connect_timeout = '300ms'");
    let clients = [(); 5].map(|()| hasty.connect("in"));
    assert_eq!(clients.iter().filter_map(server_name).count(), 3);
    hasty.wait_for_log(&["cannot connect to any server", "max_connections"]);
    assert_eq!(server_status(&hasty, 0).connect_failures, 0);
}

#[test]
fn a_cap_holds_across_workers_in_a_rush() {
    let (open, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    let server = Server::start(move |stream| {
        seen.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
        echo(stream);
        open.fetch_sub(1, SeqCst);
    });
    let keys = format!(
        "servers = {{ address = '{}', max_connections = 3 }}\nconnect_timeout = '1m'",
        server.address()
    );
    let daemon = Daemon::start(&pool(&keys));
    let address = &daemon.address("in");
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| (0..10).for_each(|_| connect(address).round_trip("x")));
        }
    });
    assert!((1..=3).contains(&most.load(SeqCst)), "{most:?}");
    assert_eq!((server.accepted(), server_status(&daemon, 0).connect_failures), (200, 0));
}

#[test]
fn never_outlasts_reloads_and_a_lost_standby_until_the_command() {
    for form in 0..2 {
        let [a, b] = ['a', 'b'].map(|name| Node::new(name, Some(200)));
        let config = pool(&format!(
            "{}{CHECKS}\nfailback = 'never'\non_down = 'close'",
            pairs(&a, &b)[form]
        ));
        let daemon = Daemon::start(&config);
        let address = daemon.address("in");
        assert_eq!(operate(&daemon, "failback pool"), "pool has not failed over\n");
        a.set(503);
        wait_for_states(&daemon, "DU");
        let (code, text) = outcome(&daemon, "failback pool");
        assert!(code == 1 && text.contains("stays on `b`"), "{text}");
        a.set(200);
        wait_for_states(&daemon, "UU");
        for reloaded in [config.clone(), config.replace("'10ms'", "'11ms'")] {
            daemon.reload(&reloaded).unwrap();
            assert_eq!(servers_reached(&address, 2), "bb");
        }
        b.set(503);
        wait_for_states(&daemon, "UD");
        assert_eq!(servers_reached(&address, 2), "--");
        daemon.wait_for_log(&["cannot connect to any server", "pipewright failback"]);
        b.set(200);
        wait_until("the standby", || servers_reached(&address, 1) == "b");

        let writer = daemon.connect("in");
        assert_eq!(server_name(&writer), Some('b'));
        assert!(operate(&daemon, "status").contains("failover  upstream pool is on"));
        assert_eq!(operate(&daemon, "failback pool"), "pool has failed back from b\n");
        expect_closed_without_data(&writer);
        assert_eq!(servers_reached(&address, 2), "aa");
    }
}

#[test]
fn never_follows_its_server_when_a_reload_swaps_the_two() {
    for form in 0..2 {
        let (a, b) = (Node::new('a', Some(503)), Node::new('b', Some(200)));
        let config = |first, second| {
            pool(&format!("{}{CHECKS}\nfailback = 'never'", pairs(first, second)[form]))
        };
        let daemon = Daemon::start(&config(&a, &b));
        assert_eq!(servers_reached(&daemon.address("in"), 1), "b");
        a.set(200);
        wait_for_states(&daemon, "UU");
        daemon.reload(&config(&b, &a)).unwrap();
        assert_eq!(servers_reached(&daemon.address("in"), 2), "bb");
        assert!(daemon.upstream("pool").failed_over_to.is_empty());
    }
}

#[test]
fn on_remove_closes_only_the_clients_of_what_a_reload_removes() {
    let [a, b] = ['a', 'b'].map(named_server);
    let config = |servers: &[&str]| pool(&format!("servers = {servers:?}\non_remove = 'close'"));
    let daemon = Daemon::start(&config(&[a.address(), b.address()]));
    let [at_a, at_b] = ['a', 'b']
        .map(|name| Some(daemon.connect("in")).filter(|it| server_name(it) == Some(name)).unwrap());
    daemon.reload(&config(&[b.address()])).unwrap();
    expect_closed_without_data(&at_a);
    at_b.round_trip("kept");
    daemon.reload(&listener("'echo'", "")).unwrap();
    expect_closed_without_data(&at_b);
    daemon.wait_for_closed("in", "server_removed", 2);
}
