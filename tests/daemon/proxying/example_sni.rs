//! `config/examples/sni.toml`, end to end. The test plays the balancer in front.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::helpers::{
    client_hello, connect_from, expect_closed_without_data, launch_example, named_server, proxy_v1,
    proxy_v2, server_name,
};
use crate::support::{Daemon, KIB, Server, Stream, connect, wait_until};

const EXAMPLE: &str = include_str!("../../../config/examples/sni.toml");
const CLIENT: &str = "203.0.113.9:50000";
const SERVICE: &str = "198.51.100.1:443";

fn start() -> (Daemon, [Server; 3]) {
    let servers = ['w', 'a', 's'].map(named_server);
    let [web, api, ssh] = servers.each_ref().map(Server::address);
    let variables = [("HTTPS_BIND", "127.0.0.1:0"), ("WEB", web), ("API", api), ("SSH", ssh)];
    (launch_example(EXAMPLE, &variables), servers)
}

fn open(address: &str, opening: &[u8]) -> Stream {
    let client = connect(address);
    client.put([&proxy_v1(CLIENT, SERVICE), opening].concat());
    client
}

/// Returns the backend that `name` is routed to, and checks that it was told the real client
/// address.
fn server_reached(address: &str, name: &str) -> Option<char> {
    let hello = client_hello(name, &["h2"], 300, 16 * KIB);
    let client = open(address, &hello);
    let server = server_name(&client)?;
    client.expect([proxy_v2(CLIENT, SERVICE, 0), hello].concat());
    Some(server)
}

#[test]
fn backends_see_the_real_client_and_ssh_shares_the_port() {
    let (daemon, _servers) = start();
    let address = daemon.address("https");
    let names = ["example.com", "www.example.com", "api.example.com", "example.org"];
    assert_eq!(
        names.map(|name| server_reached(&address, name)),
        [Some('w'), Some('w'), Some('a'), None]
    );
    open(&address, b"SSH-2.0-client\r\n").expect("sSSH-2.0-client\r\n");
    expect_closed_without_data(&connect_from("127.0.0.2", &address));
}

#[test]
fn a_route_is_added_under_load_with_no_error() {
    let (daemon, _servers) = start();
    let address = daemon.address("https");
    let session = open(&address, b"SSH-");
    session.expect("sSSH-");
    let added = EXAMPLE.replace("routes = [", "routes = [{ sni = 'example.org', to = 'api' },");
    let (is_done, served) = (AtomicBool::new(false), AtomicUsize::new(0));
    let wait_for_more = || {
        let goal = served.load(SeqCst) + 50;
        wait_until("more clients", || served.load(SeqCst) >= goal);
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !is_done.load(SeqCst) && served.fetch_add(1, SeqCst) < 10_000 {
                    assert_eq!(server_reached(&address, "www.example.com"), Some('w'));
                }
            });
        }
        wait_for_more();
        assert_eq!(server_reached(&address, "example.org"), None);
        daemon.reload(&added).unwrap();
        assert_eq!(server_reached(&address, "example.org"), Some('a'));
        wait_for_more();
        is_done.store(true, SeqCst);
    });
    session.round_trip("still logged in");
}
