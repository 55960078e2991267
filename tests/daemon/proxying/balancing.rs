//! Choosing a server for each connection, and the next one when that fails.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use pipewright::daemon::admin::report::ServerState::{Down, Up};

use super::helpers::{
    connect_from, named_server, pool, server_name, server_status, servers_reached, wait_for_state,
};
use crate::support::{Daemon, Port, Server, Stream, connect, count, wait_until};

fn servers(weighted: &[(&Server, u32)]) -> String {
    let entry = |(server, weight): &(&Server, u32)| {
        format!("{{ address = '{}', weight = {weight} }}", server.address())
    };
    format!("servers = [{}]\n", weighted.iter().map(entry).collect::<Vec<_>>().join(", "))
}

fn shares(servers_reached: &str) -> [usize; 3] {
    ['a', 'b', 'c'].map(|name| servers_reached.matches(name).count())
}

#[test]
fn round_robin_follows_the_weights_exactly_across_workers() {
    let [a, b, c] = ['a', 'b', 'c'].map(named_server);
    let daemon = Daemon::start(&pool(&servers(&[(&a, 1), (&b, 2), (&c, 3)])));
    assert_eq!(shares(&servers_reached(&daemon.address("in"), 60)), [10, 20, 30]);
}

#[test]
fn least_connections_follows_the_weights_and_refills_the_emptiest() {
    let [a, b, c] = ['a', 'b', 'c'].map(named_server);
    let keys = servers(&[(&a, 1), (&b, 2), (&c, 3)]) + "balance = 'least_connections'";
    let daemon = Daemon::start(&pool(&keys));
    let address = daemon.address("in");
    let open = |clients: usize| -> (String, Vec<Stream>) {
        let client = |_| {
            let stream = connect(&address);
            (server_name(&stream).unwrap(), stream)
        };
        (0..clients).map(client).unzip()
    };
    let (names, streams) = open(24);
    assert_eq!(shares(&names), [4, 8, 12]);
    let _kept: Vec<_> = names.chars().zip(streams).filter(|(name, _)| *name != 'b').collect();
    wait_until("b's connections to close", || server_status(&daemon, 1).connections_open == 0);
    assert_eq!(open(8).0, "bbbbbbbb");
}

#[test]
fn hash_pins_each_client_by_weight_and_moves_only_those_of_a_lost_server() {
    let [a, b, mut c] = ['a', 'b', 'c'].map(named_server);
    // With names, the shares do not depend on the ports.
    let [first, second, third] = [&a, &b, &c].map(Server::address);
    let daemon = Daemon::start(&pool(&format!(
        "balance = 'hash'\nservers = [{{ address = '{first}', name = 'a' }}, \
         {{ address = '{second}', name = 'b' }}, {{ address = '{third}', name = 'c', weight = 2 }}]"
    )));
    let address = daemon.address("in");
    let placement = || -> String {
        let server =
            |host| server_name(&connect_from(&format!("127.0.1.{host}"), &address)).unwrap();
        (1..=200).map(server).collect()
    };
    let before = placement();
    let [on_a, on_b, on_c] = shares(&before);
    assert!(
        on_a.abs_diff(50) < 20 && on_b.abs_diff(50) < 20 && on_c.abs_diff(100) < 20,
        "{before}"
    );

    c.stop();
    let after = placement();
    assert!(before.chars().zip(after.chars()).all(|(was, is)| was == 'c' || was == is));
    c.restart();
    wait_for_state(&daemon, 2, Up);
    assert_eq!(placement(), before);
}

#[test]
fn no_new_client_fails_when_one_of_three_servers_dies() {
    for balance in ["round_robin", "least_connections"] {
        let [a, b, mut c] = ['a', 'b', 'c'].map(named_server);
        let keys = servers(&[(&a, 1), (&b, 1), (&c, 1)]) + &format!("balance = '{balance}'");
        let daemon = Daemon::start(&pool(&keys));
        let address = daemon.address("in");
        let is_dead = AtomicBool::new(false);
        let connect_loop = || {
            let mut new_clients = String::new();
            for _ in 0..5000 {
                // No proxy can save a client that c's kernel accepted before c stopped, so count
                // only later ones.
                let is_new = is_dead.load(SeqCst);
                let server_reached = servers_reached(&address, 1);
                new_clients.extend(is_new.then_some(server_reached));
                if new_clients.len() == 50 {
                    break;
                }
            }
            new_clients
        };
        thread::scope(|scope| {
            let loops = [(); 4].map(|()| scope.spawn(connect_loop));
            wait_until("c to serve", || c.accepted() >= 10);
            c.stop();
            is_dead.store(true, SeqCst);
            for servers_reached in loops.map(|thread| thread.join().unwrap()) {
                assert_eq!(
                    shares(&servers_reached).iter().sum::<usize>(),
                    50,
                    "{balance}: {servers_reached}"
                );
            }
        });
        assert_eq!(count(&daemon.listener("in").connections_closed, "connect_failed"), 0);
        assert_eq!(server_status(&daemon, 2).state, Down);
    }
}

#[test]
fn a_retry_carries_what_the_client_sent_and_its_end() {
    let (refusing, b) = (Port::reserve(), named_server('b'));
    let keys =
        format!("servers = ['{}', 'unix:/nonexistent', '{}']", refusing.address(), b.address());
    let daemon = Daemon::start(&pool(&keys));
    let client = daemon.connect("in");
    client.put("early");
    client.finish();
    assert_eq!(client.rest(), b"bearly");
    assert_eq!([0, 1, 2].map(|index| server_status(&daemon, index).connect_failures), [1, 1, 0]);
}

#[test]
fn a_server_that_does_not_answer_is_given_up_at_the_connect_timeout() {
    let (silent, b) = (Server::tcp(), named_server('b'));
    // With its backlog full, the kernel ignores new connections.
    silent.socket().listen(0).unwrap();
    let _filler = connect(silent.address());
    let keys = servers(&[(&silent, 1), (&b, 1)]) + "connect_timeout = '500ms'";
    let daemon = Daemon::start(&pool(&keys));
    assert_eq!(servers_reached(&daemon.address("in"), 1), "b");
    assert!(server_status(&daemon, 0).last_error.unwrap().contains("timed out"));
}
