//! The `Plan` that a valid file produces.

use std::fs;

use pipewright::config::{Plan, Source};
use pipewright::upstream::{Key, UpstreamOptions};
use pipewright::values::{KIB, Size, Timeout};

use crate::listener;

fn load(config: &str) -> Plan {
    Source::Embedded.parse(config).unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn listeners_keep_the_order_of_the_file() {
    let plan = load(&(listener("z", "':1'", "'echo'") + &listener("a", "':2'", "'echo'")));
    let names: Vec<_> = plan.listeners.iter().map(|listener| &listener.name).collect();
    assert_eq!(names, ["z", "a"]);
}

#[test]
fn settings_are_read() {
    let settings = "runtime = { worker_threads = 3, shutdown_timeout = 'off' }
                    log.level = 'WARN, pipewright::engine=debug'
                    admin = { control = 'unix:/run/c', metrics = 'tcp://[::1]:9' }\n";
    let Plan { runtime, log, admin, .. } =
        load(&(settings.to_owned() + &listener("a", "':1'", "'echo'")));
    assert_eq!((runtime.workers(), runtime.shutdown_timeout), (3, Timeout::OFF));
    assert_eq!(log.level, "WARN,pipewright::engine=debug");
    assert_eq!(admin.control, Some("/run/c".into()));
    assert_eq!(admin.metrics.unwrap().to_string(), "[::1]:9");
}

#[test]
fn a_water_mark_that_is_not_set_is_adjusted_to_the_other() {
    for (keys, low, high) in
        [("", 32, 64), ("high_water = '8KiB'", 4, 8), ("low_water = '100KiB'", 100, 200)]
    {
        let plan = load(&format!("{}socket = {{ {keys} }}", listener("a", "':1'", "'echo'")));
        let socket = &plan.listeners[0].socket;
        assert_eq!((socket.low_water, socket.high_water), (Size(low * KIB), Size(high * KIB)));
    }
}

#[test]
fn a_server_is_known_by_its_name_or_its_address_as_written() {
    let upstreams = "[upstream.u]
                     servers = ['tcp://A:${PIPEWRIGHT_UNSET:-1}', { address = 'b:1', name = 'second' }]
                     [upstream.v]
                     servers = 'a:1'
                     balance = 'hash'
                     key = { length = 8 }
                     pipeline = []";
    let plan = load(&(listener("a", "':1'", "'echo'") + upstreams));
    let [u, v] = &plan.upstreams[..] else { panic!("two upstreams were written") };
    let identities: Vec<_> = u.options.servers.iter().map(|server| server.identity()).collect();
    assert_eq!(identities, ["tcp://A:1", "second"]);
    assert_eq!(
        u.options,
        UpstreamOptions { servers: u.options.servers.clone(), ..Default::default() }
    );
    assert_eq!(v.options.key, Key::Slice { offset: 0, length: 8 });
    assert!(u.pipeline.is_none() && v.pipeline.is_some());
}

#[test]
fn the_control_socket_is_found_in_a_broken_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let source = Source::File(file.path().into());
    for config in [
        "[admin]\nmetrics = 5\ncontrol = '/run/c'\n",
        "[log]\nlevel = oops\n[admin]\ncontrol = '/run/c'\n[listener.a]\npipeline = [",
    ] {
        fs::write(&file, config).unwrap();
        assert!(source.load().is_err());
        assert_eq!(source.control_path().unwrap(), Some("/run/c".into()));
    }
}
