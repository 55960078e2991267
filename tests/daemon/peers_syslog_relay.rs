//! The syslog relay example, and its recipe's rsyslog config, each between real rsyslog senders and
//! collectors.

use crate::peers_syslog::Rsyslog;
use crate::proxying::helpers::{connect_from, launch_example, recipe_config};
use crate::support::{Port, connect, try_connect, wait_until};

const SIEM: usize = 1;
const PAYMENTS: usize = 2;
const ARCHIVE: usize = 3;

/// The options of each of the sender's actions.
const WAYS: [&str; 3] = [
    r#"protocol="tcp""#,
    r#"protocol="tcp" TCP_Framing="octet-counted" template="RSYSLOG_SyslogProtocol23Format""#,
    r#"protocol="udp""#,
];

/// The collectors that a message is meant for.
fn destinations(priority: usize, text: &str) -> Vec<usize> {
    let (facility, severity) = (priority / 8, priority % 8);
    let last = if text.starts_with("app=orders ") { PAYMENTS } else { ARCHIVE };
    match (facility, severity) {
        (_, 7) => vec![],
        (4 | 10, _) => vec![SIEM, ARCHIVE],
        (_, ..=2) => vec![SIEM, last],
        _ => vec![last],
    }
}

/// One rsyslogd with an input for each collector. It writes `INPUT PRI HOST APP TEXT`.
struct Collectors(Rsyslog);

impl Collectors {
    fn start() -> Self {
        Self(Rsyslog::writing("%inputname% %pri% %hostname% %app-name% %msg%"))
    }

    /// Sorted, and without what the rsyslogds say about themselves.
    fn messages(&self) -> Vec<String> {
        let written = self.0.read("messages");
        let whole = written.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        // RFC 3164 makes the space after the tag part of the text, and RFC 5424 does not.
        let mut messages: Vec<_> = whole
            .filter(|line| line.contains(" shop "))
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
            .collect();
        messages.sort();
        messages
    }

    #[track_caller]
    fn expect(&self, expected: &mut Vec<String>) {
        wait_until("the messages to be written", || self.messages().len() >= expected.len());
        expected.sort();
        assert_eq!(&self.messages(), expected);
    }
}

/// Sends every priority in every way to the relay on `port`, and checks all that arrives.
fn exercise(port: &Port, collectors: &Collectors) {
    let action = |(way, options)| {
        format!(
            "if $msg contains 'way {way}' then \
             action(type=\"omfwd\" target=\"127.0.0.1\" port=\"{}\" {options})\n",
            port.number()
        )
    };
    let sender = Rsyslog::with_rules(|_| WAYS.iter().enumerate().map(action).collect());
    let (source, mut expected) = (connect(&sender.address(1)), Vec::new());
    for way in 0..WAYS.len() {
        for text in ["app=orders paid", "app=ordersx paid"].map(|text| format!("{text} way {way}"))
        {
            for priority in 0..192 {
                source.put(format!("<{priority}>Jan  2 03:04:05 web1 shop: {text}\n"));
                let inputs = destinations(priority, &text).into_iter();
                expected.extend(inputs.map(|input| format!("{input} {priority} web1 shop {text}")));
                // In bursts, which are too small to overflow a UDP socket's buffer.
                if priority % 64 == 63 {
                    collectors.expect(&mut expected);
                }
            }
        }
    }

    // An appliance that leaves its host name out.
    let appliance = connect_from("127.0.0.7", &port.address());
    appliance.put("<14>Jan  2 03:04:05 shop: door open\n");
    expected.push(format!("{ARCHIVE} 14 127.0.0.7 shop door open"));
    collectors.expect(&mut expected);
}

#[test]
#[ignore = "needs rsyslogd"]
fn the_syslog_relay_example_sorts_the_messages_of_rsyslogd() {
    let (port, collectors) = (Port::reserve(), Collectors::start());
    let _daemon = launch_example(
        include_str!("../../config/examples/syslog-relay.toml"),
        &[
            ("SYSLOG_BIND", &port.address()),
            ("SYSLOG_SIEM", &collectors.0.address(SIEM)),
            ("SYSLOG_PAYMENTS", &collectors.0.address(PAYMENTS)),
            ("SYSLOG_ARCHIVE", &collectors.0.address(ARCHIVE)),
        ],
    );
    exercise(&port, &collectors);
}

#[test]
#[ignore = "needs rsyslogd"]
fn the_recipe_for_rsyslogd_sorts_them_alike() {
    let (port, collectors) = (Port::reserve(), Collectors::start());
    let spelled = |address: String| address.replace(':', "\" port=\"");
    let config = recipe_config(
        include_str!("../../docs/syslog-relay.md"),
        &[
            (r#"0.0.0.0" port="5514"#, &spelled(port.address())),
            (r#"siem.internal" port="514"#, &spelled(collectors.0.address(SIEM))),
            (r#"payments.internal" port="514"#, &spelled(collectors.0.address(PAYMENTS))),
            (r#"archive.internal" port="514"#, &spelled(collectors.0.address(ARCHIVE))),
        ],
    );
    let _relay = Rsyslog::with_config(|_| config);
    wait_until("the relay to listen", || try_connect(&port.address()).is_ok());
    exercise(&port, &collectors);
}
