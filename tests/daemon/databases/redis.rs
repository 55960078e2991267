//! Redis with a replica.

use super::*;
use crate::peers_redis::{Redis, cli};

const PASSWORD: [&str; 4] = ["--requirepass", "hunter2", "--masterauth", "hunter2"];

/// The reply to one write on a new connection, or nothing if there was none.
fn write(address: &str) -> String {
    let Ok(client) = try_connect(address) else { return String::new() };
    let _ = client.send(b"AUTH hunter2\r\nINCR writes\r\n");
    BufReader::new(&client).lines().map_while(Result::ok).nth(1).unwrap_or_default()
}

#[test]
#[ignore = "needs redis-server"]
fn a_writer_never_reaches_the_replica() {
    for (handlers, more) in [
        ("{ type = 'forward', to = 'pool' }", ""),
        (
            "'redis', { type = 'forward', to = 'pool', per = 'request' }",
            "requests.password.env = 'SECRET'",
        ),
    ] {
        let primary = Redis::start(&PASSWORD);
        let replica = Redis::start(
            &[&PASSWORD[..], &["--replicaof", "127.0.0.1", port_of(&primary.address())]].concat(),
        );
        let front = Port::reserve();
        let keys = format!(
            "[upstream.pool]\nservers = {:?}\non_down = 'close'\n{more}\n\
             health = {{ protocol = 'redis', role = 'primary', password.env = 'SECRET', interval = '20ms', timeout = '1m', fall = 1000 }}",
            [replica.address(), primary.address()]
        );
        let config = listener_on(&front.address(), handlers, &keys);
        let work = || {
            let reply = write(&front.address());
            assert!(!reply.contains("READONLY"), "{reply}");
            thread::sleep(std::time::Duration::from_millis(1));
            reply.starts_with(':')
        };
        meanwhile(work, |more_writes| {
            let daemon = Launch::new(&config).env("SECRET", "hunter2").start();
            more_writes();
            wait_for_states(&daemon, "DU");
            assert_eq!(server_status(&daemon, 0).last_check.unwrap(), "role is replica");
            daemon.reload(&config.replace("fall = 1000", "fall = 2")).unwrap();
            more_writes();
            drop(primary);
            wait_for_states(&daemon, "DD");
            assert!((0..20).all(|_| !write(&front.address()).starts_with(':')));
            assert_eq!(server_status(&daemon, 0).connections_total, 0);
            cli(&replica.address(), "--no-auth-warning -a hunter2 REPLICAOF NO ONE");
            more_writes();
            assert!(!(daemon.log() + &operate(&daemon, "status --json")).contains("hunter2"));
        });
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_server_that_is_loading_is_down_and_so_is_one_that_refuses_the_login() {
    let redis = Redis::start(&[
        "--enable-debug-command",
        "yes",
        "--key-load-delay",
        "1000",
        "--loading-process-events-interval-bytes",
        "1024",
    ]);
    let config = |login: &str| {
        pool(&format!(
            "servers = '{}'\nhealth = {{ protocol = 'redis', interval = '10ms', timeout = '1m'{login} }}",
            redis.address()
        ))
    };
    cli(&redis.address(), "ACL SETUSER probe on >right +ping");
    let daemon = Daemon::start(&config(", user = 'probe', password = 'wrong'"));
    daemon.wait_for_log(&["server is down", "WRONGPASS"]);
    daemon.reload(&config(", user = 'probe', password = 'right'")).unwrap();
    wait_for_states(&daemon, "U");
    cli(&redis.address(), "DEBUG POPULATE 100000");
    let loading = connect(&redis.address());
    loading.put("DEBUG RELOAD\r\n");
    daemon.wait_for_log(&["server is down", "LOADING"]);
}
