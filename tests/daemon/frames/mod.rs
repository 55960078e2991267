//! Per-message features on real sockets: framing, balancing, mirroring and `pipe`.

mod bad_input;
mod balancing;
pub mod collector;
mod conversion;
mod examples;
mod failover;
mod mirror;
pub mod numbered;
mod outages;
mod persistent;
mod pipe;
mod queues;
mod reload;
mod rewriting;
mod route_changes;
mod routes;
mod senders;
mod shutdown;
pub mod traffic;
mod when_full;

use crate::proxying::helpers::listener;
use crate::support::Daemon;
use collector::Collector;

/// A config whose listener `in` forwards lines per frame to the upstream `out`, which has
/// `settings`.
fn per_frame_config(servers: &str, settings: &str) -> String {
    format!(
        r#"
        [runtime]
        worker_threads = 2
        [listener.in]
        bind = "127.0.0.1:0"
        pipeline = ["line", {{ type = "forward", to = "out", per = "frame" }}]
        [upstream.out]
        servers = {servers}
        socket = {{ send_buffer = "64KiB" }}
        {settings}
        "#
    )
}

/// The value of `servers`.
fn list<'a>(collectors: impl IntoIterator<Item = &'a Collector>) -> String {
    format!("{:?}", Vec::from_iter(collectors.into_iter().map(Collector::address)))
}

fn start_with_collectors<const N: usize>(settings: &str) -> (Daemon, [Collector; N]) {
    let collectors = Collector::several();
    (Daemon::start(&per_frame_config(&list(&collectors), settings)), collectors)
}

/// A config whose listener `in` routes lines per frame. The collectors are the upstreams `a`, `b`
/// and so on, which all have `settings`.
pub fn routed_config<'a>(
    routes: &str,
    collectors: impl IntoIterator<Item = &'a Collector>,
    settings: &str,
) -> String {
    let upstream = |(name, collector): (char, &Collector)| {
        let server = collector.address();
        format!(
            "[upstream.{name}]\nservers = '{server}'\nsocket.send_buffer = '64KiB'\n{settings}\n"
        )
    };
    listener(
        &format!("'line', {{ type = 'route', per = 'frame', routes = [\n{routes}\n] }}"),
        &('a'..).zip(collectors).map(upstream).collect::<String>(),
    )
}

fn start_routed<const N: usize>(routes: &str, settings: &str) -> (Daemon, [Collector; N]) {
    let collectors = Collector::several();
    (Daemon::start(&routed_config(routes, &collectors, settings)), collectors)
}

fn with_runtime(config: &str, setting: &str) -> String {
    config.replacen("[runtime]", &format!("[runtime]\n{setting}"), 1)
}

#[track_caller]
fn assert_share(part: usize, whole: usize, expected: f64, tolerance: f64) {
    let share = part as f64 / whole as f64;
    assert!((share / expected - 1.0).abs() <= tolerance, "{part} of {whole} is not {expected:.3}");
}
