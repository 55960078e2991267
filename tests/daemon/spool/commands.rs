//! `spool list`, `dump` and `purge`, and the spool in `status`, the metrics and `pipe`.

use std::io::Read;
use std::process::Stdio;

use serde_json::{Value, json};

use super::*;
use crate::support::{Port, connect};

#[test]
fn a_stopped_daemons_frames_are_listed_dumped_and_purged() {
    let (state, collectors) = (State::new(), [down(), down()]);
    let [first, second] = collectors.each_ref().map(Collector::address);
    let mut daemon = state.start(&config(&collectors, "balance = 'all'"));
    send(&daemon, "plain\n\x1b[2J\u{9b}\n");
    for command in ["list", "dump", "purge"] {
        let (code, _, error) = spool_command(&[command], &state.folder());
        assert!(code == 1 && error.contains("has locked it"), "{error}");
    }
    daemon.stop();

    let output = |words: &[&str], folder: &Path| match spool_command(words, folder) {
        (0, out, error) if error.is_empty() => out,
        failure => panic!("{failure:?}"),
    };
    let table = output(&["list"], state.path());
    let row = table.lines().find(|row| row.contains(first)).unwrap();
    assert_eq!(row.split_whitespace().skip(2).take(2).collect::<Vec<_>>(), ["(copies)", "2"]);
    let dump =
        |format: &[&str]| output(&[&["dump", "--server", first], format].concat(), &state.folder());
    assert_eq!(dump(&[]), "plain\n\\x1b[2J\\xc2\\x9b\n");
    assert_eq!(dump(&["--raw"]), "plain\n\x1b[2J\u{9b}\n");
    let values = |text: String| Vec::from_iter(text.lines().map(|it| it.parse::<Value>().unwrap()));
    assert_eq!(
        values(dump(&["--json"]))[1],
        json!({ "server": first, "payload": { "hex": "1b5b324ac29b" } })
    );

    let (code, _, error) = spool_command(&["purge"], state.path());
    assert!(code == 1 && error.contains("is not a spool"), "{error}");
    assert!(output(&["purge", "--server", first], &state.folder()).starts_with("removed 2 frames"));
    let [left] = &values(output(&["list", "--json"], state.path()))[..] else { panic!() };
    assert_eq!(
        [&left["server"], &left["frames"], &left["bytes"]],
        [&json!(second), &json!(2), &json!(state.size())]
    );
    output(&["purge"], &state.folder());
    assert!(output(&["list"], state.path()).starts_with("no frames"));
}

#[test]
fn a_dump_has_the_order_of_the_drain() {
    let (state, collector) = (State::new(), down());
    state.fill(&config([&collector], "spool.size = '16MiB'"), 0..100_000);
    state.fill(&config([&collector], "spool.size = '16MiB'"), 100_000..100_010);
    assert!(spool_command(&["dump"], &state.folder()).1.as_bytes() == numbered(0..100_010));
}

#[test]
fn status_and_the_metrics_show_the_spool() {
    let (state, collector, port) = (State::new(), down(), Port::reserve());
    let config = config([&collector], &format!("[admin]\nmetrics = '{}'", port.address()));
    let daemon = state.start(&config);
    send(&daemon, numbered(0..1500));
    let bytes = wait_for_spooled(&daemon, 1500).bytes;

    let (scraper, mut metrics) = (connect(&port.address()), String::new());
    scraper.put("GET /metrics HTTP/1.0\r\n\r\n");
    (&scraper).read_to_string(&mut metrics).unwrap();
    let value = |name: &str| {
        let start = format!("pipewright_{name}{{upstream=\"out\"}} ");
        metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok()).expect(name)
    };
    let names = [
        "spool_frames",
        "upstream_frames_queued",
        "spool_bytes",
        "spool_limit_bytes",
        "spool_full",
    ];
    assert_eq!(names.map(value), [1500, 1500, bytes, 1 << 30, 0].map(|it| it as f64));
    assert!(value("spool_oldest_age_seconds") < 60.0);

    // It has no STATE_DIRECTORY, as in an operator's shell.
    let run = |command: &str| {
        let mut pipewright = Command::new(env!("CARGO_BIN_EXE_pipewright"));
        pipewright.arg(command).arg("-c").arg(daemon.config_path());
        pipewright
    };
    let screen = String::from_utf8(run("status").output().unwrap().stdout).unwrap();
    let row = screen.lines().skip_while(|line| !line.contains("SPOOLED")).nth(1).unwrap();
    assert!(row.contains(" 1,500 ") && row.contains("1.0 GiB"), "{screen}");

    // `pipe` leaves the locked spool alone.
    let mut pipe = run("pipe");
    pipe.arg("in").env("STATE_DIRECTORY", state.path()).stdin(Stdio::null());
    assert!(pipe.output().unwrap().status.success());
}
