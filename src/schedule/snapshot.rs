//! What the scheduler knows, for people and for metrics.

use std::collections::BTreeMap;
use std::time::Duration;

use super::estimate::prefill::UNIT_BYTES;
use super::estimate::slowness::{RecentWork, TimedWork};
use super::tuning::FIRST_BYTES_PER_TOKEN;
use super::worker::Worker;
use super::{ReplicaId, ReplicaSnapshot, Scheduler, Snapshot, duration};

impl Scheduler {
    /// Each replica's latest measured times, for [`super::slowness`].
    pub fn timed_work(&self, now: Duration) -> BTreeMap<ReplicaId, Vec<TimedWork>> {
        let mut workers: Vec<_> = self.workers.iter().collect();
        workers.sort_by_key(|worker| worker.replica);
        let merge = |ranks: &[&Worker]| {
            (ranks[0].replica, RecentWork::merge(ranks.iter().map(|rank| &rank.recent), now.as_secs_f64()))
        };
        workers.chunk_by(|a, b| a.replica == b.replica).map(merge).collect()
    }

    pub fn snapshot(&self, now: Duration) -> Snapshot {
        let oldest = self.waiters.values().map(|waiter| waiter.job.arrived).min();
        let mut workers: Vec<_> = self.workers.iter().collect();
        workers.sort_by_key(|worker| worker.replica);
        let replicas = workers.chunk_by(|a, b| a.replica == b.replica);
        let bytes_per_token = self.averages.bytes_per_token;
        Snapshot {
            queued: self.waiters.len(),
            queued_bytes: self.queue.bytes + self.held.queue.bytes,
            held: self.held.queue.len,
            working_set_tokens: (self.working_set(now.as_secs_f64()) / bytes_per_token) as u64,
            oldest_wait: now.saturating_sub(oldest.unwrap_or(now)),
            index_bytes: self.workers.iter().map(|worker| worker.index.memory()).sum(),
            replicas: replicas.map(|ranks| describe(now.as_secs_f64(), ranks, bytes_per_token)).collect(),
        }
    }
}

/// Amounts are summed over the ranks, and speeds are those of the mean rank.
fn describe(now: f64, ranks: &[&Worker], bytes_per_token: f64) -> ReplicaSnapshot {
    let sum = |value: &dyn Fn(&Worker) -> f64| ranks.iter().map(|worker| value(worker)).sum::<f64>();
    let tokens = |bytes: &dyn Fn(&Worker) -> f64| (sum(bytes) / bytes_per_token).round() as u64;
    let mean = |value: &dyn Fn(&Worker) -> Option<f64>| {
        let known: Vec<_> = ranks.iter().filter_map(|worker| value(worker)).collect();
        (!known.is_empty()).then(|| known.iter().sum::<f64>() / known.len() as f64)
    };
    let prompt_tokens = sum(&|worker| worker.hits.prompt_tokens);
    let knows_capacity = ranks.iter().any(|worker| worker.index.capacity().is_known());
    let speed = |worker: &Worker| UNIT_BYTES / FIRST_BYTES_PER_TOKEN / worker.curve.unit();
    ReplicaSnapshot {
        id: ranks[0].replica,
        in_flight: ranks.iter().map(|worker| worker.in_flight).sum(),
        prefilling: ranks.iter().map(|worker| worker.prefilling()).sum(),
        backlog: duration(mean(&|worker| Some(worker.backlog.wait(now, &worker.curve))).unwrap_or(0.0)),
        prefill_tokens_per_second: mean(&|worker| worker.model.knows_speed().then(|| speed(worker))),
        token_gap: mean(&|worker| worker.pace.last_gap()).map(duration),
        hit_rate: (prompt_tokens > 0.0).then(|| sum(&|worker| worker.hits.cached_tokens) / prompt_tokens),
        indexed_tokens: tokens(&|worker| worker.index.held_bytes()),
        resident_tokens: tokens(&|worker| worker.residents.bytes),
        capacity_tokens: knows_capacity.then(|| tokens(&|worker| worker.index.capacity().bytes())),
        sequence_cap: ranks.iter().filter_map(|worker| worker.sequence_cap.known()).max(),
        samples: ranks.iter().map(|worker| worker.model.samples).sum(),
        warming: ranks.iter().any(|worker| worker.warmth(now) < 1.0),
    }
}
