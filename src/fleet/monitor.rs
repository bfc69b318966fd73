//! The task that watches one replica: what it serves, whether it is alive, and how loaded it is.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::health::State;
use super::model_list::{Entry, ModelList, ModelLists};
use super::profile::Profile;
use super::readiness::{Readiness, not_ready};
use super::scrape::Scrape;
use super::stale_load::StaleLoad;
use super::{Pool, Replica, Settings};
use crate::engine::{DIALECTS, Dialect, GENERIC, Version};
use crate::upstream::{ConnectError, ConnectionPool};

/// With `OVERDUE` and `SECOND_OPINION`, this takes a dead replica out within 2 s.
const PROBE_INTERVAL: Duration = Duration::from_millis(400);
const OVERDUE: Duration = Duration::from_millis(600);
const SECOND_OPINION: Duration = Duration::from_millis(700);
/// The longest wait for any answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// A replica that has sent bytes within this time is alive, whatever its probes do.
const RECENT: Duration = Duration::from_millis(1500);
const SCRAPE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a replica that is ready waits for the scrape that shows its ranks and whether it sleeps, before it gets work without.
const FIRST_SCRAPE: Duration = Duration::from_millis(500);
/// Adapters come and go, so the model list is read again this often.
const SCRAPES_PER_DESCRIPTION: u32 = 3;
/// An upgrade shows as a restart, unless a balancer in front of the engine hides it.
const SCRAPES_PER_VERSION: u32 = 30;
const VERSION_PATIENCE: Duration = Duration::from_secs(1);

/// A hosted API is only connected to, with no request and no key: this often while it is up, and while it is not.
const PROVIDER_INTERVAL: Duration = Duration::from_secs(10);
const PROVIDER_RETRY: Duration = Duration::from_secs(2);
/// How often one that lists its own models is asked for them.
const PROVIDER_DESCRIPTION: Duration = Duration::from_secs(300);

/// Runs until the replica has been removed and its last request has ended, or its pool is dropped.
pub(super) async fn watch(pool: Weak<Pool>, replica: Arc<Replica>, lists: Arc<ModelLists>) {
    // Connections of its own, so that a slow probe takes none from requests.
    let monitor = Monitor { connections: replica.member.connections(), pool, replica, lists };
    tokio::select! {
        _ = monitor.watch_health() => (),
        _ = monitor.watch_load() => (),
    }
}

struct Monitor {
    pool: Weak<Pool>,
    replica: Arc<Replica>,
    connections: ConnectionPool,
    lists: Arc<ModelLists>,
}

impl Monitor {
    fn pool(&self) -> Option<Arc<Pool>> {
        self.pool.upgrade().filter(|_| !self.replica.is_gone())
    }

    async fn watch_health(&self) -> Option<()> {
        let mut readiness = Readiness::default();
        loop {
            let settings = self.pool()?.settings();
            if settings.provider(self.replica.dialect()).is_some() {
                self.watch_provider(&settings).await?;
                continue;
            }
            let probed = tokio::select! {
                probed = timeout(PATIENCE, self.probe(&settings, &mut readiness)) => probed.unwrap_or(Err(ConnectError::TimedOut)),
                gone = self.while_overdue(&settings) => return gone,
            };
            let pool = self.pool()?;
            if !matches!(probed, Err(ConnectError::TimedOut | ConnectError::Exhausted)) {
                *self.replica.silent_since.lock() = None;
            }
            match probed {
                Ok(()) => pool.update_health(&self.replica, |health| health.probe_passed()),
                Err(ConnectError::Exhausted) => (),
                Err(ConnectError::TimedOut) if self.has_been_up() => (),
                Err(error) => {
                    pool.update_health(&self.replica, |health| health.probe_failed(error.to_string()))
                }
            }
            drop(pool);
            self.replica.connections.close_expired();
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Returns when the config has changed, or the replica has turned out to be an engine after all.
    async fn watch_provider(&self, settings: &Arc<Settings>) -> Option<()> {
        let mut described_at: Option<Instant> = None;
        loop {
            let probe = async {
                if described_at.is_none_or(|at| at.elapsed() > PROVIDER_DESCRIPTION) {
                    self.adopt(describe(&self.connections, settings, &self.lists, None).await?);
                    described_at = Some(Instant::now());
                }
                self.connections.connect(&settings.client, || ()).await.map(drop)
            };
            let probed = timeout(PATIENCE, probe).await.unwrap_or(Err(ConnectError::TimedOut));
            if settings.provider(self.replica.dialect()).is_none() {
                return Some(());
            }
            self.pool()?.update_health(&self.replica, |health| match &probed {
                Ok(()) => health.connected(),
                Err(ConnectError::Exhausted) => (),
                Err(error) => health.probe_failed(error.to_string()),
            });
            let probed_at = Instant::now();
            let is_well = || probed.is_ok() && self.has_been_up();
            while probed_at.elapsed() < if is_well() { PROVIDER_INTERVAL } else { PROVIDER_RETRY } {
                sleep(PROBE_INTERVAL).await;
                self.connections.close_expired();
                self.replica.connections.close_expired();
                if !Arc::ptr_eq(settings, &self.pool()?.settings()) {
                    return Some(());
                }
            }
        }
    }

    fn has_been_up(&self) -> bool {
        !matches!(self.replica.state(), State::Unknown | State::Starting(_) | State::Down(_))
    }

    /// A replica that is new or was down may serve anything now, on any number of ranks, so it is asked first.
    async fn probe(&self, settings: &Settings, readiness: &mut Readiness) -> Result<(), ConnectError> {
        if self.has_been_up() {
            return readiness.probe(&self.connections, settings, self.replica.dialect()).await;
        }
        self.adopt(describe(&self.connections, settings, &self.lists, None).await?);
        let dialect = self.replica.dialect();
        *readiness = Readiness::default();
        readiness.probe(&self.connections, settings, dialect).await?;
        let mut scraped = Scrape::default();
        if dialect.addressing.is_some() {
            self.replica.ranks.lock().doubt();
            scraped =
                timeout(FIRST_SCRAPE, scrape(&self.connections, settings, dialect)).await.unwrap_or_default();
        }
        // That it was asleep before it went down says nothing of it now.
        scraped.asleep.get_or_insert(false);
        if let Some(pool) = self.pool() {
            pool.report(&self.replica, &scraped);
        }
        Ok(())
    }

    /// Tells a busy replica from a frozen one for as long as a probe is out. Ends only if the replica is gone.
    async fn while_overdue(&self, settings: &Settings) -> Option<()> {
        loop {
            sleep(OVERDUE).await;
            let alive = self.replica.progressed_within(RECENT)
                || timeout(SECOND_OPINION, self.connections.call("GET", "/v1/models", &settings.client, b""))
                    .await
                    .is_ok_and(|answer| !matches!(answer, Err(ConnectError::TimedOut)))
                || self.replica.progressed_within(RECENT);
            if alive {
                *self.replica.silent_since.lock() = None;
            } else {
                self.replica.silent_since.lock().get_or_insert_with(Instant::now);
            }
            self.pool()?.update_health(&self.replica, |health| health.probe_overdue(alive, Instant::now()));
        }
    }

    async fn watch_load(&self) -> Option<()> {
        let mut scrapes = 0u32;
        let mut stale = StaleLoad::default();
        let mut warned = Vec::new();
        loop {
            if !matches!(self.replica.state(), State::Up | State::Ejected) {
                sleep(PROBE_INTERVAL / 4).await;
                self.pool()?;
                continue;
            }
            let (settings, profile) = (self.pool()?.settings(), self.replica.profile());
            let dialect = profile.dialect;
            if settings.provider(dialect).is_some() {
                sleep(SCRAPE_INTERVAL).await;
                continue;
            }
            if settings.has_tenants {
                self.warn_of_sharing(&profile, &mut warned);
            }
            // A late reading is worse than none.
            let scraped = timeout(2 * SCRAPE_INTERVAL, scrape(&self.connections, &settings, dialect)).await;
            let mut scraped = scraped.unwrap_or_default();
            if dialect.gauges.as_ref().is_some_and(|gauges| gauges.may_be_stale(profile.version.as_ref())) {
                let now = Instant::now();
                stale.discount(&mut scraped, self.replica.idle_since(now), now);
            }
            self.pool()?.report(&self.replica, &scraped);
            scrapes = scrapes.wrapping_add(1);
            if scrapes.is_multiple_of(SCRAPES_PER_DESCRIPTION)
                && let Ok(Ok(mut fresh)) =
                    timeout(PATIENCE, describe(&self.connections, &settings, &self.lists, Some(&profile)))
                        .await
                && fresh.models.is_some()
            {
                if scrapes.is_multiple_of(SCRAPES_PER_VERSION) {
                    fresh.version =
                        read_version(&self.connections, &settings, fresh.dialect).await.or(fresh.version);
                }
                // It may have restarted meanwhile, as another version.
                if Arc::ptr_eq(&profile, &self.replica.profile()) {
                    self.adopt(fresh);
                }
            }
            sleep(SCRAPE_INTERVAL).await;
        }
    }

    /// Says it once, and again only if it changes.
    fn warn_of_sharing(&self, profile: &Profile, warned: &mut Vec<String>) {
        let sharing = profile.sharing();
        for text in sharing.iter().filter(|text| !warned.contains(text)) {
            tracing::warn!("replica {} ({}): {text}", self.replica.name, profile.engine());
        }
        *warned = sharing;
    }

    fn adopt(&self, fresh: Profile) {
        if let Some(pool) = self.pool().filter(|_| !fresh.is_same_as(&self.replica.profile())) {
            pool.adopt(&self.replica, fresh);
        }
    }
}

/// Asks a replica what it is and what it serves. `before` spares asking again what it is.
pub(super) async fn describe(
    connections: &ConnectionPool,
    settings: &Settings,
    lists: &ModelLists,
    before: Option<&Profile>,
) -> Result<Profile, ConnectError> {
    if settings.config.provider.is_some() {
        let models = configured_models(settings, lists, &GENERIC);
        return Ok(Profile { dialect: &GENERIC, version: None, models, reported: None, slots: None });
    }
    let known = before.map(|profile| profile.dialect);
    let get = async |path: &str| {
        let (head, body) = connections.call("GET", path, &settings.client, b"").await?;
        let json = serde_json::from_slice(&body).ok().filter(|_| head.status == 200);
        Ok::<Value, ConnectError>(json.unwrap_or_default())
    };
    let (head, answer) = connections.call("GET", "/v1/models", &settings.client, b"").await?;
    if head.status == 503 {
        return Err(not_ready("/v1/models", head.status));
    }
    let answer = if head.status == 200 { answer } else { Vec::new() };
    let first = Entry::first(&answer);
    let mut dialect = settings.config.engine.map(Dialect::of);
    let by_owner =
        first.owner().and_then(|owner| DIALECTS.iter().find(|dialect| dialect.owned_by == Some(&*owner)));
    // Ollama gives a model's namespace as its owner, and that may be another engine's name. Its ids have tags.
    let is_tagged = first.id.is_some_and(|id| id.contains(':'));
    if by_owner.or(known).is_none() || is_tagged && by_owner.is_some() && by_owner != known {
        for candidate in &DIALECTS {
            if let (None, Some(path)) = (dialect, candidate.version_path) {
                dialect =
                    get(path).await.is_ok_and(|answer| answer["version"].is_string()).then_some(candidate);
            }
        }
    }
    let dialect = dialect.or(by_owner).or(known).unwrap_or(&GENERIC);
    let reported = lists.read(&answer, dialect);
    let version = match before.filter(|before| std::ptr::eq(before.dialect, dialect)) {
        Some(before) => before.version.clone(),
        None => read_version(connections, settings, dialect).await,
    };
    let mut profile = Profile { dialect, version, models: reported.clone(), reported, slots: None };
    if !settings.config.models.is_empty() {
        profile.models = configured_models(settings, lists, dialect);
    }
    if let Some(path) = dialect.slots_path {
        let slots = get(path).await.ok().and_then(|answer| answer["total_slots"].as_u64());
        profile.slots = slots.filter(|slots| (1..=65_536).contains(slots)).map(|slots| slots as u32);
    }
    Ok(profile)
}

fn configured_models(settings: &Settings, lists: &ModelLists, dialect: &Dialect) -> Option<Arc<ModelList>> {
    let entries: Vec<_> = settings.config.models.iter().map(|id| json!({"id": id})).collect();
    lists.read(json!({"data": entries}).to_string().as_bytes(), dialect).filter(|_| !entries.is_empty())
}

/// An engine that is slow to say it, as SGLang is while it prefills, is asked again later.
async fn read_version(
    connections: &ConnectionPool,
    settings: &Settings,
    dialect: &Dialect,
) -> Option<Version> {
    let source = dialect.version.as_ref()?;
    for path in source.paths {
        let call = connections.call("GET", path, &settings.client, b"");
        let (head, body) = timeout(VERSION_PATIENCE, call).await.ok()?.ok()?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(version) = answer[source.key].as_str().filter(|_| head.status == 200) {
            return Version::parse(version);
        }
    }
    None
}

pub(super) async fn scrape(connections: &ConnectionPool, settings: &Settings, dialect: &Dialect) -> Scrape {
    let get = async |path: &str| {
        let (head, body) = connections.call("GET", path, &settings.client, b"").await.ok()?;
        (head.status == 200).then_some(body)
    };
    let addressing = dialect.addressing.as_ref();
    let mut scrape = Scrape::default();
    if let Some(gauges) = &dialect.gauges
        && let Some(body) = get(gauges.path).await
    {
        let rank_label = addressing.map(|addressing| addressing.label);
        scrape = Scrape::from_metrics(&String::from_utf8_lossy(&body), gauges, rank_label);
    }
    let may_have_ranks = scrape.numbered || scrape.loads.is_empty();
    if let Some(path) = addressing.and_then(|addressing| addressing.loads_path).filter(|_| may_have_ranks)
        && let Some(body) = get(path).await
    {
        scrape = scrape.with_loads(&serde_json::from_slice(&body).unwrap_or_default());
    }
    scrape
}
