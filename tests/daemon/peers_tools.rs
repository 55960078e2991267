//! Everyday clients and servers through `forward`.

use std::fs;

use tempfile::TempDir;

use crate::proxying::helpers::{Program, forward, in_namespace, listener, listener_on, run};
use crate::support::{Daemon, MIB, Port, Server, random_bytes, wait_until};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn redis(dir: &TempDir, listening: &str, address: &str) -> Program {
    let arguments = format!("{listening} --bind 127.0.0.1 --dir {} --save ", dir.path().display());
    Program::serving("redis-server", &words(&arguments), address)
}

#[test]
#[ignore = "needs user namespaces, iproute2, dnsmasq and dig"]
fn dig_reaches_dnsmasq_over_udp_and_tcp() {
    in_namespace(|| {
        let arguments = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --port=5353 \
                         --bind-interfaces --listen-address=127.0.0.1 --address=/db.test/192.0.2.5";
        let _dnsmasq = Program::serving("dnsmasq", &words(arguments), "127.0.0.1:5353");
        let tcp = format!("[listener.tcp]\nbind = ':53'\npipeline = {}", forward("127.0.0.1:5353"));
        let daemon =
            Daemon::start(&listener_on("udp://:53", &forward("udp://127.0.0.1:5353"), &tcp));
        for query in ["@127.0.0.2 +notcp", "@::1 +notcp", "@127.0.0.2 +tcp"] {
            assert_eq!(run("dig", &words(&format!("-r +short {query} db.test"))), "192.0.2.5\n");
        }
        assert_eq!(daemon.listener("in").connections_total, 2);
    });
}

#[test]
#[ignore = "needs redis-server and redis-cli"]
fn redis_cli_works_over_unix_sockets() {
    let dir = TempDir::new().unwrap();
    let path = format!("{}/redis.sock", dir.path().display());
    let _redis = redis(&dir, &format!("--port 0 --unixsocket {path}"), &format!("unix:{path}"));
    let daemon =
        Daemon::start(&listener_on("unix:${DIR}/in", &forward(&format!("unix:{path}")), ""));
    let front = format!("{}/in", daemon.dir().display());
    assert_eq!(run("redis-cli", &["-s", &front, "set", "key", "value"]), "OK\n");
    assert_eq!(run("redis-cli", &["-s", &front, "get", "key"]), "value\n");
}

#[test]
#[ignore = "needs redis-server, redis-cli and redis-benchmark"]
fn every_command_of_redis_benchmark_arrives_once() {
    let (dir, port) = (TempDir::new().unwrap(), Port::reserve());
    let _redis = redis(&dir, &format!("--port {}", port.number()), &port.address());
    let daemon = Daemon::start(&listener(&forward(&port.address()), ""));
    let front = format!("-h 127.0.0.1 -p {}", daemon.socket_address("in").port());
    run("redis-benchmark", &words(&format!("{front} -q -c 20 -n 10000 incr counter")));
    assert_eq!(run("redis-cli", &words(&format!("{front} get counter"))), "10000\n");
    run("redis-benchmark", &words(&format!("{front} -q -c 5 -n 500 -P 10 -d 100000 -t set,get")));
    assert_eq!(run("redis-cli", &words(&format!("{front} strlen key:__rand_int__"))), "100000\n");
}

#[test]
#[ignore = "needs curl"]
fn curl_downloads_a_large_file_intact() {
    let server = Server::tcp();
    let daemon = Daemon::start(&listener(&forward(server.address()), ""));
    let (file, body) = (daemon.dir().join("download"), random_bytes(1, 64 * MIB));
    let url = format!("http://{}/", daemon.address("in"));
    let curl = Program::start("curl", &["-sS", "-o", file.to_str().unwrap(), &url]);
    let stream = server.accept();
    stream.expect("GET / HTTP/1.1\r\n");
    stream.put(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()));
    stream.put(&body);
    curl.finish();
    assert!(fs::read(file).unwrap() == body);
}

#[test]
#[ignore = "needs iperf3"]
fn iperf3_runs_in_both_directions() {
    for direction in ["", " --reverse"] {
        let port = Port::reserve();
        let arguments =
            format!("--server --one-off --forceflush -B 127.0.0.1 -p {}", port.number());
        let mut server = Program::start("iperf3", &words(&arguments));
        server.wait_until(|server| server.output().contains("listening"));
        let daemon = Daemon::start(&listener(&forward(&port.address()), ""));
        let front = daemon.socket_address("in").port();
        let arguments = format!("-c 127.0.0.1 -p {front} -n 128M --json{direction}");
        let report: serde_json::Value =
            serde_json::from_str(&run("iperf3", &words(&arguments))).unwrap();
        server.finish();
        // iperf3 stops counting when the sender is done, with some still in the kernel's buffers.
        let received = report["end"]["sum_received"]["bytes"].as_u64().unwrap();
        assert!(received > 64 * MIB as u64, "{report}");
        wait_until("the connections to end", || daemon.listener("in").connections_open == 0);
        let status = daemon.listener("in");
        assert!(status.bytes_in.max(status.bytes_out) >= received && status.bytes_spliced > 0);
    }
}
