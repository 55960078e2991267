//! `pipewright pipe`, with and without `--dry-run`.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use tempfile::TempDir;

use super::collector::{Collector, wait_for_lines};
use super::numbered::{expect_each_once, numbered};
use super::traffic::udp_socket;
use super::{list, per_frame_config, with_runtime};
use crate::support::{Daemon, MIB, Port, Server, echo, random_bytes, wait_for};

struct Pipe {
    child: Child,
    dir: TempDir,
}

struct Outcome {
    code: i32,
    stdout: Vec<u8>,
    stderr: String,
}

impl Pipe {
    fn start(config: &str, arguments: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("config.toml"), config).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_pipewright"));
        command.args(["pipe", "-c", "config.toml"]).args(arguments).current_dir(dir.path());
        command.stderr(fs::File::create(dir.path().join("stderr")).unwrap()).env_remove("RUST_LOG");
        Self { child: command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), dir }
    }

    fn exit_code(&mut self) -> i32 {
        wait_for("pipe to exit", || self.child.try_wait().unwrap()).code().unwrap()
    }

    fn feed(mut self, input: impl Into<Vec<u8>>) -> Outcome {
        let (mut stdin, input) = (self.child.stdin.take().unwrap(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        let stdout = self.child.stdout.take().map(|mut stdout| {
            thread::spawn(move || {
                let mut bytes = Vec::new();
                stdout.read_to_end(&mut bytes).unwrap();
                bytes
            })
        });
        Outcome {
            code: self.exit_code(),
            stdout: stdout.map_or_else(Vec::new, |reader| reader.join().unwrap()),
            stderr: fs::read_to_string(self.dir.path().join("stderr")).unwrap(),
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Outcome {
    #[track_caller]
    fn success(self) -> Vec<u8> {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    fn failure(self, code: i32, message: &str) -> Vec<u8> {
        assert!(
            self.code == code && self.stderr.contains(message),
            "{}: {}",
            self.code,
            self.stderr
        );
        self.stdout
    }
}

fn listener(pipeline: &str) -> String {
    format!("[listener.in]\nbind = '127.0.0.1:0'\npipeline = [{pipeline}]\n")
}

fn forward_to(address: &str) -> String {
    format!("{{ type = 'forward', to = '{address}' }}")
}

fn dry_run(config: &str, input: impl Into<Vec<u8>>) -> Outcome {
    Pipe::start(config, &["in", "--dry-run"]).feed(input)
}

#[test]
fn large_binary_input_comes_back_unchanged() {
    let (server, input) = (Server::start(echo), random_bytes(1, 16 * MIB));
    for pipeline in ["'echo'".into(), forward_to(server.address())] {
        assert!(Pipe::start(&listener(&pipeline), &["in"]).feed(&input[..]).success() == input);
    }
}

#[test]
fn it_binds_nothing_so_it_runs_beside_the_daemon() {
    let taken = Server::tcp();
    let config = listener("'echo'").replace("127.0.0.1:0", taken.address());
    assert_eq!(Pipe::start(&config, &["in"]).feed("hello").success(), b"hello");
}

#[test]
fn per_frame_forwarding_delivers_everything_before_it_exits() {
    let collectors = Collector::several::<2>();
    let pipe = Pipe::start(&per_frame_config(&list(&collectors), "queue = '64KiB'"), &["in"]);
    assert_eq!(pipe.feed(numbered(0..100_000)).success(), b"");
    expect_each_once(&collectors, 0..100_000);
}

#[test]
fn output_is_not_held_back_for_more_input() {
    for (arguments, reply) in [(&["in"][..], "ab"), (&["in", "--dry-run"], "echo\tab\n")] {
        let mut pipe =
            Pipe::start(&listener("{ type = 'fixed_length', length = 2 }, 'echo'"), arguments);
        let mut stdout = pipe.child.stdout.take().unwrap();
        pipe.child.stdin.as_mut().unwrap().write_all(b"ab").unwrap();
        let reader = thread::spawn(move || {
            let mut got = vec![0; reply.len()];
            stdout.read_exact(&mut got).map(|()| got)
        });
        wait_for("the reply", || reader.is_finished().then_some(()));
        assert_eq!(reader.join().unwrap().unwrap(), reply.as_bytes());
    }
}

#[test]
fn it_ends_when_the_server_has_answered_and_the_input_has_ended() {
    let server = Server::start(|stream| stream.put(format!("{} bytes", stream.rest().len())));
    let pipe = Pipe::start(&listener(&forward_to(server.address())), &["in"]);
    assert_eq!(pipe.feed("12345").success(), b"5 bytes");
}

#[test]
fn it_ends_when_nobody_reads_its_output() {
    for arguments in [&["in"][..], &["in", "--dry-run"]] {
        let mut pipe = Pipe::start(&listener("'line', 'echo'"), arguments);
        pipe.child.stdout = None;
        let outcome = pipe.feed(numbered(0..100_000));
        assert!(outcome.code <= 1 && !outcome.stderr.contains("panic"), "{}", outcome.stderr);
    }
}

#[test]
fn the_exit_status_says_whether_everything_got_through() {
    let run = |config: &str, input: &str| Pipe::start(config, &["in"]).feed(input);
    let json = listener("'json', 'echo'");
    let quiet = run(&json, "");
    assert_eq!(quiet.stderr, "");
    assert_eq!(quiet.success(), b"");
    assert_eq!(run(&json, "[1] x").failure(1, "offset=4"), b"[1]\n");
    assert_eq!(run(&json, "[1][").failure(1, "1 frame was dropped (unfinished)"), b"[1]\n");
    let filter = listener("'line', { type = 'filter', drop = 'b' }, 'echo'");
    assert_eq!(run(&filter, "a\nb\n").success(), b"a\n");

    let refusing = Port::reserve();
    run(&listener(&forward_to(&refusing.address())), "x").failure(1, "connect_failed");
    let queueing = per_frame_config(
        &format!("'{}'", refusing.address()),
        "balance = 'hash'\nunavailable = 'queue'",
    );
    run(&with_runtime(&queueing, "shutdown_timeout = '100ms'"), "a\nb\n")
        .failure(1, "2 frames were dropped (shutdown)");

    Pipe::start(&json, &["inn"]).feed("").failure(2, "`in`");
    run(&listener("'ecko'"), "").failure(78, "`echo`");
}

#[test]
fn a_dry_run_opens_no_connection_and_agrees_with_the_daemon() {
    const LINES: usize = 3000;
    let by_key = "balance = 'hash'\nkey = { until = ':' }";
    for settings in [by_key, "balance = 'hash'", "", "balance = 'all'"] {
        let collectors = Collector::several::<3>();
        let [a, b, c] = collectors.each_ref().map(Collector::address);
        let config = per_frame_config(
            &format!("['{a}', '{b}', {{ address = '{c}', weight = 2 }}]"),
            settings,
        );
        let config =
            if settings.contains("all") { config.replace(", weight = 2", "") } else { config };
        let checked = format!("{config}\nhealth = {{ interval = '1ms' }}");
        let report = String::from_utf8(dry_run(&checked, numbered(0..LINES)).success()).unwrap();
        assert_eq!(report.lines().count(), LINES);
        assert!(collectors.iter().all(|collector| collector.server.accepted() == 0));

        let daemon = Daemon::start(&config);
        daemon.connect("in").put(numbered(0..LINES));
        wait_for_lines(&collectors, report.matches("127.0.0.1:").count());
        for collector in &collectors {
            let rows = report.lines().map(|line| line.split_once('\t').unwrap());
            let its =
                rows.filter(|(servers, _)| servers.split(',').any(|s| s == collector.address()));
            assert!(its.map(|(_, payload)| payload).eq(collector.lines()), "with {settings}");
        }
    }
}

#[test]
fn a_dry_run_escapes_payloads_and_shows_mirrors() {
    let port = Port::reserve();
    let refusing = port.address();
    let config = listener(&format!(
        "'varint', {{ type = 'mirror', to = '{refusing}' }}, {}",
        forward_to("unix:nowhere")
    ));
    let payload = r"\x1b[\n\xff\t";
    let expected = format!("mirror {refusing}\t{payload}\nunix:nowhere\t{payload}\n");
    assert_eq!(dry_run(&config, b"\x05\x1b[\n\xff\t").success(), expected.as_bytes());
}

#[test]
fn a_dry_run_drops_what_a_real_one_would_and_fails_as_it_would() {
    let fixed =
        per_frame_config("'unix:nowhere'", "pipeline = { type = 'fixed_length', length = 2 }");
    let server = udp_socket();
    let datagrams =
        per_frame_config(&format!("'udp://{}'", server.local_addr().unwrap()), "max_datagram = 2");
    let per_connection = fixed.replace("\"frame\"", "'connection'");
    for (config, rows) in [(fixed, 3), (datagrams, 3), (per_connection, 2)] {
        let report =
            dry_run(&config, "ab\nabc\ncd\n").failure(1, "1 frame was dropped (unencodable)");
        let report = String::from_utf8(report).unwrap();
        let dropped: Vec<_> = report.lines().map(|row| row.starts_with("dropped (")).collect();
        assert_eq!(dropped, [false, true, false][..rows], "{report}");
    }
}

#[test]
fn a_dry_run_keeps_up_with_large_input() {
    let report = dry_run(&listener("'line', 'discard'"), numbered(0..200_000)).success();
    assert_eq!(report.len(), numbered(0..200_000).len() + 200_000 * "discard\t".len());
}

#[test]
fn a_udp_pipeline_that_needs_frames_before_its_framer_is_refused() {
    for early in [
        "{ type = 'filter', drop = 'a' }",
        "{ type = 'insert', text = 'a' }",
        "{ type = 'mirror', to = 'udp://127.0.0.1:9', per = 'frame' }",
    ] {
        let config = format!(
            "[listener.in]\nbind = 'udp://127.0.0.1:0'\npipeline = [{early}, 'line', 'echo']"
        );
        Pipe::start(&config, &["in", "--dry-run"]).feed("b\n").failure(2, "put a framer");
    }
}

#[test]
fn the_pipeline_sees_the_client_that_is_named() {
    let config = "[listener.in]\nbind = '127.0.0.1:0'
        pipeline = ['line', { type = 'insert', text = ' {client_ip}' }, 'echo']";
    let output = Pipe::start(config, &["in", "--client", "192.0.2.7"]).feed("from\n").success();
    assert_eq!(output, b"from 192.0.2.7\n");
}

#[test]
fn the_options_for_real_senders_hold_in_a_pipe_and_its_dry_run() {
    let collector = Collector::start();
    let config = |on_newline| {
        let writer = format!("{{ type = 'syslog', output = 'line', on_newline = '{on_newline}' }}");
        let reader = r#"{ type = "syslog", delimiters = "\u0000", flush_partial = true }"#;
        per_frame_config(&list([&collector]), &format!("pipeline = {writer}"))
            .replace("\"line\"", reader)
    };
    let input = "<1>a\n\0\0<2>b\nc";
    assert_eq!(Pipe::start(&config("escape"), &["in"]).feed(input).code, 0);
    collector.expect("<1>a\n<2>b#012c\n");

    let (server, dropped) = (collector.address(), "dropped (the payload holds a line feed)");
    for (on_newline, second, code) in [("escape", server, 0), ("drop", dropped, 1)] {
        let outcome = Pipe::start(&config(on_newline), &["in", "--dry-run"]).feed(input);
        let expected = format!("{server}\t<1>a\\n\n{second}\t<2>b\\nc\n");
        assert_eq!((String::from_utf8(outcome.stdout).unwrap(), outcome.code), (expected, code));
    }
}
