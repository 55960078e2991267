//! The division of the CPUs between the load and the server.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::Result;

/// Two for each of 8,000 forwarded connections, and some to spare. Servers inherit the limit.
pub const DESCRIPTORS: u64 = 18_000;

pub struct Machine {
    pub model: String,
    pub kernel: String,
    /// Much of a bulk stream's cost depends on it.
    pub congestion_control: String,
    /// The load generator runs on the last CPU.
    cpus: Vec<usize>,
}

impl Machine {
    /// Pins this thread, which generates the load, and raises the descriptor limit.
    pub fn claim() -> Result<Self> {
        let this_thread = Pid::from_raw(0);
        let allowed = sched_getaffinity(this_thread)?;
        let cpus: Vec<_> =
            (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        let [_, .., load_cpu] = cpus[..] else {
            return Err("two CPUs are needed: one for the server, and one for the load".into());
        };
        let mut only_load_cpu = CpuSet::new();
        only_load_cpu.set(load_cpu)?;
        sched_setaffinity(this_thread, &only_load_cpu)?;

        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        if hard < DESCRIPTORS {
            return Err(
                format!("{DESCRIPTORS} descriptors are needed; `ulimit -Hn` is {hard}").into()
            );
        }
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;

        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo")?;
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Ok(Self {
            model: model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            kernel: sysctl("kernel/osrelease")?,
            congestion_control: sysctl("net/ipv4/tcp_congestion_control")?,
            cpus,
        })
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.len()
    }

    /// A CPU for each worker, as `taskset` lists them. The load generator's CPU is used last.
    pub fn server_cpus(&self, workers: usize) -> String {
        self.cpus.iter().take(workers).map(usize::to_string).collect::<Vec<_>>().join(",")
    }
}

fn sysctl(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(format!("/proc/sys/{name}"))?.trim().to_owned())
}
