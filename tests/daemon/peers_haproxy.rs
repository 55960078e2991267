//! HAProxy on both sides of the PROXY protocol.

use std::fs;

use tempfile::TempDir;

use crate::proxying::helpers::{
    Program, connect_from, forward, listener, own_address, pool, proxy_v1,
};
use crate::support::{Daemon, Port, Server, echo, wait_until};

fn haproxy(port: &Port, bind_options: &str, server: &str) -> Program {
    let dir = TempDir::new().unwrap();
    let (file, address) = (dir.path().join("haproxy.cfg"), port.address());
    let config = format!(
        "global\n maxconn 100\n nbthread 1\n log stdout format raw daemon\n\
         defaults\n mode tcp\n log global\n timeout connect 1m\n timeout client 1m\n timeout server 1m\n\
         listen test\n bind {address} {bind_options}\n server next {server}\n"
    );
    fs::write(&file, config).unwrap();
    Program::serving("haproxy", &["-db", "-f", file.to_str().unwrap()], &address)
}

#[test]
#[ignore = "needs haproxy"]
fn headers_from_haproxy_are_read() {
    for sends in ["send-proxy", "send-proxy-v2", "send-proxy-v2 proxy-v2-options crc32c"] {
        let server = Server::start(echo);
        let pipeline =
            format!("{{ type = 'proxy_protocol', trusted = '127.0.0.1' }}, {}", forward("pool"));
        let upstream =
            format!("[upstream.pool]\nservers = '{}'\nsend_proxy = 'v1'", server.address());
        let daemon = Daemon::start(&listener(&pipeline, &upstream));
        let front = Port::reserve();
        let _haproxy = haproxy(&front, "", &format!("{} {sends}", daemon.address("in")));
        let client = connect_from("127.0.0.2", &front.address());
        client.put("payload");
        client.expect(proxy_v1(&own_address(&client).to_string(), &front.address()));
        client.expect("payload");
    }
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy_reads_the_headers_of_clients_and_of_health_checks() {
    for version in ["v1", "v2"] {
        let (server, back) = (Server::start(echo), Port::reserve());
        let _haproxy = haproxy(&back, "accept-proxy", &format!("{} send-proxy", server.address()));
        let daemon = Daemon::start(&pool(&format!(
            "servers = '{}'\nsend_proxy = '{version}'\n\
             health = {{ interval = '10ms', timeout = '1m', fall = 1, send = 'ping', expect = 'ping' }}",
            back.address()
        )));
        wait_until("checks to get through", || server.accepted() >= 3);
        let address = daemon.address("in");
        let client = connect_from("127.0.0.2", &address);
        client.put("payload");
        client.expect(proxy_v1(&own_address(&client).to_string(), &address));
        client.expect("payload");
        assert_eq!(daemon.log_lines(&["server is down"]), [""; 0]);
    }
}
