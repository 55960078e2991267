//! Real syslog senders, over TCP and UDP, reach a line collector through one port.

use std::fs;
use std::io::{BufRead, BufReader};
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::proxying::helpers::{Program, run};
use crate::support::{Daemon, Port, Server, connect, echo, wait_until};

const MESSAGES: usize = 20;

/// The recipe of the manual, and the lines that have reached its collector.
struct Relay {
    daemon: Daemon,
    port: String,
    lines: Arc<Mutex<Vec<String>>>,
    dir: TempDir,
    _held: (Port, Server),
}

impl Relay {
    fn start() -> Self {
        let (reserved, lines) = (Port::reserve(), Arc::<Mutex<Vec<String>>>::default());
        let collected = lines.clone();
        let collector = Server::start(move |stream| {
            for line in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
                collected.lock().unwrap().push(String::from_utf8_lossy(&line).into());
            }
        });
        let (address, to) = (reserved.address(), collector.address());
        let daemon = Daemon::start(&format!(
            r#"
            [listener.in]
            bind = ["tcp://{address}", "udp://{address}"]
            pipeline = [
              {{ type = "syslog", delimiters = ["\n", "\u0000"], flush_partial = true }},
              {{ type = "forward", to = "lines", per = "frame" }},
            ]
            [upstream.lines]
            servers = "{to}"
            pipeline = [{{ type = "syslog", output = "line", on_newline = "escape" }}]
            "#
        ));
        let (port, dir) = (reserved.number().to_string(), TempDir::new().unwrap());
        Self { daemon, port, lines, dir, _held: (reserved, collector) }
    }

    fn write(&self, name: &str, text: &str) -> String {
        let path = self.dir.path().join(name);
        fs::write(&path, text).unwrap();
        path.to_str().unwrap().into()
    }

    /// Waits for a line that ends in each of `endings`. Each must be there once, as a whole message.
    #[track_caller]
    fn expect(&self, endings: impl Iterator<Item = String>) {
        for ending in endings {
            let found = || {
                let lines = self.lines.lock().unwrap();
                Vec::from_iter(lines.iter().filter(|line| line.ends_with(&ending)).cloned())
            };
            wait_until(&format!("a line that ends in {ending:?}"), || !found().is_empty());
            assert!(matches!(&found()[..], [line] if line.starts_with('<')), "{:?}", found());
        }
    }

    /// Expects that nothing was dropped, and that nothing else came, such as a piece of a message.
    #[track_caller]
    fn finish(mut self, messages: usize) {
        assert_eq!(self.daemon.listener("in").frames_dropped.values().sum::<u64>(), 0);
        assert_eq!(self.daemon.upstream("lines").frames_dropped.values().sum::<u64>(), 0);
        self.daemon.stop();
        wait_until("the collector to finish", || self._held.1.open() == 0);
        let lines = self.lines.lock().unwrap();
        assert_eq!(lines.len(), messages, "{lines:#?}");
    }
}

fn numbered(label: &str) -> impl Iterator<Item = String> {
    (0..MESSAGES).map(move |number| format!("{label} says {number}."))
}

/// Each of these functions sends messages, waits for them, and returns how many they were.
fn send_with_logger(relay: &Relay) -> usize {
    let ways = ["--tcp", "--tcp --octet-count", "--tcp --rfc3164", "--udp", "--udp --rfc3164"];
    for flags in ways {
        let label = format!("logger {flags}");
        let file = relay.write("input", &(Vec::from_iter(numbered(&label)).join("\n") + "\n"));
        let mut arguments = vec!["--server", "127.0.0.1", "--port", &relay.port, "--file", &file];
        arguments.extend(flags.split(' '));
        run("logger", &arguments);
        relay.expect(numbered(&label));
    }
    ways.len() * MESSAGES
}

fn send_with_python(relay: &Relay) -> usize {
    let script = format!(
        r#"
import logging, logging.handlers, socket, sys
kind = sys.argv[1]
handler = logging.handlers.SysLogHandler(("127.0.0.1", {}), socktype=getattr(socket, kind))
log = logging.getLogger()
log.addHandler(handler)
for number in range({MESSAGES}):
    log.error("python %s says %d.", kind, number)
if kind == "SOCK_DGRAM":
    log.error("Traceback\n  line 1")
handler.close()
"#,
        relay.port
    );
    for kind in ["SOCK_STREAM", "SOCK_DGRAM"] {
        run("python3", &["-c", &script, kind]);
        relay.expect(numbered(&format!("python {kind}")));
    }
    relay.expect(["Traceback#012  line 1".into()].into_iter());
    2 * MESSAGES + 1
}

fn send_with_rsyslogd(relay: &Relay) -> usize {
    let protocols = [r#""udp""#, r#""tcp""#, r#""tcp" TCP_Framing="octet-counted""#];
    let templates = ["", r#"template="RSYSLOG_SyslogProtocol23Format""#];
    let ways = Vec::from_iter(protocols.iter().flat_map(|p| templates.map(|t| (p, t))));
    let (input, port, dir) = (Port::reserve(), &relay.port, relay.dir.path().display());
    let mut config = format!(
        "global(workDirectory=\"{dir}\")\nmodule(load=\"imtcp\")\n\
         input(type=\"imtcp\" address=\"127.0.0.1\" port=\"{}\")\n",
        input.number()
    );
    for (way, (protocol, template)) in ways.iter().enumerate() {
        config += &format!(
            "if $msg contains 'rsyslogd {way} says' then action(type=\"omfwd\" \
             target=\"127.0.0.1\" port=\"{port}\" protocol={protocol} {template})\n"
        );
    }
    let file = relay.write("rsyslog.conf", &config);
    let _rsyslogd =
        Program::serving("rsyslogd", &["-n", "-i", "NONE", "-f", &file], &input.address());
    let source = connect(&input.address());
    for way in 0..ways.len() {
        let label = format!("rsyslogd {way}");
        numbered(&label).for_each(|text| source.put(format!("<13>1 - host app - - - {text}\n")));
        relay.expect(numbered(&label));
    }
    ways.len() * MESSAGES
}

fn send_with_haproxy(relay: &Relay) -> usize {
    let target = format!("127.0.0.1:{}", relay.port);
    let ways = [&*target, &format!("{target} format rfc5424"), "ring@lines", "ring@counted"];
    let (server, fronts) = (Server::start(echo), ways.map(|_| Port::reserve()));
    let ready = Port::reserve();
    let mut config = format!(
        "global\n maxconn 100\n nbthread 1\n\
         defaults\n mode tcp\n timeout connect 1m\n timeout client 1m\n timeout server 1m\n\
         ring lines\n format rfc3164\n server relay {target}\n\
         ring counted\n format rfc5424\n server relay {target} log-proto octet-count\n"
    );
    for (way, (log, front)) in ways.iter().zip(&fronts).enumerate() {
        config += &format!(
            "listen way{way}\n bind {}\n log {log} local0 info info\n \
             log-format 'haproxy {way} says %U.'\n server echo {}\n",
            front.address(),
            server.address()
        );
    }
    // Connecting to one of the others to see whether HAProxy is up would be logged.
    config += &format!("listen ready\n bind {}\n", ready.address());
    let file = relay.write("haproxy.cfg", &config);
    let _haproxy = Program::serving("haproxy", &["-db", "-f", &file], &ready.address());
    for (way, front) in fronts.iter().enumerate() {
        // Each message holds the number of bytes that its client sent.
        for length in 0..MESSAGES {
            let client = connect(&front.address());
            client.put(vec![b'x'; length]);
            client.finish();
            client.drain();
        }
        relay.expect(numbered(&format!("haproxy {way}")));
    }
    ways.len() * MESSAGES
}

#[test]
#[ignore = "needs rsyslogd, util-linux logger, haproxy and python3"]
fn each_message_of_each_sender_is_one_line() {
    let relay = Relay::start();
    let senders = [send_with_logger, send_with_python, send_with_rsyslogd, send_with_haproxy];
    let messages = senders.iter().map(|send| send(&relay)).sum();
    relay.finish(messages);
}
