//! What a reload does to sockets and connections.

use std::fs;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use nix::sys::signal::Signal;
use pipewright::daemon::admin::control::Error;

use super::tools::*;
use crate::support::*;

const ANY: &str = "127.0.0.1:0";

#[test]
fn sighup_gives_new_connections_the_new_pipeline_on_the_same_port() {
    let daemon = Daemon::start(&listener("a", ANY, &marking("1")));
    let address = daemon.address("a");
    let old = connect(&address);
    expect_mark(&old, "1");

    daemon.write_config(&listener("a", ANY, &marking("2")));
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_log(&["reloaded"]);
    expect_mark(&connect(&address), "2");
    expect_mark(&old, "1");

    daemon.write_config("[listener.a");
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_log(&["reload failed"]);
    expect_mark(&connect(&address), "2");
    let status = daemon.status();
    assert_eq!((status.reloads_ok, status.reloads_failed), (1, 1));
}

#[test]
fn a_failed_reload_changes_nothing_and_says_why() {
    let daemon = Daemon::start(&listener("a", ANY, &marking("1")));
    let (taken, free) = (Server::tcp(), Port::reserve());
    let valid = listener("a", ANY, &marking("2"))
        + &listener("b", &free.address(), "'echo'")
        + &listener("c", "unix:${DIR}/c.sock", "'echo'")
        + "[runtime]\nbuffer_limit = '64MiB'\n[log]\nformat = 'json'\n";
    for (addition, code, reason) in [
        (listener("z", ANY, "'ecko'"), 78, "pipewright.toml:16:"),
        (listener("z", taken.address(), "'echo'"), 1, "listener `z` cannot bind 127.0.0.1:"),
        (listener("z", "unix:${DIR}/none/z", "'echo'"), 1, "listener `z` cannot bind unix:"),
        (format!("[admin]\nmetrics = '{}'\n", taken.address()), 1, "the metrics endpoint cannot"),
    ] {
        daemon.write_config(&(valid.clone() + &addition));
        let output = run(&daemon, &["reload"]);
        assert!(output.code == code && output.err.contains(reason), "{output:?}");
        let result = run(&daemon, &["reload", "--json"]).json();
        assert!(result["ok"] == false && result["error"].as_str().unwrap().contains(reason));

        expect_mark(&daemon.connect("a"), "1");
        assert_eq!(try_connect(&free.address()).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert!(!daemon.dir().join("c.sock").exists());
        let status = daemon.status();
        assert_eq!((status.listeners.len(), status.buffer_limit), (1, 512 << 20));
    }
    assert!(!daemon.log().contains("\"level\""));

    daemon.write_config(&valid);
    assert_eq!(run(&daemon, &["reload"]).out, "reloaded\n");
    expect_mark(&daemon.connect("a"), "2");
    daemon.connect("b").round_trip("b");
    daemon.connect("c").round_trip("c");
}

#[test]
fn an_empty_or_missing_file_fails_the_reload() {
    let daemon = Daemon::start(ECHO);
    fs::write(daemon.config_path(), "").unwrap();
    assert!(matches!(daemon.control().reload(), Err(Error::BadConfig(_))));
    fs::remove_file(daemon.config_path()).unwrap();
    assert!(matches!(daemon.control().reload(), Err(Error::BadConfig(_))));
    daemon.connect("echo").round_trip("still here\n");
}

#[test]
fn a_removed_listener_frees_its_address_and_drains() {
    let port = Port::reserve();
    for bind in [port.address(), "unix:${DIR}/gone.sock".into()] {
        let both = ECHO.to_owned() + &listener("gone", &bind, "'echo'");
        let daemon = Daemon::start(&both);
        let address = daemon.address("gone");
        let client = connect(&address);
        client.round_trip("before");

        daemon.reload(ECHO).unwrap();
        assert!(try_connect(&address).is_err());
        assert!(!daemon.dir().join("gone.sock").exists());
        client.round_trip("after");
        assert_eq!(daemon.connections()[0].listener, "gone");

        daemon.reload(&both).unwrap();
        connect(&address).round_trip("back");
        client.finish();
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn listeners_swap_addresses_and_change_names_on_the_same_sockets() {
    let ports = [Port::reserve(), Port::reserve()];
    let addresses = ports.each_ref().map(Port::address);
    let config = |names: [&str; 2]| {
        [0, 1].map(|at| listener(names[at], &addresses[at], &marking(names[at]))).concat()
    };
    let daemon = Daemon::start(&config(["a", "b"]));
    let old = connect(&addresses[0]);
    expect_mark(&old, "a");
    for names in [["b", "a"], ["c", "a"], ["a", "d"]] {
        daemon.reload(&config(names)).unwrap();
        for (name, address) in names.iter().zip(&addresses) {
            expect_mark(&connect(address), name);
            assert_eq!(&daemon.address(name), address);
        }
        expect_mark(&old, "a");
    }
    assert_eq!(daemon.log_lines(&["listening"]).len(), 2);
}

#[test]
fn a_local_listener_is_added_changed_and_removed() {
    let chain = |mark| {
        listener("front", ANY, &forward("local:in")) + &listener("in", "local:in", &marking(mark))
    };
    let direct = listener("front", ANY, &marking("0"));
    let daemon = Daemon::start(&direct);
    let mut clients = Vec::new();
    for (config, mark) in [(chain("1"), "1"), (chain("2"), "2"), (direct, "0"), (chain("3"), "3")] {
        daemon.reload(&config).unwrap();
        clients.push((daemon.connect("front"), mark));
        clients.iter().for_each(|(client, mark)| expect_mark(client, mark));
    }
}

#[test]
fn udp_sessions_get_a_new_pipeline_and_otherwise_stay() {
    let servers = [udp_socket(), udp_socket()];
    let config = |server: usize| {
        listener("udp", "udp://127.0.0.1:0", &forward("pool"))
            + &format!(
                "[upstream.pool]\nservers = 'udp://{}'\n",
                servers[server].local_addr().unwrap()
            )
    };
    let daemon = Daemon::start(&config(0));
    let client = udp_client(&daemon, "udp");
    let source_at = |server: usize| {
        client.send(b"?").unwrap();
        servers[server].recv_from(&mut [0; 8]).unwrap().1
    };
    let first = source_at(0);

    let respelled = config(0).replace("bind = ", "# A comment.\nbind   =   ").replace('\'', "\"");
    daemon.reload(&(ECHO.to_owned() + &respelled)).unwrap();
    assert_eq!(source_at(0), first);

    daemon.reload(&config(1)).unwrap();
    servers[0].send_to(b"late", first).unwrap();
    assert_eq!(client.recv(&mut [0; 8]).unwrap(), 4);
    source_at(1);

    daemon.reload(&listener("udp", "udp://127.0.0.1:0", "'echo'")).unwrap();
    assert_eq!(ask_udp(&client, "echo"), "echo");
    daemon.wait_for_closed("udp", "finished", 2);
}

#[test]
fn a_udp_client_at_its_limit_is_not_shut_out_by_its_own_old_session() {
    for limit in ["max_connections = 1\n", "accept_pipeline = [{ type = 'limit', per_ip = 1 }]\n"] {
        let config = |mark| listener("udp", "udp://127.0.0.1:0", &marking(mark)) + limit;
        let daemon = Daemon::start(&config("1"));
        let client = udp_client(&daemon, "udp");
        assert_eq!(ask_udp(&client, "?").trim_end(), "?1");
        daemon.reload(&config("2")).unwrap();
        assert_eq!(ask_udp(&client, "?").trim_end(), "?2", "with {limit}");
    }
}

#[test]
fn a_hundred_reloads_under_load_refuse_reset_and_lose_nothing() {
    let (server, taken) = (Server::start(echo), Server::tcp());
    let config = |round: usize| {
        let framer = ["", "'line', "][round % 2];
        listener("front", ANY, &(framer.to_owned() + &forward("pool")))
            + &listener(&format!("extra{round}"), ANY, "'echo'")
            + &format!("[upstream.pool]\nservers = '{}'\n", server.address())
            + &format!("connect_timeout = '{}s'\n", 30 + round)
    };
    let daemon = Daemon::start(&config(0));
    let (address, baseline) = (daemon.address("front"), daemon.descriptors());
    let (is_over, served) = (AtomicBool::new(false), AtomicUsize::new(0));
    let mut early_rss = 0;
    thread::scope(|scope| {
        let mut clients: Vec<_> = (0..8)
            .map(|_| {
                scope.spawn(|| {
                    // The bound keeps closed connections from using up the ports.
                    while !is_over.load(SeqCst) && served.fetch_add(1, SeqCst) < 5000 {
                        connect(&address).round_trip("hello\n");
                        thread::sleep(std::time::Duration::from_millis(2));
                    }
                })
            })
            .collect();
        clients.push(scope.spawn(|| {
            let stream = connect(&address);
            for number in (0..1_000_000).take_while(|_| !is_over.load(SeqCst)) {
                stream.round_trip(format!("{number}\n"));
            }
        }));
        let outcomes: Vec<_> = (1..=100)
            .map(|round| {
                early_rss = if round == 20 { daemon.rss() } else { early_rss };
                let addition = match round % 5 {
                    1 => "[listener".into(),
                    3 => listener("taken", taken.address(), "'echo'"),
                    _ => String::new(),
                };
                daemon.reload(&(config(round) + &addition)).is_ok() == addition.is_empty()
            })
            .collect();
        is_over.store(true, SeqCst);
        assert_eq!(outcomes, [true; 100]);
    });
    assert!(served.into_inner() > 8);
    wait_until("the descriptors to return", || daemon.descriptors() <= baseline);
    assert!(daemon.rss() < early_rss + 4 * MIB, "from {early_rss} to {}", daemon.rss());
}

/// Counts the daemon's CPU time, which a busy machine hardly changes.
#[test]
fn a_reload_costs_time_linear_in_the_number_of_listeners() {
    let server = Server::tcp();
    let cost = |listeners: usize| {
        let config = |round: usize| -> String {
            let one = |number| {
                let name = format!("l{number}-{}", round / 2);
                let bind = ["127.0.0.1:0", "udp://127.0.0.1:0"][number % 2];
                listener(&name, bind, &format!("'line', {}", forward(&name)))
                    + &format!("[upstream.{name}]\nservers = '{}'\n", server.address())
                    + &format!("connect_timeout = '{}s'\n", 1 + round)
            };
            (0..listeners).map(one).collect()
        };
        let daemon = Daemon::start(&config(0));
        let before = cpu_nanoseconds(&daemon);
        (1..=2).for_each(|round| drop(daemon.reload(&config(round)).unwrap()));
        cpu_nanoseconds(&daemon) - before
    };
    let (few, many) = (cost(100), cost(1000));
    println!("two reloads: {few} ns for 100 listeners, {many} ns for 1,000");
    assert!(many < 25 * few);
}

/// Sums the threads that are still running, which leaves out only those of control clients.
fn cpu_nanoseconds(daemon: &Daemon) -> u64 {
    let threads = fs::read_dir(daemon.proc("task")).unwrap().flatten();
    let stats = threads.filter_map(|task| fs::read_to_string(task.path().join("schedstat")).ok());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}
