//! What a scheduler has learned, as it passes to a later process: numbers and keyed hashes, and no jobs.
//!
//! It is taken a part of one worker at a time, so that no request waits for all of it. The names of the fields
//! are a stored format. A field may be added with a default; any other change needs a new version
//! in `cli/state.rs`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::estimate::averages::PoolAverages;
use super::estimate::capacity::Counts;
use super::estimate::pace::SavedPace;
use super::estimate::prefill::PrefillModel;
use super::estimate::prefix_index::{self, SavedIndex};
use super::estimate::sequence_cap::SequenceCap;
use super::estimate::tenants::TenantEstimate;
use super::session::{self, SavedReturns, SavedSession};
use super::worker::{Hits, ROUTES};
use super::{ReplicaId, Scheduler};

/// What belongs to no one worker.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct SavedPool {
    /// On the clock of the times within.
    saved_at: f64,
    averages: PoolAverages,
    tenants: Vec<((u64, u64), TenantEstimate)>,
    returns: SavedReturns,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct SavedWorker {
    /// On the clock of the times within.
    saved_at: f64,
    model: PrefillModel,
    pace: SavedPace,
    best_rate: Option<f64>,
    hold_time: f64,
    run: Option<SavedRun>,
}

/// What holds only until the engine restarts.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct SavedRun {
    index: SavedIndex,
    sessions: Vec<SavedSession>,
    sequence_cap: SequenceCap,
    counts: [Counts; ROUTES],
    hits: Hits,
}

impl SavedWorker {
    pub const PARTS: usize = prefix_index::SHARDS;

    /// Allocates for the next part, which is best done before the pool's lock is taken.
    pub fn reserve_part(&mut self) {
        if let Some(run) = &mut self.run {
            run.index.reserve_shard();
        }
    }

    /// Leaves only its speed.
    pub fn forget_cache(&mut self) {
        self.run = None;
    }

    /// Keeps no more than the newest so many blocks of prefixes.
    pub fn trim(&mut self, blocks: usize) {
        if let Some(run) = &mut self.run {
            run.index.trim(blocks);
        }
    }
}

impl Scheduler {
    pub fn save_pool(&self, now: Duration) -> SavedPool {
        SavedPool {
            saved_at: now.as_secs_f64(),
            averages: self.averages.clone(),
            tenants: self.tenants.save(),
            returns: self.sessions.save_returns(),
        }
    }

    /// Its prefixes and sessions are added by [`Scheduler::save_part`].
    pub fn save_worker(&self, now: Duration, replica: ReplicaId, rank: u32) -> Option<SavedWorker> {
        let now = now.as_secs_f64();
        let worker = &self.workers[self.position_of_rank(replica, rank)?];
        Some(SavedWorker {
            saved_at: now,
            model: worker.model.clone(),
            pace: worker.pace.save(),
            best_rate: worker.best_rate,
            hold_time: worker.hold_time,
            run: Some(SavedRun {
                index: worker.index.save(),
                sessions: Vec::new(),
                sequence_cap: worker.sequence_cap.clone(),
                counts: worker.counts,
                hits: worker.hits,
            }),
        })
    }

    /// Adds one of the [`SavedWorker::PARTS`].
    pub fn save_part(&self, replica: ReplicaId, rank: u32, part: usize, saved: &mut SavedWorker) {
        let (Some(at), Some(run)) = (self.position_of_rank(replica, rank), &mut saved.run) else { return };
        let worker = &self.workers[at];
        worker.index.save_shard(part, &mut run.index);
        if part < session::SHARDS {
            run.sessions.extend(self.sessions.save_shard(
                saved.saved_at,
                part,
                worker.id,
                worker.residents.ids(),
            ));
        }
    }

    /// Takes on what was saved `age` ago. It goes before the workers.
    pub fn restore_pool(&mut self, now: Duration, age: Duration, saved: SavedPool) {
        let shift = self.advance(now) - age.as_secs_f64() - saved.saved_at;
        self.averages = saved.averages;
        self.averages.model.sampled_at += shift;
        self.averages.opaque_model.sampled_at += shift;
        self.tenants.restore(saved.tenants, shift);
        self.sessions.restore_returns(saved.returns);
        self.fleet_changed();
    }

    /// Takes on what was saved `age` ago.
    pub fn restore_worker(
        &mut self,
        now: Duration,
        age: Duration,
        replica: ReplicaId,
        rank: u32,
        saved: SavedWorker,
    ) {
        let shift = self.advance(now) - age.as_secs_f64() - saved.saved_at;
        let Some(at) = self.position_of_rank(replica, rank) else { return };
        let worker = &mut self.workers[at];
        if saved.model.samples > worker.model.samples {
            worker.model = saved.model;
            worker.model.sampled_at += shift;
            worker.best_rate = saved.best_rate;
            worker.hold_time = saved.hold_time;
            if worker.model.calibrated() {
                worker.curve = worker.model.curve;
                worker.backlog.reprice(&worker.curve);
            }
        }
        worker.pace.restore(saved.pace);
        if let Some(run) = saved.run {
            worker.index.restore(run.index);
            worker.sequence_cap = run.sequence_cap;
            worker.counts = run.counts;
            worker.hits = run.hits;
            let mut residents = Vec::new();
            for session in &run.sessions {
                let id = self.sessions.restore(session, worker.id, shift);
                residents.extend(id.filter(|_| session.is_resident));
            }
            worker.restore_residents(&residents, &self.sessions);
        }
        self.fleet_changed();
    }

    fn position_of_rank(&self, replica: ReplicaId, rank: u32) -> Option<usize> {
        self.workers.iter().position(|worker| worker.replica == replica && worker.rank == rank)
    }
}
