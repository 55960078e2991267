//! The workloads, their targets, and the table that compares pipewright with its peers.

use clap::ValueEnum;

use crate::graphite::Rules;
use crate::measure::{Candidate, Outcome};
use crate::report;
use crate::scenario::{Choice, FrameJob, Job, Threads};
use crate::servers::{Kind, Server, Tuning};

pub const HEADER: &str = "\
| Workload | Server | Median | Spread | Busy | Ratio | Target | Result |
|---|---|--:|--:|--:|---|---|---|";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    Echo,
    Forward,
    Bulk,
    Churn,
    Lines,
    Udp,
    Idle,
    Hash,
    Shard,
    Rules,
    Spool,
    Redis,
    RedisPipelined,
    Dns,
    TlsBulk,
    TlsChurn,
    TlsIdle,
}

/// A ratio to reach against the best of some peers. With none, it is against pipewright's own
/// round robin.
struct Target {
    ratio: f64,
    peers: &'static [Kind],
}

impl Workload {
    fn job(self) -> Job {
        match self {
            Self::Echo => Job::Echo,
            Self::Forward => Job::Forward { connections: 64 },
            Self::Bulk => Job::Bulk,
            Self::Churn => Job::Churn { listeners: 1 },
            Self::Lines => Job::Frames(FrameJob::LINES),
            Self::Udp => Job::Udp,
            Self::Idle => Job::IdleMemory,
            Self::Hash => Job::Frames(FrameJob::graphite(Choice::Hash)),
            Self::Shard => Job::Frames(FrameJob::graphite(Choice::CarbonRing)),
            Self::Rules => Job::Frames(FrameJob::graphite(Choice::Rules(Rules::FIFTY_MISSES))),
            Self::Spool => Job::Spool,
            Self::Redis => Job::Redis { pipeline: 1 },
            Self::RedisPipelined => Job::Redis { pipeline: 16 },
            Self::Dns => Job::Dns,
            Self::TlsBulk => Job::Tls(&Job::Bulk),
            Self::TlsChurn => Job::Tls(&Job::Churn { listeners: 1 }),
            Self::TlsIdle => Job::Tls(&Job::IdleMemory),
        }
    }

    fn target(self) -> Target {
        const ALL: &[Kind] = &[Kind::Haproxy, Kind::Nginx, Kind::Netty];
        let (ratio, peers): (_, &[_]) = match self {
            Self::Echo => (1.15, &[Kind::Netty]),
            Self::Forward | Self::Bulk => (1.05, ALL),
            Self::Churn => (1.0, ALL),
            Self::Lines => (4.0, &[Kind::Netty]),
            Self::Udp => (1.05, &[Kind::Nginx]),
            Self::Idle => (0.3, &[Kind::Haproxy]),
            Self::Hash => (0.75, &[]),
            Self::Shard => (25.0, &[Kind::Carbon]),
            Self::Rules => (60.0, &[Kind::Carbon]),
            Self::Spool => (8.0, &[Kind::Rsyslog]),
            Self::Redis => (1.3, &[Kind::Twemproxy]),
            Self::RedisPipelined => (2.0, &[Kind::Twemproxy]),
            Self::Dns => (1.5, &[Kind::Dnsdist]),
            Self::TlsBulk | Self::TlsChurn | Self::TlsIdle => (1.0, &[Kind::Haproxy]),
        };
        Target { ratio, peers }
    }

    pub fn candidates(self, servers: &[Server]) -> Vec<Candidate<'_>> {
        let job = self.job();
        let mut candidates = Vec::new();
        for server in servers.iter().filter(|server| server.can_run(job, Threads::ONE_WORKER)) {
            let candidate = |threads, case: &str| Candidate {
                server,
                job,
                threads,
                tuning: Tuning::Best,
                case: case.to_owned(),
            };
            if self == Self::Churn && server.kind == Kind::Pipewright {
                candidates.push(candidate(Threads::WORKER_ACCEPTS, "boss_threads = 0"));
                candidates
                    .push(candidate(Threads { boss: Some(1), workers: 1 }, "boss_threads = 1"));
            } else if self == Self::Hash {
                for backends in [2, 30] {
                    for choice in [Choice::Hash, Choice::RoundRobin] {
                        let frames = FrameJob { backends, ..FrameJob::graphite(choice) };
                        let named = candidate(Threads::ONE_WORKER, &frames.balancing());
                        candidates.push(Candidate { job: Job::Frames(frames), ..named });
                    }
                }
            } else {
                candidates.push(candidate(Threads::ONE_WORKER, ""));
            }
            let alternative = match (self, server.kind) {
                (Self::Bulk, Kind::Nginx) | (Self::TlsBulk, Kind::Haproxy) => "default buffer",
                (Self::Churn, Kind::Nginx) => "with half-close",
                (Self::Lines, Kind::Netty) => "a write for each line",
                (Self::Spool, Kind::Rsyslog) => "spilling to disk",
                _ => continue,
            };
            candidates.push(Candidate {
                tuning: Tuning::Alternative,
                ..candidate(Threads::ONE_WORKER, alternative)
            });
        }
        candidates
    }

    pub fn compare<'a>(self, name: &'a str, outcomes: Vec<Outcome<'a>>) -> Comparison<'a> {
        Comparison { workload: self, name, outcomes }
    }
}

pub struct Comparison<'a> {
    workload: Workload,
    pub name: &'a str,
    pub outcomes: Vec<Outcome<'a>>,
}

impl Comparison<'_> {
    pub fn unit(&self) -> &'static str {
        report::unit(self.workload.job())
    }

    pub fn less_is_better(&self) -> bool {
        matches!(self.workload, Workload::Idle | Workload::TlsIdle)
    }

    pub fn rows(&self) -> String {
        let mut rows = String::new();
        let mut heading = format!("**{}**, {}", self.name, self.unit());
        for outcome in &self.outcomes {
            let (label, cells) = (outcome.candidate.label(), report::cells(outcome));
            let verdict = self.verdict(outcome).unwrap_or_default().join(" | ");
            rows +=
                &format!("| {} | {label} | {cells} | {verdict} |\n", std::mem::take(&mut heading));
        }
        rows
    }

    /// The cells "Ratio", "Target" and "Result" of one of pipewright's rows, or of a peer's alternative setup.
    fn verdict(&self, outcome: &Outcome) -> Option<[String; 3]> {
        if outcome.candidate.tuning == Tuning::Alternative {
            let own =
                self.outcomes.iter().find(|own| own.candidate.server.kind == Kind::Pipewright)?;
            let ratio = format!("pipewright is {:.2} × this", own.median() / outcome.median());
            return Some([ratio, String::new(), String::new()]);
        }
        if outcome.candidate.server.kind != Kind::Pipewright {
            return None;
        }
        let target = self.workload.target();
        let sign = if self.less_is_better() { -1.0 } else { 1.0 };
        let peers: Vec<_> = self
            .outcomes
            .iter()
            .filter(|peer| target.peers.contains(&peer.candidate.server.kind))
            .collect();
        let (best, name) = if target.peers.is_empty() {
            (self.round_robin_beside(outcome.candidate)?, "round_robin")
        } else {
            let best =
                peers.iter().max_by(|a, b| (sign * a.median()).total_cmp(&(sign * b.median())))?;
            (*best, best.candidate.server.name.as_str())
        };
        let ratio = outcome.median() / best.median();
        let against = format!("{ratio:.2} × {name}");
        // The churn target applies only with `boss_threads = 0`, since the peers accept on their
        // worker. The memory of TLS has no target.
        if outcome.candidate.threads.boss == Some(1) || self.workload == Workload::TlsIdle {
            return Some([against, String::new(), String::new()]);
        }
        let result = if sign * ratio < sign * target.ratio {
            "missed"
        } else if peers.len() < target.peers.len() {
            "not all peers ran"
        } else {
            "met"
        };
        let bound = if self.less_is_better() { "≤" } else { "≥" };
        Some([against, format!("{bound} {:.2}", target.ratio), result.to_owned()])
    }

    /// The same build's round robin to as many servers, for a candidate that hashes.
    fn round_robin_beside(&self, hashing: &Candidate) -> Option<&Outcome<'_>> {
        let Job::Frames(frames @ FrameJob { choice: Choice::Hash, .. }) = hashing.job else {
            return None;
        };
        let wanted = FrameJob { choice: Choice::RoundRobin, ..frames };
        self.outcomes.iter().find(|Outcome { candidate, .. }| {
            candidate.server.name == hashing.server.name
                && matches!(candidate.job, Job::Frames(frames) if frames == wanted)
        })
    }
}

/// The table of round-trip times, if the forward workload ran.
pub fn latencies(comparisons: &[Comparison]) -> String {
    let Some(forward) = comparisons.iter().find(|each| each.workload == Workload::Forward) else {
        return String::new();
    };
    let time =
        |seconds: Option<f64>| format!("{}s", seconds.map(report::quantity).unwrap_or_default());
    let mut table = "\n| Latency of forward | p50 | p99 |\n|---|--:|--:|\n".to_owned();
    for outcome in &forward.outcomes {
        let p50 = time(outcome.median_of(|sample| sample.p50));
        let p99 = time(outcome.median_of(|sample| sample.p99));
        table += &format!("| {} | {p50} | {p99} |\n", outcome.candidate.label());
    }
    table
}

/// The table of what each server had written at the end of the outage, if the spool workload ran.
pub fn lines_on_disk(comparisons: &[Comparison]) -> String {
    let Some(spool) = comparisons.iter().find(|each| each.workload == Workload::Spool) else {
        return String::new();
    };
    let row = |outcome: &Outcome| {
        let lines = outcome.median_of(|sample| sample.lines_on_disk).unwrap_or_default();
        format!("| {} | {lines:.0} |\n", outcome.candidate.label())
    };
    let rows: String = spool.outcomes.iter().map(row).collect();
    format!("\n| Outage of spool | Lines on disk |\n|---|--:|\n{rows}")
}
