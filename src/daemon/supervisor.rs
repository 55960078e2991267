//! The main thread: starts the daemon, reloads it on request, and stops it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::admin::endpoints::{self, Endpoints};
use super::admin::inspector::Inspector;
use super::admin::operations::{Operations, ReloadError};
use super::admin::status::ListenerEntry;
use super::logging::{self, Logging};
use super::loops::Loops;
use super::requests::{ReloadOutcome, Request, Requests};
use super::services::Services;
use super::sockets::Sockets;
use super::sockets::systemd::{self, Systemd};
use super::sockets::wanted::Wanted;
use super::spools::LEAST_CLOSE_TIMEOUT;
use super::state_file::{self, States};
use super::state_writer::StateWriter;
use super::watch::Watcher;
use super::{shutdown, signals};
use crate::config::{Files, LogFormat, Plan, RuntimeOptions, Source};
use crate::engine::release_free_memory;
use crate::upstream::Failback;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);

struct Supervisor {
    source: Source,
    /// The current options, but with the thread counts that the process started with.
    runtime: RuntimeOptions,
    services: Services,
    endpoints: Endpoints,
    admin_sockets: Vec<Wanted>,
    inspector: Arc<Inspector>,
    logging: Logging,
    systemd: Arc<Systemd>,
    state: Arc<StateWriter>,
    watcher: Option<Watcher>,
}

/// Runs the daemon until it is told to stop. An error says why it could not start.
pub fn run(source: &Source, plan: &Plan, watch: bool) -> Result<(), String> {
    logging::with_logging(&plan.log, |logging| {
        let requests = Arc::<Requests>::default();
        let mut supervisor = Supervisor::new(source, plan, logging, requests.clone())
            .map_err(|error| format!("cannot start: {error}"))?;
        if let Some(failure) = supervisor.apply(plan)?.into_iter().next() {
            return Err(failure);
        }
        if let Some(path) = source.path().filter(|_| watch) {
            let requests = requests.clone();
            let reload = move |files| drop(requests.reload(Some(files), None));
            let watcher = Watcher::start(path.into(), plan.files.clone(), reload);
            supervisor.watcher =
                Some(watcher.map_err(|error| format!("cannot watch {source}: {error}"))?);
        }
        tracing::info!("ready");
        supervisor.systemd.ready("Running");
        supervisor.serve(&requests);
        supervisor.stop(&requests);
        Ok(())
    })
}

fn state_path(plan: &Plan) -> Option<PathBuf> {
    plan.runtime.state_dir.as_deref().map(state_file::path_in)
}

fn saved_states(plan: &Plan) -> io::Result<States> {
    let Some(path) = state_path(plan) else { return Ok(States::new()) };
    // The image names a folder for every config, and a container may run as a user who cannot enter it.
    let needs_it = plan.upstreams.iter().any(|it| it.options.failback == Failback::Never);
    if !needs_it
        && path.try_exists().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    {
        tracing::warn!(path = %path.display(), "cannot look for the state file, so every server starts enabled");
        return Ok(States::new());
    }
    state_file::read(&path).map_err(io::Error::other)
}

fn raise_descriptor_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the descriptor limit");
    }
}

impl Supervisor {
    fn new(
        source: &Source,
        plan: &Plan,
        logging: &Logging,
        requests: Arc<Requests>,
    ) -> io::Result<Self> {
        let (runtime, inherited) = (&plan.runtime, systemd::inherited_sockets());
        signals::forward_to(requests.clone())?;
        raise_descriptor_limit();
        let runtime =
            RuntimeOptions { worker_threads: Some(runtime.workers() as u32), ..runtime.clone() };
        let (version, boss_threads, worker_threads) =
            (env!("CARGO_PKG_VERSION"), runtime.boss_threads, runtime.workers());
        tracing::info!(%version, boss_threads, worker_threads, "starting with {source}");

        let (loops, systemd) = (Loops::start(&runtime)?, Arc::new(Systemd::from_env()?));
        let state = StateWriter::start()?;
        let inspector = Inspector::new(
            loops.clone(),
            source.to_string(),
            logging.clone(),
            requests,
            state.clone(),
        );
        start_watchdog(&systemd, &inspector)?;
        let mut services = Services::new(loops, Sockets::new(inherited, systemd.clone()), false)?;
        services.pools.saved = saved_states(plan)?;
        let writer = state.clone();
        services.network.on_state_change.get_or_init(|| Box::new(move || writer.save_soon()));
        let (source, logging) = (source.clone(), logging.clone());
        Ok(Self {
            source,
            runtime,
            services,
            endpoints: Endpoints::default(),
            admin_sockets: Vec::new(),
            inspector,
            logging,
            systemd,
            state,
            watcher: None,
        })
    }

    /// Returns notes on what did not take effect.
    fn apply(&mut self, plan: &Plan) -> Result<Vec<String>, String> {
        let admin = endpoints::wanted(&plan.admin)?;
        let mut applied = self.services.apply(plan, admin.clone())?;
        self.logging.reconfigure(&plan.log.level, plan.log.format == LogFormat::Json);
        plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.state.follow(state_path(plan), &applied.inventory.pools);
        self.inspector.inventory.store(Arc::new(applied.inventory));
        self.admin_sockets = admin;
        applied.notes.extend(self.serve_endpoints());

        let RuntimeOptions { boss_threads, worker_threads, .. } = self.runtime;
        let threads = [
            ("boss_threads", boss_threads as usize, plan.runtime.boss_threads as usize),
            ("worker_threads", self.runtime.workers(), plan.runtime.workers()),
        ];
        let changed = threads.iter().filter(|(_, running, wanted)| running != wanted);
        applied.notes.extend(changed.map(|(key, running, wanted)| {
            format!("`{key}` stays {running}: changing it to {wanted} needs a restart")
        }));
        self.runtime = RuntimeOptions { boss_threads, worker_threads, ..plan.runtime.clone() };
        Ok(applied.notes)
    }

    fn serve_endpoints(&mut self) -> Vec<String> {
        let operations: Arc<dyn Operations> = self.inspector.clone();
        self.endpoints.serve(&self.admin_sockets, &self.services.sockets, &operations)
    }

    fn serve(&mut self, requests: &Requests) {
        loop {
            match requests.next(MAINTENANCE_INTERVAL) {
                Some(Request::Reload(mut reload)) => {
                    let outcome = self.reload(reload.files.take());
                    reload.answer(&outcome);
                }
                Some(Request::Stop) => return,
                None => {
                    self.collect_kernel_drops();
                    self.services.tend_spools();
                    let failures = [self.services.listen_again(), self.serve_endpoints()].concat();
                    failures.iter().for_each(|failure| tracing::warn!("{failure}"));
                }
            }
            release_free_memory();
        }
    }

    fn collect_kernel_drops(&self) {
        self.inspector
            .inventory
            .load()
            .listeners
            .iter()
            .for_each(ListenerEntry::collect_kernel_drops);
    }

    fn reload(&mut self, files: Option<Files>) -> ReloadOutcome {
        self.systemd.reloading();
        self.collect_kernel_drops();
        let plan = files.map_or_else(|| self.source.load(), |files| self.source.parse_files(files));
        let outcome =
            plan.map_err(|error| ReloadError::BadConfig(error.to_string())).and_then(|plan| {
                let notes = self.apply(&plan).map_err(ReloadError::Failed)?;
                notes.iter().for_each(|note| tracing::warn!("{note}"));
                self.watcher.iter().for_each(|watcher| watcher.loaded(plan.files.clone()));
                Ok([notes, plan.warnings].concat())
            });
        match &outcome {
            Ok(_) => {
                self.inspector.reloads_ok.fetch_add(1, Relaxed);
                tracing::info!("reloaded {}", self.source);
                self.systemd.ready("Running");
            }
            Err(error) => {
                self.inspector.reloads_failed.fetch_add(1, Relaxed);
                tracing::error!("reload failed, and the running config stays: {error}");
                self.systemd
                    .ready(&format!("Running the previous config; the reload failed: {error}"));
            }
        }
        outcome
    }

    fn stop(mut self, requests: &Requests) {
        self.inspector.is_stopping.store(true, Relaxed);
        self.systemd.stopping("Letting connections finish");
        self.collect_kernel_drops();
        tracing::info!(timeout = %self.runtime.shutdown_timeout, "stopping");
        let keep_waiting = |pause| !matches!(requests.next(pause), Some(Request::Stop));
        let timeout = self.runtime.shutdown_timeout.0;
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        if !self.services.spools.is_empty() {
            requests.delay_exit(LEAST_CLOSE_TIMEOUT);
        }
        let has_finished = shutdown::drain(&mut self.services, timeout, keep_waiting);
        self.services
            .spools
            .close(if has_finished { deadline } else { Some(Instant::now()) }, keep_waiting);
        self.services.sockets.close_for_shutdown(|_| true);
        self.services.sockets.warn_of_backlogs();
        if let Err(error) = self.state.save() {
            tracing::error!("{error}");
        }
        tracing::info!("stopped");
    }
}

/// Notifies systemd's watchdog from a separate thread, so that a stuck loop stops the notifications
/// and a slow reload does not.
fn start_watchdog(systemd: &Arc<Systemd>, inspector: &Arc<Inspector>) -> io::Result<()> {
    let Some(interval) = systemd.watchdog_interval() else { return Ok(()) };
    let (systemd, inspector) = (systemd.clone(), inspector.clone());
    thread::Builder::new().name("watchdog".into()).spawn(move || {
        loop {
            match inspector.stuck_loop() {
                Some(name) => {
                    tracing::error!(name, "an event loop is stuck, so the watchdog is not fed")
                }
                None => systemd.feed_watchdog(),
            }
            thread::sleep(interval);
        }
    })?;
    Ok(())
}
