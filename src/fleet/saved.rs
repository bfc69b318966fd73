//! What the fleet has learned, as it passes to a later process, and how much of that still holds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::health::State;
use super::{Fleet, Pool, Replica, Role};
use crate::config::{Config, Secret};
use crate::schedule::{SavedPool, SavedWorker};

#[derive(Debug, Deserialize, Serialize)]
pub struct SavedFleet {
    saved_at: SystemTime,
    /// Differs if `server.secret` does, which keys the hashes of prefixes.
    secret_check: u16,
    pools: BTreeMap<String, PoolState>,
}

#[derive(Debug, Deserialize, Serialize)]
struct PoolState {
    is_disaggregated: bool,
    /// For the main replicas, then for those that prefill.
    schedulers: [SavedPool; 2],
    replicas: BTreeMap<Arc<str>, ReplicaState>,
}

#[derive(Debug, Deserialize, Serialize)]
struct ReplicaState {
    kind: Kind,
    version: Option<String>,
    /// The bits of the time at which its process says that it started. As a decimal it might not come back equal.
    started: Option<u64>,
    ranks: Vec<SavedWorker>,
}

/// If any of this differs, it is another replica at the same address.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Kind {
    is_prefill: bool,
    engine: String,
    model: Option<u64>,
    slots: Option<u32>,
    context_tokens: Option<u32>,
    ranks: u32,
    /// The uid of its pod.
    #[serde(default)]
    pod: Option<String>,
}

/// What was saved of the replicas that have not been up in this process yet.
#[derive(Default)]
pub(super) struct Unclaimed {
    saved_at: Option<SystemTime>,
    replicas: BTreeMap<Arc<str>, ReplicaState>,
}

/// Over all workers, in equal shares: 16 MiB while they are being saved. Each keeps its newest.
const MAX_BLOCKS: usize = 1 << 19;
/// After this long, others' traffic has probably replaced what the caches held.
const CACHES_LAST: Duration = Duration::from_secs(3600);
const SPEEDS_LAST: Duration = Duration::from_secs(7 * 24 * 3600);
/// A replica that has not been up by then is forgotten.
const UNCLAIMED_LASTS: Duration = Duration::from_secs(600);

impl Fleet {
    /// Takes each scheduler's lock many times, briefly. The whole is too slow for a thread that serves requests.
    pub fn save(&self) -> SavedFleet {
        let layout = self.layout.load_full();
        let replicas = layout.pools.values().flat_map(|pool| pool.replicas());
        let workers: u32 = replicas.map(|replica| replica.ranks().count()).sum();
        let blocks = MAX_BLOCKS / workers.max(1) as usize;
        SavedFleet {
            saved_at: SystemTime::now(),
            secret_check: secret_check(&layout.config),
            pools: layout.pools.iter().map(|(name, pool)| (name.clone(), pool.save(blocks))).collect(),
        }
    }

    /// Takes on what still holds. A replica that is not up yet gets its part when it is.
    pub fn restore(&self, saved: SavedFleet) {
        let age = age(saved.saved_at);
        if age > SPEEDS_LAST {
            tracing::info!("the saved state is too old to use");
            return;
        }
        let is_same_secret = saved.secret_check == secret_check(&self.layout.load().config);
        let keeps_caches = is_same_secret && age <= CACHES_LAST;
        if !keeps_caches {
            let reason = if is_same_secret { "they are too old" } else { "server.secret has changed" };
            tracing::info!("the saved prefixes are forgotten, because {reason}");
        }
        for (name, mut state) in saved.pools {
            if !keeps_caches {
                for replica in state.replicas.values_mut() {
                    replica.forget_cache();
                }
            }
            if let Some(pool) = self.pool(&name)
                && pool.settings().is_disaggregated() == state.is_disaggregated
            {
                pool.restore(saved.saved_at, state);
            }
        }
    }
}

impl Pool {
    fn save(&self, blocks: usize) -> PoolState {
        let seen = self.replicas().into_iter().filter(|replica| replica.up_since().is_some());
        PoolState {
            is_disaggregated: self.settings().is_disaggregated(),
            schedulers: [Role::Main, Role::Prefill]
                .map(|role| self.scheduler(role).with(|state, now| state.scheduler.save_pool(now))),
            replicas: seen
                .map(|replica| (replica.name.clone(), self.save_replica(&replica, blocks)))
                .collect(),
        }
    }

    fn save_replica(&self, replica: &Replica, blocks: usize) -> ReplicaState {
        let (kind, started) = (Kind::of(replica), replica.started.lock().map(f64::to_bits));
        let ranks = (0..kind.ranks).map_while(|rank| {
            let scheduler = self.scheduler(replica.role);
            let mut saved =
                scheduler.with(|state, now| state.scheduler.save_worker(now, replica.id, rank))?;
            for part in 0..SavedWorker::PARTS {
                saved.reserve_part();
                scheduler.with(|state, _| state.scheduler.save_part(replica.id, rank, part, &mut saved));
            }
            saved.trim(blocks);
            Some(saved)
        });
        let mut saved = ReplicaState { ranks: ranks.collect(), kind, version: version(replica), started };
        if replica.is_asleep() || matches!(replica.state(), State::Down(_)) {
            saved.forget_cache();
        }
        saved
    }

    fn restore(self: &Arc<Self>, saved_at: SystemTime, saved: PoolState) {
        for (role, saved) in [Role::Main, Role::Prefill].into_iter().zip(saved.schedulers) {
            self.scheduler(role).with(|state, now| state.scheduler.restore_pool(now, age(saved_at), saved));
        }
        *self.unclaimed.lock() = Unclaimed { saved_at: Some(saved_at), replicas: saved.replicas };
        for replica in self.replicas().iter().filter(|replica| replica.up_since().is_some()) {
            self.restore_replica(replica);
        }
        let pool = Arc::downgrade(self);
        self.spawn(async move {
            tokio::time::sleep(UNCLAIMED_LASTS).await;
            if let Some(pool) = pool.upgrade() {
                *pool.unclaimed.lock() = Unclaimed::default();
            }
        });
    }

    /// Gives a replica that is up what was saved of it, once.
    pub(super) fn restore_replica(&self, replica: &Replica) {
        let mut unclaimed = self.unclaimed.lock();
        let Some((mut saved, saved_at)) = unclaimed.replicas.remove(&replica.name).zip(unclaimed.saved_at)
        else {
            return;
        };
        drop(unclaimed);
        let (name, pool) = (&replica.name, &self.name);
        let is_other_version =
            saved.version.as_ref().zip(version(replica)).is_some_and(|(was, is)| *was != is);
        if is_other_version || saved.kind != Kind::of(replica) {
            tracing::info!("replica {name} of pool {pool} has changed, so what was saved of it is not used");
            return;
        }
        let started = *replica.started.lock();
        let has_restarted = match saved.started {
            Some(before) => started.is_some_and(|now| now.to_bits() != before),
            // With no word from the engine, only one that was up at the first look is taken to have kept running.
            None => replica.conditions().started_at.is_some(),
        };
        if has_restarted {
            saved.forget_cache();
        }
        for (saved, rank) in saved.ranks.into_iter().zip(0..) {
            self.scheduler(replica.role).with(|state, now| {
                state.scheduler.restore_worker(now, age(saved_at), replica.id, rank, saved)
            });
        }
        if has_restarted {
            tracing::info!("replica {name} of pool {pool} has restarted, so only its speed is restored");
        } else {
            tracing::info!("what was learned of replica {name} of pool {pool} is restored");
            // If it has not been scraped yet, the first scrape compares the two, and forgets the cache if they differ.
            let mut started = replica.started.lock();
            *started = saved.started.map(f64::from_bits).or(*started);
        }
    }
}

impl ReplicaState {
    fn forget_cache(&mut self) {
        for rank in &mut self.ranks {
            rank.forget_cache();
        }
    }
}

impl Kind {
    fn of(replica: &Replica) -> Self {
        let facts = replica.facts();
        Self {
            is_prefill: replica.role == Role::Prefill,
            engine: replica.dialect().name.into(),
            model: facts.models.first(),
            slots: facts.slots,
            context_tokens: facts.context_tokens,
            ranks: facts.ranks,
            pod: replica.member.pod.as_ref().map(|pod| pod.uid.clone()),
        }
    }
}

/// `None` also if the engine was slow to say it.
fn version(replica: &Replica) -> Option<String> {
    replica.profile().version.as_ref().map(ToString::to_string)
}

/// A clock that was set far back makes a state as doubtful as an old one.
fn age(saved_at: SystemTime) -> Duration {
    saved_at.elapsed().unwrap_or_else(|error| error.duration())
}

/// Too short to tell which of many guesses is the secret. If two secrets agree here, the prefixes just never match.
fn secret_check(config: &Config) -> u16 {
    let secret = config.server.secret.as_ref().map_or("", Secret::expose);
    let [first, second, ..] = blake3::derive_key("hopwise 2026-12 saved state", secret.as_bytes());
    u16::from_le_bytes([first, second])
}
