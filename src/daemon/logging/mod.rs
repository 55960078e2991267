//! Logging to standard error that never makes its caller wait.
//!
//! An event passes the level filter and the rate limit, is formatted on its own thread, and joins
//! a bounded queue. One thread writes that queue out, and reports what was lost or suppressed.

mod moved_targets;
mod queue;
mod rate_limit;
#[cfg(test)]
mod tests;
mod writer;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fmt, panic, thread};

use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{self, Format, FormatEvent, FormatFields, Json};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{EnvFilter, Registry, reload};

use crate::config::{LogFormat, LogOptions};
use queue::Queue;
use rate_limit::RateLimit;
use writer::Writer;

/// Runs `work` with the process's logger installed, and flushes the log afterwards.
pub fn with_logging(
    options: &LogOptions,
    work: impl FnOnce(&Logging) -> Result<(), String>,
) -> Result<(), String> {
    /// Short, since standard error may have no reader.
    const FLUSH_TIMEOUT: Duration = Duration::from_millis(400);

    let logging = init(&options.level, options.format == LogFormat::Json)
        .map_err(|error| format!("cannot log: {error}"))?;
    let outcome = work(&logging);
    logging.flush(FLUSH_TIMEOUT);
    outcome
}

/// Installs the process's logger, and sends panic messages through it. Call it once.
fn init(level: &str, json: bool) -> io::Result<Logging> {
    let variable = |name| env::var(name).ok().filter(|value| !value.trim().is_empty());
    let colour = io::stderr().is_terminal() && variable("NO_COLOR").is_none();
    let (mut logging, dispatch) = Logging::start(io::stderr(), colour)?;
    tracing::dispatcher::set_global_default(dispatch).map_err(io::Error::other)?;
    logging.reconfigure(level, json);
    if let Some(forced) = variable("RUST_LOG") {
        logging.forced_level = usable_filter(&forced);
        logging.reconfigure(level, json);
    }
    log_panics(logging.clone());
    Ok(logging)
}

/// The part of `RUST_LOG` that means something here. tracing takes any unknown word for a target,
/// so a misspelt level would silence the log.
fn usable_filter(variable: &str) -> Option<String> {
    let is_known = |directive: &&str| {
        directive.contains(['=', '[', ':'])
            || directive.parse::<LevelFilter>().is_ok()
            || [env!("CARGO_PKG_NAME"), "access", "traffic", "log"].contains(directive)
    };
    let directives = variable.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    let (known, unknown): (Vec<_>, Vec<_>) = directives.partition(is_known);
    for word in unknown {
        tracing::warn!("`{word}` in RUST_LOG is neither a level nor a target, and is ignored");
    }
    let filter = known.join(",");
    if let Err(error) = EnvFilter::try_new(&filter) {
        tracing::warn!(%error, "RUST_LOG is not a valid filter, and is ignored");
        return None;
    }
    (!known.is_empty()).then_some(filter)
}

#[derive(Clone)]
pub struct Logging {
    queue: Queue,
    rate_limit: RateLimit,
    filter: reload::Handle<EnvFilter, Registry>,
    json: Arc<AtomicBool>,
    /// From `RUST_LOG`.
    forced_level: Option<String>,
}

impl Logging {
    fn start(output: impl AsFd + Send + 'static, colour: bool) -> io::Result<(Self, Dispatch)> {
        let (queue, entries) = Queue::new();
        let rate_limit = RateLimit::new();
        let json = Arc::<AtomicBool>::default();
        let (filter_layer, filter) = reload::Layer::new(EnvFilter::new("info"));
        let format = EitherFormat {
            use_json: json.clone(),
            text: format::format(),
            json: format::format().json().flatten_event(true).with_span_list(false),
        };
        let lines = tracing_subscriber::fmt::layer()
            .with_ansi(colour)
            .log_internal_errors(false)
            .event_format(format)
            .with_writer(queue.clone());
        let layers = Registry::default().with(filter_layer).with(rate_limit.clone()).with(lines);
        let dispatch = Dispatch::new(layers);
        let writer = Writer::new(output, queue.clone(), rate_limit.clone(), dispatch.clone());
        thread::Builder::new().name("log".into()).spawn(|| writer.run(entries))?;
        Ok((Self { queue, rate_limit, filter, json, forced_level: None }, dispatch))
    }

    /// `level` is a tracing filter that the config has validated. `RUST_LOG` still wins.
    pub fn reconfigure(&self, level: &str, json: bool) {
        self.json.store(json, Relaxed);
        let level = moved_targets::translate(self.forced_level.as_deref().unwrap_or(level));
        // A listener asks for its access log itself, so only a filter that names it silences it.
        // Errors show too, unless the filter has a level for all targets, which overrides this one.
        match EnvFilter::try_new(format!("error,access=info,{level}")) {
            // This fails only once the subscriber is gone.
            Ok(filter) => drop(self.filter.reload(filter)),
            Err(error) => tracing::warn!(%error, "the log level is not valid, and is ignored"),
        }
    }

    /// Lines that found the queue full, or that could not be written.
    pub fn lost(&self) -> u64 {
        self.queue.lost()
    }

    /// Warnings and errors that the rate limit left out.
    pub fn suppressed(&self) -> u64 {
        self.rate_limit.suppressed()
    }

    /// Waits until the lines logged so far are written, but never longer than `timeout`.
    pub fn flush(&self, timeout: Duration) {
        self.queue.flush(timeout);
    }
}

/// The default hook writes to standard error itself, which could block a loop.
fn log_panics(logging: Logging) {
    panic::set_hook(Box::new(move |panic| {
        let thread = thread::current();
        let backtrace = Backtrace::capture();
        let captured = backtrace.status() == BacktraceStatus::Captured;
        tracing::error!(
            thread = thread.name(),
            at = panic.location().map(tracing::field::display),
            reason = panic.payload_as_str(),
            backtrace = captured.then(|| tracing::field::display(&backtrace)),
            "panic"
        );
        if thread.name() == Some("main") {
            logging.flush(Duration::from_secs(1));
        }
    }));
}

struct EitherFormat {
    use_json: Arc<AtomicBool>,
    text: Format,
    json: Format<Json>,
}

impl<S, N> FormatEvent<S, N> for EitherFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        writer: format::Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if self.use_json.load(Relaxed) {
            self.json.format_event(context, writer, event)
        } else {
            self.text.format_event(context, writer, event)
        }
    }
}
