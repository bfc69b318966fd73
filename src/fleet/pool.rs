//! A pool: its settings, its schedulers, and what becomes known of its replicas.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::catalog::Catalog;
use super::discovery::{self, Sources};
use super::health::{Health, State};
use super::membership::Members;
use super::model_list::ModelLists;
use super::profile::Profile;
use super::ranks::Ranks;
use super::retry_budget::RetryBudget;
use super::saved::Unclaimed;
use super::scheduler_driver::SchedulerDriver;
use super::scrape::Scrape;
use super::transfer_support::TransferSupport;
use super::{Replica, Settings, drain, ejection, speeds};
use crate::schedule::Limits;
use crate::store::Notice;

pub struct Pool {
    pub name: Arc<str>,
    settings: ArcSwap<Settings>,
    schedulers: [Arc<SchedulerDriver>; 2],
    pub(super) sources: Mutex<Sources>,
    /// Locked after `sources`, and before any scheduler.
    pub(super) members: Mutex<Members>,
    /// Written only for as long as one change takes, and with nothing locked after it.
    pub(super) catalog: RwLock<Catalog>,
    pub(super) lists: Arc<ModelLists>,
    /// Nothing else is locked while this is.
    pub(super) unclaimed: Mutex<Unclaimed>,
    pub retries: Mutex<RetryBudget>,
    pub messages_transfer: TransferSupport,
    pub responses_transfer: TransferSupport,
    pub(super) handover_changed: Arc<Notify>,
    /// They stop when the pool is dropped.
    tasks: Mutex<JoinSet<()>>,
}

/// What a replica does in its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// It answers: alone, or after a prefill replica.
    Main,
    Prefill,
}

impl Pool {
    /// `catalog` holds what the pools before it served.
    pub(super) fn start(name: &str, settings: Settings, catalog: Catalog) -> Arc<Self> {
        let pool = Arc::new(Self {
            name: name.into(),
            schedulers: [Role::Main, Role::Prefill]
                .map(|role| Arc::new(SchedulerDriver::new(settings.limits(role)))),
            settings: ArcSwap::from_pointee(settings),
            sources: Mutex::default(),
            members: Mutex::new(Members::new(Instant::now())),
            catalog: RwLock::new(catalog),
            lists: Arc::default(),
            unclaimed: Mutex::default(),
            retries: Mutex::new(RetryBudget::new(Instant::now())),
            messages_transfer: TransferSupport::default(),
            responses_transfer: TransferSupport::default(),
            handover_changed: Arc::default(),
            tasks: Mutex::default(),
        });
        for scheduler in &pool.schedulers {
            pool.spawn(scheduler.clone().keep_time());
            pool.spawn(scheduler.clone().collect_progress());
        }
        pool.reconcile();
        pool.spawn(discovery::run(Arc::downgrade(&pool)));
        pool.spawn(drain::end_handovers(Arc::downgrade(&pool), pool.handover_changed.clone()));
        pool.spawn(super::gpus::run(Arc::downgrade(&pool)));
        pool.spawn(ejection::run(Arc::downgrade(&pool)));
        pool.spawn(speeds::compare_speeds(Arc::downgrade(&pool)));
        pool
    }

    pub(super) fn reconfigure(self: &Arc<Self>, settings: Settings) {
        for role in [Role::Main, Role::Prefill] {
            self.scheduler(role).with(|state, _| state.scheduler.set_limits(settings.limits(role)));
        }
        self.settings.store(Arc::new(settings));
        self.reconcile();
    }

    /// Says that a reload has removed the pool. No replica will be started for it, so nothing waits for one.
    pub(super) fn retire(&self) {
        for role in [Role::Main, Role::Prefill] {
            let limits = Limits { wait_for_replica: Duration::ZERO, ..self.settings().limits(role) };
            self.scheduler(role).with(|state, _| state.scheduler.set_limits(limits));
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Hold it only for a look-up: changes of health wait for it.
    pub fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read_recursive()
    }

    pub fn scheduler(&self, role: Role) -> &SchedulerDriver {
        &self.schedulers[role as usize]
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.members.lock().replicas.values().cloned().collect()
    }

    /// How many replicas it should have that answer, and, if it is disaggregated, that prefill.
    pub fn replicas_wanted(&self) -> (u32, Option<u32>) {
        let main = self.scheduler(Role::Main).replicas_wanted();
        if !self.settings().is_disaggregated() {
            return (main, None);
        }
        let prefill = self.scheduler(Role::Prefill).replicas_wanted();
        // A request needs one of each, and waits for only one at a time.
        let least = u32::from(prefill > 0 || main > 0);
        (main.max(least), Some(prefill.max(least)))
    }

    /// Whether replicas are about to join. Meanwhile a request that none serves waits in the queue.
    pub fn is_changing(&self) -> bool {
        self.catalog().is_changing()
    }

    /// Tells a replica's health something, and acts if its state changes.
    pub fn update_health(&self, replica: &Replica, tell: impl FnOnce(&mut Health)) {
        let mut health = replica.health.lock();
        let before = health.state.clone();
        tell(&mut health);
        if health.state == before {
            return;
        }
        let after = health.state.clone();
        drop(health);
        match after.reason() {
            None => tracing::info!(
                "replica {} of pool {} is up ({})",
                replica.name,
                self.name,
                replica.profile().engine()
            ),
            Some(reason) => {
                tracing::warn!("replica {} of pool {} is {}: {reason}", replica.name, self.name, after.name())
            }
        }
        if after == State::Up && !before.is_doubtful() {
            self.restarted(replica);
            // One that was up at the first look of a new pool may have been for days.
            if before == State::Unknown && !replica.joined_late {
                replica.conditions.lock().started_at = None;
            }
            self.restore_replica(replica);
        }
        self.refresh();
    }

    pub(super) fn adopt(&self, replica: &Replica, profile: Profile) {
        // What another kind of engine showed says nothing of this one.
        if profile.dialect != replica.dialect() {
            self.update_ranks(replica, |ranks| *ranks = Ranks::default());
        }
        replica.profile.store(Arc::new(profile));
        self.scheduler(replica.role)
            .with(|state, now| state.scheduler.update_replica(now, replica.id, replica.facts()));
        self.refresh();
    }

    pub(super) fn report(&self, replica: &Replica, scrape: &Scrape) {
        let started_before = *replica.started.lock();
        // One that came back between two probes shows only here.
        if started_before.zip(scrape.started).is_some_and(|(before, now)| before != now) {
            self.restarted(replica);
            replica.ranks.lock().doubt();
        }
        *replica.started.lock() = scrape.started.or(started_before);
        if let Some(asleep) = scrape.asleep
            && replica.asleep.swap(asleep, Relaxed) != asleep
        {
            tracing::info!(
                "replica {} of pool {} is {}",
                replica.name,
                self.name,
                if asleep { "asleep" } else { "awake" }
            );
            // Sleep empties its cache.
            if !asleep {
                self.restarted(replica);
            }
            self.refresh();
        }
        let addressing = replica.dialect().addressing.as_ref();
        self.update_ranks(replica, |ranks| ranks.absorb(scrape, addressing, Instant::now()));
    }

    /// Acts on a replica's word that it has no rank at `address` or above.
    pub fn cut_ranks(&self, replica: &Replica, address: u32) {
        self.update_ranks(replica, |ranks| ranks.cut_at(address, Instant::now()));
    }

    /// Under the scheduler's lock, so that the scheduler never chooses among other ranks than the replica has.
    fn update_ranks(&self, replica: &Replica, change: impl FnOnce(&mut Ranks)) {
        let (before, after) = self.scheduler(replica.role).with(|state, now| {
            let before = replica.ranks();
            change(&mut replica.ranks.lock());
            let after = replica.ranks();
            if after.count() != before.count() || after.cache_tokens != before.cache_tokens {
                state.scheduler.update_replica(now, replica.id, replica.facts());
            }
            state.scheduler.report_load(now, replica.id, &after.loads());
            (before, after)
        });
        if after.count() != before.count() {
            tracing::info!(
                "replica {} of pool {} has data-parallel ranks: {}",
                replica.name,
                self.name,
                after.count()
            );
        }
        let preemptions_before = before.load().preemptions;
        let load = after.load();
        let mut conditions = replica.conditions.lock();
        conditions.waiting = load.waiting;
        conditions.kv_usage = load.kv_usage;
        if preemptions_before.is_some() && load.preemptions > preemptions_before {
            conditions.preempted_at = Some(Instant::now());
        }
    }

    pub(super) fn take_notices(&self) -> Vec<Notice> {
        let notices = [Role::Main, Role::Prefill].into_iter().filter_map(|role| {
            let events = Some(self.scheduler(role).with(|state, _| state.scheduler.take_peer_events()))
                .filter(|events| !events.is_empty())?;
            Some(Notice::Scheduled { pool: self.name.to_string(), prefill: role == Role::Prefill, events })
        });
        notices.collect()
    }

    fn restarted(&self, replica: &Replica) {
        *replica.started.lock() = None;
        replica.conditions.lock().started_at = Some(Instant::now());
        if replica.up_since.lock().replace(Instant::now()).is_some() {
            self.scheduler(replica.role).with(|state, now| {
                state.scheduler.restarted(now, replica.id);
                state.outliers.forget(replica.id);
            });
        }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }
}
