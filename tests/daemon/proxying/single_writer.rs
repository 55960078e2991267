//! One server and one backup with a plain check, as in the first release's database example.

use pipewright::daemon::admin::report::ServerState;

use super::helpers::{
    Hosts, expect_closed_without_data, greeting, in_namespace, launch_example, named_server,
    server_name, servers_reached,
};
use crate::support::{
    Daemon, Digest, MIB, Server, digest_to_end, random_bytes, wait_for, wait_until,
};

const EXAMPLE: &str =
    include_str!("../../compatibility/format-1/configs/config/examples/database.toml");

fn start(primary: &str, standby: &str) -> Daemon {
    let variables = [("DB_BIND", "127.0.0.1:0"), ("DB_PRIMARY", primary), ("DB_STANDBY", standby)];
    launch_example(EXAMPLE, &variables)
}

#[test]
fn a_server_first_client_gets_a_long_dump_intact() {
    let dump = random_bytes(1, 64 * MIB);
    let expected = Digest::of(&dump);
    let primary = Server::start(move |stream| {
        let _ = stream.send(b"ready");
        if stream.drain().0 == b"dump" {
            stream.put(&dump);
        }
    });
    let standby = named_server('b');
    let daemon = start(primary.address(), standby.address());
    let client = daemon.connect("db");
    client.expect("ready");
    client.put("dump");
    client.finish();
    assert_eq!(digest_to_end(&client), expected);
}

#[test]
fn a_session_outlives_100_reloads() {
    let [primary, standby] = ['a', 'b'].map(named_server);
    let daemon = start(primary.address(), standby.address());
    let session = daemon.connect("db");
    assert_eq!(server_name(&session), Some('a'));
    for round in 0..100 {
        let changed = EXAMPLE.replace("\"3s\"", &format!("\"{}s\"", 4 + round));
        assert_ne!(changed, EXAMPLE);
        session.put(format!("query {round}"));
        daemon.reload(&changed).unwrap();
        session.expect(format!("query {round}"));
    }
    assert_eq!(daemon.status().reloads_ok, 100);
}

#[test]
fn a_failover_leaves_no_writers_on_two_servers() {
    let [mut primary, standby] = ['a', 'b'].map(named_server);
    let daemon = start(primary.address(), standby.address());
    let address = daemon.address("db");
    let writers = [(); 4].map(|()| daemon.connect("db"));
    writers.iter().for_each(|writer| assert_eq!(server_name(writer), Some('a')));

    // The worst case: the primary refuses new clients, but keeps serving the old ones.
    primary.stop_listening();
    let moved = wait_for("the standby to serve", || {
        let client = daemon.connect("db");
        (server_name(&client) == Some('b')).then_some(client)
    });
    writers.iter().for_each(expect_closed_without_data);
    wait_until("the primary to have no writers", || primary.open() == 0);

    primary.restart();
    wait_until("its return", || daemon.upstream("db").servers[0].state == ServerState::Up);
    assert_eq!(servers_reached(&address, 4), "bbbb");
    moved.round_trip("still writing here");

    daemon.reload(EXAMPLE).unwrap();
    expect_closed_without_data(&moved);
    assert_eq!(servers_reached(&address, 4), "aaaa");
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_dns_move_needs_no_restart() {
    in_namespace(|| {
        let hosts = Hosts::new("127.0.0.2 db1.internal\n127.0.0.3 db2.internal\n");
        let _servers = [('a', 2), ('b', 3), ('c', 4)]
            .map(|(name, host)| greeting(Server::at(&format!("127.0.0.{host}:5432")), name));
        let daemon = launch_example(EXAMPLE, &[("DB_BIND", "127.0.0.1:5432")]);
        assert_eq!(servers_reached("127.0.0.1:5432", 2), "aa");
        hosts.set("127.0.0.4 db1.internal\n127.0.0.3 db2.internal\n");
        daemon.wait_for_log(&["db1.internal", "127.0.0.4"]);
        wait_until("the move", || servers_reached("127.0.0.1:5432", 1) == "c");
    });
}
