//! The tables that apply to the whole process.

use std::num::NonZero;
use std::path::PathBuf;
use std::thread;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::values::{
    Address, Endpoint, KIB, MIB, Size, Timeout, UnixAddress, choice, expand_variables, folder_path,
    parse_text, size_within, unknown_name, within,
};

const MAX_THREADS: u32 = 1024;

/// Threads, memory and disk.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeOptions {
    /// The threads that accept connections. With 0, the workers accept.
    #[serde(deserialize_with = "within::<0, MAX_THREADS, _, _>")]
    pub boss_threads: u32,
    /// The threads that serve connections. If unset, one for each available CPU, within any cgroup
    /// quota.
    #[serde(deserialize_with = "within::<1, MAX_THREADS, _, _>")]
    pub worker_threads: Option<u32>,
    /// The percentage of a busy loop's time that goes to I/O, rather than to tasks.
    #[serde(deserialize_with = "within::<1, 100, _, _>")]
    pub io_ratio: u32,
    /// How long open connections get to finish at shutdown.
    pub shutdown_timeout: Timeout,
    /// The limit on payload held in memory, across all connections and queues.
    #[serde(deserialize_with = "size_within::<KIB, { usize::MAX / 4 + 1 }, _, _>")]
    pub buffer_limit: Size,
    /// Holds the states of servers, and a folder for each spool that has no `dir`. If unset, it is
    /// `$STATE_DIRECTORY`.
    #[serde(deserialize_with = "folder_path")]
    pub state_dir: Option<PathBuf>,
}

impl Default for RuntimeOptions {
    fn default() -> Self {
        Self {
            boss_threads: 1,
            worker_threads: None,
            io_ratio: 50,
            shutdown_timeout: Timeout::seconds(8),
            buffer_limit: Size(512 * MIB),
            state_dir: None,
        }
    }
}

impl RuntimeOptions {
    /// `worker_threads`, or its default on this machine.
    pub fn workers(&self) -> usize {
        let cpus = || thread::available_parallelism().map_or(1, NonZero::get);
        self.worker_threads.map_or_else(cpus, |threads| threads as usize)
    }
}

/// Logging, all of which goes to standard error.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LogOptions {
    /// A level, or a tracing filter such as "warn,pipewright::upstream=debug". `RUST_LOG` overrides
    /// it.
    #[serde(deserialize_with = "log_filter")]
    pub level: String,
    /// Lines for people, or one JSON object a line.
    pub format: LogFormat,
}

impl Default for LogOptions {
    fn default() -> Self {
        Self { level: "info".into(), format: LogFormat::Text }
    }
}

choice! {
    pub enum LogFormat {
        Text = "text",
        Json = "json",
    }
}

fn log_filter<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    const LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];

    parse_text(deserializer, "a level such as \"info\"", |text| {
        let directives: Vec<_> = text.split(',').map(str::trim).collect();
        // tracing takes any other bare word for a target, so a typo like "inof" would silence the
        // log.
        let is_known = |directive: &str| {
            directive.contains(['=', '['])
                || directive.starts_with(env!("CARGO_PKG_NAME"))
                || (!directive.is_empty() && directive.parse::<LevelFilter>().is_ok())
        };
        if let Some(word) = directives.iter().find(|directive| !is_known(directive)) {
            return Err(unknown_name("level", word, &LEVELS));
        }
        let filter = directives.join(",");
        EnvFilter::try_new(&filter).map_err(|error| format!("invalid log filter: {error}"))?;
        Ok(filter)
    })
}

/// The control socket and the metrics endpoint. Each is off unless set.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AdminOptions {
    /// The path of the control socket, which `status`, `reload` and the like talk to.
    #[serde(deserialize_with = "control_path")]
    pub control: Option<PathBuf>,
    /// The TCP address that serves `/metrics` and `/healthz`.
    #[serde(deserialize_with = "metrics_address")]
    #[schemars(with = "Option<Address>")]
    pub metrics: Option<Endpoint>,
}

fn control_path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
    parse_text(deserializer, "a path such as \"/run/pipewright/control.sock\"", |text| {
        let text = expand_variables(text)?;
        match text.parse() {
            Ok(Address::Unix(UnixAddress::Path(path))) => Ok(Some(path)),
            Err(_) if !text.is_empty() && !text.starts_with('@') => {
                text.parse::<UnixAddress>().map(|_| Some(text.into()))
            }
            _ => Err("the control socket is a file, whose mode guards it; give its path".into()),
        }
    })
}

fn metrics_address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Endpoint>, D::Error> {
    match Address::deserialize(from)? {
        Address::Tcp(endpoint) => Ok(Some(endpoint)),
        _ => Err(serde::de::Error::custom("metrics are served on TCP, as in \"127.0.0.1:9100\"")),
    }
}
