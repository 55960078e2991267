//! util-linux `logger` and other senders, through a relay, to a real rsyslogd.

use std::fs;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::support::{Daemon, Launch, wait_for, wait_until};

/// An rsyslogd in a directory of its own. It looks up no sender's name.
pub struct Rsyslog {
    child: Child,
    dir: TempDir,
}

impl Rsyslog {
    /// Writes each message that it gets to the file `messages`, as a line in this format.
    pub fn writing(format: &str) -> Self {
        Self::with_rules(|path| {
            format!(
                r#"template(name="plain" type="string" string="{format}\n")
            action(type="omfile" file="{path}/messages" template="plain")"#
            )
        })
    }

    /// Listens on three loopback ports, whose inputs are named 1 to 3.
    pub fn with_rules(rules: impl FnOnce(&str) -> String) -> Self {
        Self::with_config(|path| {
            let input = |n| {
                format!(
                    r#"input(type="imtcp" name="{n}" address="127.0.0.1" port="0" listenPortFileName="{path}/port{n}")"#
                )
            };
            format!("module(load=\"imtcp\")\n{}\n{}", [1, 2, 3].map(input).join("\n"), rules(path))
        })
    }

    /// `config` gets the path of the directory.
    pub fn with_config(config: impl FnOnce(&str) -> String) -> Self {
        let dir = TempDir::new().unwrap();
        let path = dir.path().to_str().unwrap();
        let global =
            format!(r#"global(workDirectory="{path}" maxMessageSize="32k" net.enableDNS="off")"#);
        fs::write(dir.path().join("rsyslog.conf"), global + "\n" + &config(path)).unwrap();
        let mut command = Command::new("/usr/sbin/rsyslogd");
        command.args(["-n", "-i", "NONE", "-f"]).arg(dir.path().join("rsyslog.conf"));
        Self { child: command.stdin(Stdio::null()).spawn().unwrap(), dir }
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap_or_default()
    }

    pub fn address(&self, input: usize) -> String {
        let port = || self.read(&format!("port{input}")).trim().parse::<u16>().ok();
        format!("127.0.0.1:{}", wait_for("rsyslogd to listen", port))
    }

    /// Waits for the lines that begin with `prefix`, in any order. Its own messages do not.
    #[track_caller]
    fn expect(&self, prefix: &str, mut expected: Vec<String>) {
        let mut arrived = wait_for("rsyslogd to write every message", || {
            let written = self.read("messages");
            let ours = written.lines().filter_map(|line| line.strip_prefix(prefix));
            let ours: Vec<_> = ours.map(str::to_owned).collect();
            (ours.len() >= expected.len() && written.ends_with('\n')).then_some(ours)
        });
        arrived.sort();
        expected.sort();
        assert_eq!(arrived, expected);
    }
}

impl Drop for Rsyslog {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "needs rsyslogd and util-linux logger"]
fn logger_arrives_intact_at_rsyslogd() {
    let rsyslog = Rsyslog::writing("%pri% %app-name% %msg%");
    let config = include_str!("../../config/examples/syslog.toml");
    let mut launch = Launch::new(config).env("SYSLOG_BIND", "127.0.0.1:0");
    for input in 1..=3 {
        launch = launch.env(&format!("SYSLOG_COLLECTOR_{input}"), &rsyslog.address(input));
    }
    let daemon = launch.start();
    let addresses = daemon.listener("syslog").addresses;

    let mut messages: Vec<_> = (0..50).map(|n| format!("{n} grüße <{n}> \"quoted\"")).collect();
    messages.push("long ".repeat(2000) + "end");
    let file = rsyslog.dir.path().join("input");
    fs::write(&file, messages.join("\n") + "\n").unwrap();

    let mut expected = Vec::new();
    for (tag, flags, address) in [
        ("lines", &["--tcp"][..], &addresses[0]),
        ("counted", &["--tcp", "--octet-count"], &addresses[0]),
        ("datagrams", &["--udp"], &addresses[1]),
    ] {
        let port = address.rsplit_once(':').unwrap().1;
        let logger = |last: &[&str]| {
            let mut command = Command::new("logger");
            command.args(["--server", "127.0.0.1", "--port", port, "--size", "20000"]).args(flags);
            command.args(["--priority", "local3.warning", "--tag", tag]).args(last);
            assert!(command.status().unwrap().success());
        };
        logger(&["--file", file.to_str().unwrap()]);
        expected.extend(messages.iter().map(|message| format!("{tag} {message}")));
        if tag != "lines" {
            // rsyslogd escapes the newline, which shows that it got one message.
            logger(&["first\nsecond"]);
            expected.push(format!("{tag} first#012second"));
        }
    }

    rsyslog.expect("156 ", expected);
    wait_until("the acknowledgements", || daemon.upstream("collectors").frames_queued == 0);
    assert!(daemon.upstream("collectors").servers.iter().all(|server| server.frames_written > 40));
}

#[test]
#[ignore = "needs rsyslogd"]
fn rsyslogd_reads_the_host_that_syslog_host_adds() {
    let rsyslog = Rsyslog::writing("%inputname% %hostname%|%pri%|%syslogtag%|%msg%");
    let daemon = Daemon::start(&format!(
        "[listener.in]
        bind = '127.0.0.1:0'
        pipeline = [{{ type = 'proxy_protocol', trusted = '127.0.0.1' }}, 'syslog', 'syslog_host',
            {{ type = 'forward', to = '{}', per = 'frame' }}]",
        rsyslog.address(1)
    ));
    let cases = [
        // busybox, and the C library
        ("<38>Mar  1 10:00:00 su: failed", "HOST|38|su:| failed"),
        // HAProxy
        ("<134>Mar 11 10:00:00 haproxy[12]: up", "HOST|134|haproxy[12]:| up"),
        ("<134>Mar 11 10:00:00 lb haproxy[12]: up", "lb|134|haproxy[12]:| up"),
        ("<6>short format", "HOST|6|short| format"),
        // rsyslog
        ("<14>2024-03-01T10:00:00.123456+01:00 app: x", "HOST|14|app:| x"),
        ("<14>2024-03-01T10:00:00.123456+01:00 web app: x", "web|14|app:| x"),
        // Cisco IOS and ASA
        ("<189>123: *Mar  1 10:00:00.1: %SYS-5: x", "HOST|189|123:| *Mar  1 10:00:00.1: %SYS-5: x"),
        ("<166>Mar 01 2024 10:00:00: %ASA-6-1: x", "HOST|166|%ASA-6-1:| x"),
        // Python
        ("<14>disk full\0", "HOST|14|disk| full"),
        (r#"<14>{"a": 1}"#, r#"HOST|14|| {"a": 1}"#),
        ("<14>[main] started", "HOST|14|| [main] started"),
        ("app: no priority", "HOST|13|app:| no priority"),
        ("<14>1 2024-03-01T10:00:00Z - app 12 - - x", "ADDRESS|14|app[12]|x"),
        ("<14>1 - web app 12 - - x", "web|14|app[12]|x"),
    ];
    let mut expected = Vec::new();
    for (family, address, host) in
        [(4, "192.0.2.7", "192.0.2.7"), (6, "2001:db8::1", "2001-db8--1"), (6, "::1", "0--1")]
    {
        let client = daemon.connect("in");
        client.put(format!("PROXY TCP{family} {address} {address} 1 2\r\n"));
        for (message, parsed) in cases {
            client.put(format!("{} {message}", message.len()));
            expected.push(parsed.replace("HOST", host).replace("ADDRESS", address));
        }
    }
    rsyslog.expect("1 ", expected);
}
