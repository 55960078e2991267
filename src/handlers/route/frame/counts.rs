//! How many frames each of a listener's routes has matched.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;

use crate::handlers::setup::spec::Entries;

/// Counts outlive reloads, by the routes' names.
#[derive(Default)]
pub struct RouteCounts(ArcSwap<Vec<(String, Arc<AtomicU64>)>>);

impl RouteCounts {
    /// Starts counting the routes of a listener's new pipeline, and forgets the others.
    pub fn follow(&self, pipeline: &Entries) {
        let (mut known, mut seen, mut counts) = (self.by_name(), HashSet::new(), Vec::new());
        pipeline.walk(&mut |entry| {
            for name in entry.spec.route_names().iter().filter(|&name| seen.insert(name)) {
                counts.push((name.clone(), known.remove(name).unwrap_or_default()));
            }
        });
        self.0.store(Arc::new(counts));
    }

    pub fn is_empty(&self) -> bool {
        self.0.load().is_empty()
    }

    pub fn by_name(&self) -> HashMap<String, Arc<AtomicU64>> {
        self.0.load().iter().cloned().collect()
    }

    /// In the order of the config.
    pub fn read(&self) -> Vec<(String, u64)> {
        self.0.load().iter().map(|(name, count)| (name.clone(), count.load(Relaxed))).collect()
    }
}
