//! The method: interleaved rounds, each giving every candidate one measured turn.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use crate::load::{self, Load};
use crate::machine::Machine;
use crate::process::{self, Process};
use crate::scenario::{Addresses, FrameJob, Job, Threads};
use crate::servers::{Kind, Server, Tuning};
use crate::{Result, outage, report};

const WARM_UP: Duration = Duration::from_millis(200);
/// The JVM's warm-up comes in passes, so that the code for a pause in the load is compiled too.
const JVM_WARM_UP_PASSES: usize = 35;
/// Lets a server finish with the last replies before its idleness is measured.
const SETTLE: Duration = Duration::from_millis(200);
const IDLE_CONNECTIONS: usize = 8_000;

/// One server doing one job: a row of the report.
pub struct Candidate<'a> {
    pub server: &'a Server,
    pub job: Job,
    pub threads: Threads,
    pub tuning: Tuning,
    /// Distinguishes candidates that share a server.
    pub case: String,
}

impl Candidate<'_> {
    pub fn label(&self) -> String {
        match self.case.as_str() {
            "" => self.server.name.clone(),
            case => format!("{}, {case}", self.server.name),
        }
    }

    /// Each turn gets a new process, so that no round inherits another's heap. Netty is reused,
    /// because its warm-up is too long to repeat, except to measure memory growth, which needs a
    /// new process.
    fn keeps_its_process(&self) -> bool {
        self.server.kind == Kind::Netty && !matches!(self.job, Job::IdleMemory)
    }

    fn spawn(&self, addresses: &Addresses, machine: &Machine) -> Result<Process> {
        let Self { server, job, threads, tuning, .. } = *self;
        let directory =
            if job.has_spool() { process::directory_on_disk()? } else { tempfile::tempdir()? };
        let command = server.command(job, threads, tuning, addresses, directory.path())?;
        Process::spawn(&command, directory, &machine.server_cpus(threads.workers))
    }
}

/// The result of one turn.
#[derive(Default)]
pub struct Sample {
    /// Work per CPU-second; for the idle jobs, bytes a connection or CPU-seconds a second.
    pub figure: f64,
    /// The server's CPU time over the elapsed time. Well under 1, the load generator was the
    /// bottleneck.
    pub busy: Option<f64>,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    /// At the end of an outage.
    pub lines_on_disk: Option<f64>,
}

pub struct Outcome<'a> {
    pub candidate: &'a Candidate<'a>,
    samples: Vec<Sample>,
}

impl Outcome<'_> {
    fn sorted(&self, field: impl Fn(&Sample) -> Option<f64>) -> Vec<f64> {
        let mut values: Vec<_> = self.samples.iter().filter_map(field).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median_of(&self, field: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let values = self.sorted(field);
        Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
    }

    pub fn median(&self) -> f64 {
        self.median_of(|sample| Some(sample.figure)).expect("there is at least one round")
    }

    /// The lowest and the highest round.
    pub fn range(&self) -> (f64, f64) {
        let figures = self.sorted(|sample| Some(sample.figure));
        (figures[0], figures[figures.len() - 1])
    }
}

pub struct Method<'a> {
    pub machine: &'a Machine,
    pub rounds: usize,
    pub turn: Duration,
}

impl Method<'_> {
    pub fn measure<'a>(&self, name: &str, candidates: &'a [Candidate]) -> Result<Vec<Outcome<'a>>> {
        let mut outcomes: Vec<_> =
            candidates.iter().map(|candidate| Outcome { candidate, samples: Vec::new() }).collect();
        let mut kept: Vec<Option<Session>> = candidates.iter().map(|_| None).collect();
        for round in 0..self.rounds {
            // Each round starts with a different candidate, so that none always goes first.
            for index in (0..candidates.len()).map(|position| (position + round) % candidates.len())
            {
                let candidate = &candidates[index];
                let turn = format!("{name}, round {}: {}", round + 1, candidate.label());
                show_progress(&turn);
                let sample = self.take_turn(candidate, &mut kept[index]);
                show_progress("");
                outcomes[index].samples.push(sample.map_err(|error| format!("{turn}: {error}"))?);
            }
        }
        Ok(outcomes)
    }

    fn take_turn(&self, candidate: &Candidate, kept: &mut Option<Session>) -> Result<Sample> {
        if let Job::Spool = candidate.job {
            let addresses = Addresses::allocate(candidate.job)?;
            let mut process = candidate.spawn(&addresses, self.machine)?;
            let sample = outage::sample(candidate.server, &mut process, &addresses);
            return process.explain(sample);
        }
        let mut session =
            kept.take().map_or_else(|| Session::start(candidate, self.machine), Ok)?;
        let sample = session.sample(candidate.job, self.turn);
        let sample = session.process.explain(sample);
        *kept = candidate.keeps_its_process().then_some(session);
        sample
    }

    /// Keeps one candidate under load, with its pid alone on standard output.
    pub fn hold(&self, candidate: &Candidate, duration: Duration) -> Result<()> {
        let mut session = Session::start(candidate, self.machine)?;
        eprintln!("holding {} for {duration:?}; its pid is", candidate.label());
        println!("{}", session.process.pid());
        let started = Instant::now();
        let sample = session.sample(candidate.job, duration);
        let sample = session.process.explain(sample)?;
        eprintln!("{}", report::figure(candidate.job, sample.figure));
        std::thread::sleep(duration.saturating_sub(started.elapsed()));
        Ok(())
    }
}

fn show_progress(text: &str) {
    if std::io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

/// A warm server with its clients connected.
struct Session {
    process: Process,
    load: Box<dyn Load>,
}

impl Session {
    fn start(candidate: &Candidate, machine: &Machine) -> Result<Self> {
        let addresses = Addresses::allocate(candidate.job)?;
        // The backends listen first, for a server that connects to them as it starts.
        let load = load::prepare(candidate.job, &addresses)?;
        let process = candidate.spawn(&addresses, machine)?;
        let mut session = Self { process, load };
        let warm = session.warm_up(candidate, &addresses);
        session.process.explain(warm)?;
        Ok(session)
    }

    fn warm_up(&mut self, candidate: &Candidate, addresses: &Addresses) -> Result<()> {
        for &address in &addresses.listeners {
            match candidate.job {
                Job::Udp | Job::Dns => self.process.wait_for_udp(address)?,
                _ => self.process.wait_for_tcp(address)?,
            }
        }
        self.load.connect(load::clients(candidate.job))?;
        let passes = if candidate.server.kind == Kind::Netty { JVM_WARM_UP_PASSES } else { 1 };
        (0..passes).try_for_each(|_| self.load.run(WARM_UP).map(drop))
    }

    fn sample(&mut self, job: Job, turn: Duration) -> Result<Sample> {
        match job.without_tls() {
            Job::IdleMemory => self.memory_per_connection(),
            Job::IdleCpu { .. } => self.cpu_while_idle(turn),
            Job::Frames(FrameJob { idle_spool: true, .. }) => self.work_without_disk(turn),
            _ => self.work_per_cpu_second(turn),
        }
    }

    fn work_per_cpu_second(&mut self, turn: Duration) -> Result<Sample> {
        let (started, cpu_before) = (Instant::now(), self.process.cpu_time()?);
        let mut work = self.load.run(turn)?;
        let (elapsed, cpu) = (started.elapsed(), self.process.cpu_time()? - cpu_before);
        work.latencies.sort_unstable();
        let percentile = |percent| work.latencies.get(work.latencies.len() * percent / 100);
        Ok(Sample {
            figure: work.units as f64 / cpu.as_secs_f64(),
            busy: Some(cpu.div_duration_f64(elapsed)),
            p50: percentile(50).map(Duration::as_secs_f64),
            p99: percentile(99).map(Duration::as_secs_f64),
            lines_on_disk: None,
        })
    }

    fn work_without_disk(&mut self, turn: Duration) -> Result<Sample> {
        let before = self.process.bytes_written_to_files()?;
        let sample = self.work_per_cpu_second(turn)?;
        match self.process.bytes_written_to_files()? - before {
            0 => Ok(sample),
            bytes => Err(format!("the spool was not idle: {bytes} bytes were written").into()),
        }
    }

    fn memory_per_connection(&mut self) -> Result<Sample> {
        std::thread::sleep(SETTLE);
        let before = self.process.resident_bytes()?;
        self.load.connect(IDLE_CONNECTIONS)?;
        std::thread::sleep(SETTLE);
        let growth = self.process.resident_bytes()? - before;
        self.prove_connections_live()?;
        Ok(Sample { figure: growth / IDLE_CONNECTIONS as f64, ..Sample::default() })
    }

    fn cpu_while_idle(&mut self, turn: Duration) -> Result<Sample> {
        std::thread::sleep(SETTLE);
        let before = self.process.cpu_time()?;
        std::thread::sleep(turn);
        let cpu = self.process.cpu_time()? - before;
        self.prove_connections_live()?;
        Ok(Sample { figure: cpu.div_duration_f64(turn), ..Sample::default() })
    }

    /// Makes one more round trip on each connection, since a closed one would make the server look
    /// cheap.
    fn prove_connections_live(&mut self) -> Result<()> {
        self.load.run(Duration::ZERO).map(drop)
    }
}
