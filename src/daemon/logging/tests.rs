use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use tracing::{debug, info, warn};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(20);

fn logging_to<T>(output: impl AsFd + Send + 'static, body: impl FnOnce(&Logging) -> T) -> T {
    let (logging, dispatch) = Logging::start(output, false).unwrap();
    tracing::dispatcher::with_default(&dispatch, || {
        logging.reconfigure("info", true);
        body(&logging)
    })
}

fn capture(body: impl FnOnce(&Logging)) -> String {
    let file = NamedTempFile::new().unwrap();
    logging_to(file.reopen().unwrap(), |logging| {
        body(logging);
        logging.flush(TIMEOUT);
    });
    fs::read_to_string(file).unwrap()
}

fn records(text: &str, message: &str) -> Vec<Value> {
    let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|record| record["message"] == message).collect()
}

#[test]
fn a_burst_of_access_lines_is_all_written_with_flat_fields() {
    let text = capture(|_| (0..10_000).for_each(|id| info!(target: "access", id, "open")));
    let ids = records(&text, "open").into_iter().map(|record| record["id"].as_u64().unwrap());
    assert!(ids.eq(0..10_000));
}

#[test]
fn level_and_format_change_while_running() {
    let text = capture(|logging| {
        for (level, json) in [("info", true), ("debug", false), ("error", true)] {
            logging.reconfigure(level, json);
            debug!(round = level, "detail");
        }
        info!(target: "access", "kept");
        logging.reconfigure("info,access=off", true);
        info!(target: "access", "silenced");
    });
    let [detail, kept] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
    assert!(detail.contains(" DEBUG ") && detail.ends_with("detail round=\"debug\""), "{detail}");
    assert_eq!(records(kept, "kept").len(), 1);
}

#[test]
fn repeated_warnings_are_suppressed_by_site_and_accounted_for() {
    let mut suppressed = 0;
    let text = capture(|logging| {
        for _ in 0..1000 {
            warn!("again");
            warn!(target: "traffic", "exempt");
        }
        warn!("once");
        suppressed = logging.suppressed();
    });
    let notices = records(&text, "repeated log lines were suppressed");
    assert!(suppressed > 900);
    assert_eq!(notices.iter().map(|n| n["lines"].as_u64().unwrap()).sum::<u64>(), suppressed);
    assert_eq!(records(&text, "again").len() as u64, 1000 - suppressed);
    assert_eq!((records(&text, "exempt").len(), records(&text, "once").len()), (1000, 1));
}

#[test]
fn an_unread_output_loses_counted_lines_and_says_so_later() {
    for non_blocking in [false, true] {
        let (reader, output) = UnixStream::pair().unwrap();
        output.set_nonblocking(non_blocking).unwrap();
        reader.set_read_timeout(Some(TIMEOUT)).unwrap();
        logging_to(output, |logging| {
            let filler = "x".repeat(10_000);
            (0..1500).for_each(|_| info!(filler, "flood"));
            logging.flush(Duration::from_millis(10));
            let lost = logging.lost();
            assert!(lost > 0);
            let (mut written, mut noticed) = (0, 0);
            let mut lines = BufReader::new(&reader).lines().map(Result::unwrap);
            while written < 1500 - lost || noticed < lost {
                let record: Value = serde_json::from_str(&lines.next().unwrap()).unwrap();
                written += u64::from(record["message"] == "flood");
                noticed += record["lines"].as_u64().unwrap_or(0);
            }
            assert_eq!((written, noticed), (1500 - lost, lost));
        });
    }
}

#[test]
fn write_errors_are_counted_and_noticed_once_a_reader_is_back() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("fifo");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let open_reader = || File::options().read(true).write(true).open(&path).unwrap();
    let first_reader = open_reader();
    let output = File::options().write(true).open(&path).unwrap();
    drop(first_reader);
    logging_to(output, |logging| {
        (0..5).for_each(|_| info!("unheard"));
        logging.flush(TIMEOUT);
        assert_eq!(logging.lost(), 5);

        let mut lines = BufReader::new(open_reader()).lines().map(Result::unwrap);
        info!("heard");
        assert_eq!(records(&lines.next().unwrap(), "heard").len(), 1);
        assert_eq!(records(&lines.next().unwrap(), "log lines were lost")[0]["lines"], 5);
    });
}

#[test]
fn a_filter_that_names_a_module_as_it_was_called_still_applies() {
    let passed = |filter| {
        let text = capture(|logging| {
            logging.reconfigure(filter, true);
            info!(target: "pipewright::upstream::send::sender", "sender");
            info!(target: "pipewright::upstream::send::distributor", "distributor");
            info!(target: "pipewright::upstream::pool", "pool");
        });
        ["sender", "distributor", "pool"].map(|message| records(&text, message).len())
    };
    assert_eq!(passed("info,pipewright::upstream::dealer=off"), [0, 0, 1]);
    assert_eq!(passed("error,pipewright::upstream::dealer"), [1, 1, 0]);
    assert_eq!(
        passed("pipewright::upstream::dealer::deal=info,pipewright::upstream::dealer=off"),
        [0, 1, 0]
    );
    assert_eq!(passed("pipewright::upstream=off,pipewright::upstream::send=info"), [1, 1, 0]);
}
