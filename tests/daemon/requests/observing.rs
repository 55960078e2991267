//! What an operator sees of requests.

use std::process::Stdio;

use super::*;
use crate::operating::tap::Tap;
use crate::operating::tools::{CommandOutput, METRICS, command, http_get, metrics_address, run};

#[test]
fn status_and_metrics_show_each_servers_requests() {
    let server =
        line_server(
            |line| if line.ends_with("mute") { String::new() } else { format!("{line}\n") },
        );
    let keys = |timeout| {
        format!(
            "requests = {{ id.length = 2, timeout = '{timeout}', retries = 1, on_failure = '..!' }}\n{METRICS}"
        )
    };
    let daemon = Daemon::start(&lines(&[server.address()], &keys("100ms")));
    let client = daemon.connect("in");
    assert_eq!(ask(&client, "idmute"), "id!");
    daemon.reload(&lines(&[server.address()], &keys("1m"))).unwrap();
    client.round_trip("id\nid\nid\n");
    client.put("idmute\n");
    wait_for_load(&daemon, (1, 0));

    let (_, text) = http_get(&metrics_address(&daemon), "/metrics");
    let text = text.replace(&format!(r#",server="{0}",address="{0}""#, server.address()), "");
    for sample in [
        r#"upstream_requests_total{upstream="pool"} 5"#,
        r#"upstream_requests_failed_total{upstream="pool",reason="timeout"} 1"#,
        r#"server_requests_in_flight{upstream="pool"} 1"#,
        r#"server_request_timeouts_total{upstream="pool"} 2"#,
        r#"server_request_retries_total{upstream="pool"} 1"#,
        r#"server_request_duration_seconds_count{upstream="pool"} 3"#,
        r#"server_request_duration_seconds_bucket{upstream="pool",le="+Inf"} 3"#,
    ] {
        assert!(text.contains(&format!("pipewright_{sample}\n")), "no {sample} in\n{text}");
    }
    assert_eq!(text.matches("_bucket{").count(), 17);
    let status = run(&daemon, &["status"]);
    assert!(
        status.row(&format!("pool {} 3 ", server.address())).contains(" 0 1 0 2 1 <"),
        "{}",
        status.out
    );
    assert_eq!(status.row("upstream pool requests"), "upstream pool requests failed timeout 1");
}

#[test]
fn tap_shows_both_directions_with_the_clients_own_id() {
    let server = line_server(|line| format!("{line}!\n"));
    let daemon = Daemon::start(&lines(&[server.address()], "requests.id.length = 2"));
    let client = daemon.connect("in");
    assert_eq!(ask(&client, "aa"), "aa!");
    let mut tap = Tap::start(&daemon, &["in", "--json"]);
    assert_eq!(ask(&client, "id"), "id!");
    tap.expect(&["in id", "out id!"]);
}

#[test]
fn pipe_prints_the_replies_and_its_exit_status_tells_of_failures() {
    let mut server = named("a");
    let daemon = Daemon::start(&lines(
        &[server.address()],
        "requests = { timeout = '500ms', on_failure = 'no' }",
    ));
    std::fs::write(daemon.dir().join("input"), "1\n2\n").unwrap();
    let pipe = |words: &[&str]| {
        let input = Stdio::from(std::fs::File::open(daemon.dir().join("input")).unwrap());
        let output = CommandOutput::of(command(&daemon, words).stdin(input));
        (output.code, output.out)
    };
    assert_eq!(pipe(&["pipe", "in"]), (0, "a 1\na 2\n".into()));
    assert_eq!(
        pipe(&["pipe", "in", "--dry-run"]),
        (0, format!("{0}\t1\n{0}\t2\n", server.address()))
    );
    server.stop();
    assert_eq!(pipe(&["pipe", "in"]), (1, "no\nno\n".into()));
}
