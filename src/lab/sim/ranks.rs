//! The data-parallel ranks behind one port, and the choice among them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::engine::Spec;
use super::error::Refusal;
use super::metrics::Snapshot;
use super::replica::Replica;

/// At least one engine, each with a cache and a queue of its own.
pub struct Ranks {
    engines: Vec<Arc<Replica>>,
    /// Where the next search starts, so that equally loaded ranks take turns.
    turn: AtomicUsize,
}

impl Ranks {
    pub fn new(count: usize, spec: Spec, max_queue: usize) -> Self {
        let engines = (0..count.max(1)).map(|_| Arc::new(Replica::new(spec, max_queue))).collect();
        Self { engines, turn: AtomicUsize::new(0) }
    }

    pub fn engines(&self) -> &[Arc<Replica>] {
        &self.engines
    }

    /// The rank that a request names. As in vLLM, a number out of range is an error.
    pub fn named(&self, rank: i128) -> Result<&Arc<Replica>, Refusal> {
        usize::try_from(rank).ok().and_then(|rank| self.engines.get(rank)).ok_or_else(|| {
            let message = format!("data_parallel_rank {rank} is out of range [0, {}).", self.engines.len());
            Refusal::invalid("data_parallel_rank", message)
        })
    }

    /// The rank with the fewest sequences, whatever it has cached.
    pub fn least_loaded(&self) -> &Arc<Replica> {
        let first = self.turn.fetch_add(1, Ordering::Relaxed) % self.engines.len();
        let (before, after) = self.engines.split_at(first);
        after.iter().chain(before).min_by_key(|engine| engine.sequences()).unwrap_or(&self.engines[first])
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        self.engines.iter().map(|engine| engine.snapshot()).collect()
    }
}
