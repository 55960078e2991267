//! Host names, from a hosts file of the test's own.

use super::helpers::{
    Hosts, Udp, forward, greeting, in_namespace, listener_on, pool, server_name, servers_reached,
};
use crate::support::{Daemon, Server, connect, wait_until};

/// `a` on 127.0.0.2, `b` on 127.0.0.3 and `c` on 127.0.0.4.
fn servers() -> [Server; 3] {
    [('a', 2), ('b', 3), ('c', 4)]
        .map(|(name, host)| greeting(Server::at(&format!("127.0.0.{host}:5432")), name))
}

fn sorted(servers_reached: String) -> String {
    let mut names: Vec<_> = servers_reached.chars().collect();
    names.sort_unstable();
    names.into_iter().collect()
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn new_connections_follow_a_name_and_the_last_answer_outlives_it() {
    in_namespace(|| {
        let (hosts, _servers) = (Hosts::new("127.0.0.2 db.test\n"), servers());
        let daemon = Daemon::start(&pool("servers = 'db.test:5432'\ndns_refresh = '50ms'"));
        let (address, old) = (daemon.address("in"), daemon.connect("in"));
        assert_eq!(server_name(&old), Some('a'));
        hosts.set("127.0.0.3 db.test\n");
        wait_until("the move", || servers_reached(&address, 1) == "b");
        hosts.set("");
        daemon.wait_for_log(&["cannot resolve", "db.test", "127.0.0.3"]);
        assert_eq!(servers_reached(&address, 4), "bbbb");

        let _hanging = hosts.hang();
        assert_eq!(servers_reached(&address, 4), "bbbb");
        old.round_trip("undisturbed");
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_failed_connect_resolves_again_before_the_refresh_is_due() {
    in_namespace(|| {
        let (hosts, [mut a, _b, _c]) = (Hosts::new("127.0.0.2 db.test\n"), servers());
        let entries = ["'db.test:5432'", "{ address = 'db.test:5432', expand = true }"];
        let daemons = entries
            .map(|entry| Daemon::start(&pool(&format!("servers = {entry}\ndns_refresh = '1h'"))));
        daemons
            .iter()
            .for_each(|daemon| assert_eq!(servers_reached(&daemon.address("in"), 1), "a"));
        hosts.set("127.0.0.3 db.test\n");
        a.stop();
        for daemon in daemons {
            wait_until("the move", || servers_reached(&daemon.address("in"), 1) == "b");
        }
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_name_that_fails_at_start_affects_only_its_own_clients() {
    in_namespace(|| {
        let (hosts, _servers) = (Hosts::new(""), servers());
        let other = "[listener.other]\nbind = '127.0.0.1:0'\npipeline = 'echo'";
        let daemon = Daemon::start(&listener_on("127.0.0.1:80", &forward("db.test:5432"), other));
        assert_eq!(servers_reached("127.0.0.1:80", 4), "----");
        daemon.wait_for_log(&["db.test", "does not resolve"]);
        daemon.connect("other").round_trip("served");
        hosts.set("127.0.0.2 db.test\n");
        wait_until("the name to work", || servers_reached("127.0.0.1:80", 1) == "a");
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_name_is_one_server_whose_addresses_are_tried_in_turn() {
    in_namespace(|| {
        let _hosts = Hosts::new("::1 db.test\n127.0.0.2 db.test\n127.0.0.3 db.test\n");
        let [mut a, mut b, _c] = servers();
        let daemon = Daemon::start(&pool("servers = 'db.test:5432'"));
        let address = daemon.address("in");
        a.stop();
        assert_eq!(servers_reached(&address, 4), "bbbb");
        a.restart();
        b.stop();
        assert_eq!(servers_reached(&address, 4), "aaaa");
        let servers = daemon.upstream("pool").servers;
        assert_eq!((servers.len(), servers[0].connect_failures), (1, 0));
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn expand_makes_a_server_of_each_address_and_follows_the_answer() {
    in_namespace(|| {
        let (hosts, _servers) = (Hosts::new("127.0.0.2 db.test\n127.0.0.3 db.test\n"), servers());
        let keys = "servers = { address = 'db.test:5432', expand = true }\ndns_refresh = '50ms'";
        let daemon = Daemon::start(&pool(keys));
        let wait_for_members = |expected: [&str; 2]| {
            let names = || daemon.upstream("pool").servers.into_iter().map(|server| server.name);
            wait_until("the members", || names().eq(expected));
        };
        wait_for_members(["127.0.0.2:5432", "127.0.0.3:5432"]);
        let address = daemon.address("in");
        let old = [(); 2].map(|()| connect(&address));
        assert_eq!(sorted(old.iter().filter_map(server_name).collect()), "ab");

        hosts.set("127.0.0.4 db.test\n127.0.0.3 db.test\n");
        wait_for_members(["127.0.0.3:5432", "127.0.0.4:5432"]);
        assert_eq!(sorted(servers_reached(&address, 6)), "bbbccc");
        assert_eq!(daemon.upstream("pool").servers[0].connections_total, 4);
        old.iter().for_each(|client| client.round_trip("kept"));
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_udp_server_is_found_by_name_on_whichever_address_listens() {
    in_namespace(|| {
        let _hosts = Hosts::new("::1 dns.test\n127.0.0.1 dns.test\n");
        for address in ["127.0.0.1:53", "[::1]:53"] {
            let server = Udp::on(address);
            let config = listener_on("udp://127.0.0.1:0", &forward("udp://dns.test:53"), "");
            let daemon = Daemon::start(&config);
            let client = Udp::client_of(daemon.socket_address("in"));
            server.set_nonblocking(true).unwrap();
            wait_until("a datagram to get through", || {
                client.put("query");
                server.recv(&mut [0; 8]).is_ok()
            });
        }
    });
}
