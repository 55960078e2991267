//! Compares the metrics with what was really sent, and with the manual.

use std::collections::HashMap;
use std::fs::{self, File};
use std::process::Command;

use pipewright::stats::{CloseReason, Counter, Dropped, Failure, Refusal};

use super::tools::*;
use crate::support::*;

const MANUAL: &str = include_str!("../../../docs/operations.md");

fn start(server: &Server) -> Daemon {
    let per_frame = "{ type = 'line', max_frame = 9, on_oversize = 'skip' }, \
                   { type = 'forward', to = 'lines', per = 'frame' }";
    let upstream = |name| {
        format!(
            "[upstream.{name}]\nservers = [{{ address = '{}', name = 's' }}]\n",
            server.address()
        )
    };
    let config = [
        listener("bulk", "127.0.0.1:0", &forward("bulk")),
        listener("lines", "127.0.0.1:0", per_frame),
        listener("udp", "udp://127.0.0.1:0", "'echo'"),
        listener(
            "asks",
            "127.0.0.1:0",
            "'line', { type = 'forward', to = 'asks', per = 'request' }",
        ),
        upstream("asks"),
        upstream("bulk"),
        upstream("lines"),
        METRICS.into(),
    ];
    Daemon::start(&config.concat())
}

fn scrape(daemon: &Daemon) -> String {
    let (status, text) = http_get(&metrics_address(daemon), "/metrics");
    assert_eq!(status, 200);
    text
}

#[test]
fn counters_equal_what_was_sent() {
    let server = Server::start(echo);
    let daemon = start(&server);
    let (client, bulk) = (daemon.connect("bulk"), random_bytes(1, 4 * MIB));
    let mut sent = 0;
    wait_until("splicing", || {
        bulk_round_trip(&client, &bulk);
        sent += bulk.len();
        daemon.listener("bulk").bytes_spliced > 0
    });
    drop(client);
    daemon.wait_for_closed("bulk", "client_closed", 1);
    daemon.connect("lines").put("123\n".repeat(1000) + "far too long\n");
    daemon.wait_for_closed("lines", "client_closed", 1);
    wait_until("the replies", || daemon.upstream("lines").reply_bytes_discarded == 4000);
    wait_until("the acknowledgements", || daemon.upstream("lines").frames_queued == 0);
    assert_eq!(ask_udp(&udp_client(&daemon, "udp"), "12345"), "12345");
    daemon.control().reload().unwrap();

    let text = scrape(&daemon).replace(&format!(r#",address="{}""#, server.address()), "");
    let samples: HashMap<_, _> = text.lines().filter_map(|line| line.rsplit_once(' ')).collect();
    let value =
        |series: &str| -> usize { samples[&*format!("pipewright_{series}")].parse().unwrap() };
    for (series, expected) in [
        (r#"listener_received_bytes_total{listener="bulk"}"#, sent),
        (r#"listener_sent_bytes_total{listener="bulk"}"#, sent),
        (r#"listener_lost_bytes_total{listener="bulk"}"#, 0),
        (r#"listener_connections_total{listener="bulk"}"#, 1),
        (r#"listener_connections_open{listener="bulk"}"#, 0),
        (r#"server_sent_bytes_total{upstream="bulk",server="s"}"#, sent),
        (r#"server_received_bytes_total{upstream="bulk",server="s"}"#, sent),
        (r#"server_connections_total{upstream="bulk",server="s"}"#, 1),
        (r#"listener_received_bytes_total{listener="lines"}"#, 4013),
        (r#"listener_frames_received_total{listener="lines"}"#, 1000),
        (r#"listener_frames_dropped_total{listener="lines",reason="oversize"}"#, 1),
        (r#"upstream_frames_received_total{upstream="lines"}"#, 1000),
        (r#"upstream_frames_written_total{upstream="lines"}"#, 1000),
        (r#"server_frames_written_total{upstream="lines",server="s"}"#, 1000),
        (r#"server_sent_bytes_total{upstream="lines",server="s"}"#, 4000),
        (r#"listener_connections_open{listener="udp"}"#, 1),
        (r#"listener_frames_received_total{listener="udp"}"#, 1),
        (r#"listener_frames_sent_total{listener="udp"}"#, 1),
        (r#"listener_sent_bytes_total{listener="udp"}"#, 5),
        (r#"reloads_total{result="ok"}"#, 1),
        ("buffered_bytes", 0),
    ] {
        assert_eq!(value(series), expected, "{series}");
    }
    assert!((1..=2 * sent).contains(&value(r#"listener_spliced_bytes_total{listener="bulk"}"#)));
}

#[test]
fn the_manual_lists_every_metric_and_reason() {
    fn labels<C: Counter>() -> Vec<&'static str> {
        C::ALL.iter().map(|reason| reason.label()).collect()
    }
    let text = scrape(&start(&Server::tcp()));
    let types = text.lines().filter_map(|line| line.strip_prefix("# TYPE pipewright_"));
    let metrics: Vec<_> = types.map(|line| line.split_once(' ').unwrap().0).collect();
    assert!(!metrics.is_empty());
    for name in
        [metrics, labels::<CloseReason>(), labels::<Refusal>(), labels::<Dropped>()].concat()
    {
        assert!(MANUAL.contains(&format!("`{name}`")), "docs/operations.md lacks `{name}`");
    }
    for name in labels::<Failure>() {
        assert!(
            include_str!("../../../docs/requests.md").contains(&format!("| `{name}` |")),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics() {
    let daemon = start(&Server::tcp());
    let path = daemon.dir().join("metrics.txt");
    fs::write(&path, scrape(&daemon)).unwrap();
    let output = CommandOutput::of(
        Command::new("promtool").args(["check", "metrics"]).stdin(File::open(path).unwrap()),
    );
    assert_eq!(output.code, 0, "{output:?}");
}
