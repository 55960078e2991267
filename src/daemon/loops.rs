//! The boss and worker groups, and running tasks on them from other threads.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use super::memory_limit;
use crate::config::RuntimeOptions;
use crate::engine::{Budget, EventLoop, EventLoopGroup, LoopHandle, LoopSettings};

/// A loop that takes this long to run a task is stuck.
pub const LOOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Loops {
    /// With `boss_threads = 0`, these are the workers.
    pub boss: EventLoopGroup,
    pub workers: EventLoopGroup,
    /// Bosses come first, so that a task sent to each loop in order arrives after the clients that
    /// they have assigned.
    pub all: EventLoopGroup,
    pub settings: Arc<LoopSettings>,
}

impl Loops {
    pub fn start(runtime: &RuntimeOptions) -> io::Result<Self> {
        let (report_pressure, pressure) = sync_channel(1);
        // The send fails only if a report is waiting already.
        let budget = Budget::new(runtime.buffer_limit.0, move || _ = report_pressure.try_send(()));
        let settings = Arc::new(LoopSettings { io_ratio: runtime.io_ratio.into(), budget });
        let workers = EventLoopGroup::start("worker", runtime.workers(), &settings)?;
        let (boss, all) = match runtime.boss_threads {
            0 => (workers.clone(), workers.clone()),
            threads => {
                let boss = EventLoopGroup::start("boss", threads as usize, &settings)?;
                let all = EventLoopGroup::of([boss.loops(), workers.loops()].concat());
                (boss, all)
            }
        };
        // Give the bosses their own round-robin counter, or placing listeners would skew the
        // assignment of clients to workers.
        let loops = Self { boss: EventLoopGroup::of(boss.loops().into()), workers, all, settings };
        let (workers, settings) = (loops.workers.clone(), loops.settings.clone());
        thread::Builder::new()
            .name("memory-limit".into())
            .spawn(move || memory_limit::run(&pressure, &workers, &settings.budget))?;
        Ok(loops)
    }

    /// Runs `task` on every loop, and returns the results of those that are not stuck.
    pub fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut EventLoop) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        self.all.ask(task, LOOP_TIMEOUT).into_iter().flatten().collect()
    }

    /// How long each loop takes to run a task, and how many channels it has. `None` for one that is stuck.
    pub fn lags(
        &self,
        timeout: Duration,
    ) -> impl Iterator<Item = (&LoopHandle, Option<(Duration, usize)>)> {
        let asked = Instant::now();
        self.all.loops().iter().zip(
            self.all.ask(move |event_loop| (asked.elapsed(), event_loop.channel_count()), timeout),
        )
    }
}
