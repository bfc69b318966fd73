//! The replicas: finding them, watching their health and load, and driving the scheduler.

mod catalog;
mod discovery;
mod drain;
mod ejection;
mod gpus;
mod health;
mod inspect;
mod isolation_proof;
mod job_guard;
mod listings;
mod lock_times;
mod membership;
mod model_list;
mod monitor;
mod names;
mod ollama;
mod outlier;
mod pool;
mod profile;
mod ranks;
mod readiness;
mod replica;
mod retry_budget;
mod rollout;
mod routing;
mod saved;
mod scheduler_driver;
mod scrape;
mod settings;
mod speeds;
mod stale_load;
mod stored_responses;
mod transfer_support;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;

use crate::config::Config;
use crate::store::{Notice, Store};
use catalog::Catalog;
pub use gpus::Gpus;
pub use inspect::{Experiments, Finding, inspect, unsalted, unserved};
pub use isolation_proof::Proof;
pub use job_guard::{Assignment, JobResult};
pub use outlier::Subject;
pub use pool::{Pool, Role};
pub use replica::Replica;
pub use rollout::{Rollout, Side};
pub use routing::Destination;
pub use saved::SavedFleet;
pub use scheduler_driver::LongWait;
pub use settings::Settings;
use stored_responses::{Owner, Owners};
pub use transfer_support::TransferSupport;

/// Every pool, and the way from a model's name to one of them.
pub struct Fleet {
    layout: ArcSwap<Layout>,
    owners: Owners,
    store: Option<Arc<Store>>,
}

#[derive(Default)]
struct Layout {
    config: Arc<Config>,
    pools: BTreeMap<String, Arc<Pool>>,
    rollouts: BTreeMap<String, Arc<Rollout>>,
    applied_at: Option<Instant>,
}

/// How often other gateways hear of this one's placements.
const PEER_EVENT_INTERVAL: Duration = Duration::from_millis(10);

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// An instant on the scheduler's clock.
pub fn clock(at: Instant) -> Duration {
    at.saturating_duration_since(*ORIGIN)
}

/// The name by which the scheduler knows a model.
pub fn model_key(model: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(model.as_bytes())
}

/// A config's pools, checked and ready to be applied.
pub struct Plan {
    config: Arc<Config>,
    settings: Vec<Settings>,
}

impl Plan {
    pub fn new(config: Arc<Config>) -> anyhow::Result<Self> {
        let settings = config.pools.iter().map(|(name, pool)| Settings::new(name, pool, &config));
        Ok(Self { settings: settings.collect::<anyhow::Result<_>>()?, config })
    }
}

impl Fleet {
    pub fn start(store: Option<Arc<Store>>) -> Arc<Self> {
        LazyLock::force(&ORIGIN);
        let fleet = Arc::new(Self { layout: ArcSwap::default(), owners: Owners::new(), store });
        if let Some(store) = fleet.store.clone() {
            let fleet = Arc::downgrade(&fleet);
            tokio::spawn(async move {
                while let Some(pools) = fleet.upgrade().map(|fleet| fleet.pools()) {
                    for notice in pools.into_iter().flat_map(|pool| pool.take_notices()) {
                        store.publish(notice);
                    }
                    tokio::time::sleep(PEER_EVENT_INTERVAL).await;
                }
            });
        }
        fleet
    }

    /// Takes on `plan`. Pools and replicas that stay keep their queues and what was learned of them.
    /// A pool that goes lives on until its last request ends.
    pub fn apply(&self, plan: Plan) {
        let old = self.layout.load();
        let legacies: Vec<_> = old.pools.iter().map(|(name, pool)| (name, pool.catalog().legacy())).collect();
        let pools = plan.config.pools.keys().zip(plan.settings).map(|(name, settings)| {
            // The two kinds of pool learn different things, so a change of kind starts afresh.
            let same = old
                .pools
                .get(name)
                .filter(|pool| pool.settings().is_disaggregated() == settings.is_disaggregated());
            let pool = if let Some(pool) = same {
                pool.reconfigure(settings);
                for (_, legacy) in legacies.iter().filter(|(name, _)| !plan.config.pools.contains_key(*name))
                {
                    pool.catalog.write().inherit(legacy);
                }
                pool.clone()
            } else {
                Pool::start(name, settings, Catalog::succeeding(legacies.iter().map(|(_, legacy)| legacy)))
            };
            (name.clone(), pool)
        });
        let rollouts = plan.config.models.iter().filter_map(|(name, model)| {
            let canary = model.canary.as_ref()?;
            let same = old.rollouts.get(name).filter(|rollout| rollout.config == *canary).cloned();
            Some((name.clone(), same.unwrap_or_else(|| Arc::new(Rollout::new(name, canary.clone())))))
        });
        self.layout.store(Arc::new(Layout {
            pools: pools.collect(),
            rollouts: rollouts.collect(),
            config: plan.config,
            applied_at: Some(Instant::now()),
        }));
        for (name, pool) in &old.pools {
            if self.pool(name).is_none_or(|kept| !Arc::ptr_eq(&kept, pool)) {
                pool.retire();
            }
        }
    }

    /// Waits, at most `patience`, until every replica has been found and tried once.
    pub async fn settle(&self, patience: Duration) {
        let start = Instant::now();
        while start.elapsed() < patience && !self.pools().iter().all(|pool| pool.is_settled()) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.layout.load().pools.values().cloned().collect()
    }

    pub fn pool(&self, name: &str) -> Option<Arc<Pool>> {
        self.layout.load().pools.get(name).cloned()
    }

    pub fn rollouts(&self) -> Vec<Arc<Rollout>> {
        self.layout.load().rollouts.values().cloned().collect()
    }

    /// Whether any replica can serve.
    pub fn is_ready(&self) -> bool {
        self.layout.load().pools.values().any(|pool| pool.catalog().is_ready())
    }

    /// Acts on what another gateway says.
    pub fn apply_notice(&self, gateway: u64, notice: Notice) {
        match notice {
            Notice::Scheduled { pool, prefill, events } => {
                let role = if prefill { Role::Prefill } else { Role::Main };
                if let Some(pool) = self.pool(&pool) {
                    pool.scheduler(role).apply_peer_events(gateway, events);
                }
            }
            Notice::Stored { key, pool, replica, model, tenant } => {
                self.owners.insert(tenant, key, Owner { pool: pool.into(), replica, model: model.into() });
            }
            Notice::Purged(_) => (),
        }
    }
}
