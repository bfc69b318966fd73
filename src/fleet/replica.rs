//! One replica: where it is, what it serves, and how it is doing.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Acquire, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::discovery::kubernetes::Pod;
use super::gpus::Gpus;
use super::health::{Health, State};
use super::model_list::ModelList;
use super::profile::Profile;
use super::ranks::Ranks;
use super::{Role, clock, model_key};
use crate::config::ReplicaUrl;
use crate::engine::{Dialect, GENERIC};
use crate::observe::Conditions;
use crate::schedule::{ReplicaFacts, ReplicaId};
use crate::upstream::ConnectionPool;

pub struct Replica {
    pub name: Arc<str>,
    /// Equal across gateways.
    pub identity: u64,
    pub id: ReplicaId,
    pub role: Role,
    pub connections: Arc<ConnectionPool>,
    pub(super) member: Member,
    pub(super) profile: ArcSwap<Profile>,
    pub(super) health: Mutex<Health>,
    /// Nothing else is locked while this is.
    pub(super) ranks: Mutex<Ranks>,
    /// When its process says that it started, in seconds on its own clock.
    pub(super) started: Mutex<Option<f64>>,
    /// When it last became ready after being down or new.
    pub(super) up_since: Mutex<Option<Instant>>,
    pub(super) conditions: Mutex<Conditions>,
    pub(super) gpus: Mutex<Option<Gpus>>,
    /// It was added to a pool that was already serving.
    pub(super) joined_late: bool,
    pub(super) joined_at: Instant,
    /// Since when it has answered neither probes nor requests.
    pub(super) silent_since: Mutex<Option<Instant>>,
    pub(super) available: AtomicBool,
    /// It is available only for the models that no healthy replica has.
    pub(super) last_resort: AtomicBool,
    pub(super) asleep: AtomicBool,
    pub(super) draining: AtomicBool,
    pub(super) drain_deadline: Mutex<Option<Instant>>,
    /// The first part of a drain, in which its conversations move away.
    pub(super) handover: Mutex<Option<Range<Instant>>>,
    pub(super) removed: AtomicBool,
    /// When bytes last came for one of its requests, in milliseconds on the fleet's clock.
    progress: AtomicU64,
    /// The number of [`InUse`] guards.
    users: AtomicU32,
}

/// A request's hold on a replica, which is watched until the last is dropped, even if it has left its pool.
pub(super) struct InUse(pub Arc<Replica>);

/// After this much silence, requests stop waiting for a replica.
const FROZEN_AFTER: Duration = Duration::from_secs(8);

const BUSY_PROGRESS: Duration = Duration::from_secs(1);

/// A replica as a config, a file, DNS or Kubernetes names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub url: ReplicaUrl,
    /// For one address of a `dns+` name or a Service.
    pub address: Option<IpAddr>,
    /// Another pod at the same address is another replica.
    pub pod: Option<Pod>,
    pub role: Role,
}

impl InUse {
    pub fn new(replica: Arc<Replica>) -> Self {
        replica.users.fetch_add(1, Relaxed);
        Self(replica)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
    }
}

impl Member {
    /// One endpoint of the Service that `url` names.
    pub fn of_pod(url: &ReplicaUrl, address: SocketAddr, pod: &Pod, role: Role) -> Self {
        let url = ReplicaUrl { service: None, port: address.port(), ..url.clone() };
        Self { url, address: Some(address.ip()), pod: Some(pod.clone()), role }
    }

    pub fn name(&self) -> String {
        match self.address {
            Some(address) => format!("{}{}", SocketAddr::new(address, self.url.port), self.url.prefix),
            None => self.url.name(),
        }
    }

    pub fn connections(&self) -> ConnectionPool {
        ConnectionPool::new(self.url.clone(), self.address)
    }
}

impl Replica {
    pub(super) fn new(member: Member, id: ReplicaId, joined_late: bool) -> Self {
        let name = member.name();
        Self {
            identity: model_key(&name),
            name: name.into(),
            id,
            role: member.role,
            connections: Arc::new(member.connections()),
            member,
            profile: ArcSwap::from_pointee(Profile {
                dialect: &GENERIC,
                version: None,
                models: Some(Arc::new(ModelList::empty())),
                reported: None,
                slots: None,
            }),
            health: Mutex::default(),
            ranks: Mutex::default(),
            started: Mutex::default(),
            up_since: Mutex::default(),
            conditions: Mutex::default(),
            gpus: Mutex::default(),
            joined_late,
            joined_at: Instant::now(),
            silent_since: Mutex::default(),
            available: AtomicBool::new(false),
            last_resort: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            users: AtomicU32::new(0),
            draining: AtomicBool::new(false),
            drain_deadline: Mutex::default(),
            handover: Mutex::default(),
            removed: AtomicBool::new(false),
            progress: AtomicU64::new(0),
        }
    }

    pub fn profile(&self) -> Arc<Profile> {
        self.profile.load_full()
    }

    pub fn dialect(&self) -> &'static Dialect {
        self.profile.load().dialect
    }

    pub fn context_tokens(&self) -> Option<u32> {
        self.profile.load().context_tokens()
    }

    /// Whether it, or the config, says what it serves.
    pub fn lists_models(&self) -> bool {
        self.profile.load().models.is_some()
    }

    pub fn state(&self) -> State {
        self.health.lock().state.clone()
    }

    /// Its ranks, with their gauges at the last scrape.
    pub fn ranks(&self) -> Ranks {
        self.ranks.lock().clone()
    }

    /// The name of its pod, if Kubernetes gave one.
    pub fn pod(&self) -> Option<&str> {
        self.member.pod.as_ref().map(|pod| pod.name.as_str()).filter(|name| !name.is_empty())
    }

    pub fn conditions(&self) -> Conditions {
        *self.conditions.lock()
    }

    pub fn up_since(&self) -> Option<Instant> {
        *self.up_since.lock()
    }

    /// Whether the scheduler may place work on it.
    pub fn is_available(&self) -> bool {
        self.available.load(Relaxed)
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Whether it is draining, and still gets turns of the conversations that live on it.
    pub fn is_handing_over(&self) -> bool {
        self.handover.lock().as_ref().is_some_and(|period| Instant::now() < period.end)
    }

    /// How many of this gateway's requests it has.
    pub fn requests(&self) -> u32 {
        self.users.load(Relaxed)
    }

    pub fn is_past_drain_deadline(&self) -> bool {
        self.drain_deadline.lock().is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Whether its engine says that it has been put to sleep.
    pub fn is_asleep(&self) -> bool {
        self.asleep.load(Relaxed)
    }

    /// Whether it has been silent for so long that requests with anywhere else to go should stop waiting for it.
    pub fn seems_frozen(&self) -> bool {
        self.silent_since.lock().is_some_and(|since| since.elapsed() > FROZEN_AFTER)
    }

    /// Whether it has left its pool, and its last request has ended.
    pub(super) fn is_gone(&self) -> bool {
        self.removed.load(Acquire) && self.users.load(Relaxed) == 0
    }

    /// Notes that it sent something for a request.
    pub fn progressed(&self, now: Instant) {
        self.progress.store(clock(now).as_millis() as u64, Relaxed);
    }

    /// Whether its engine says that requests wait, and it is sending output for others. Its silence is then no fault.
    pub(super) fn is_busy(&self) -> bool {
        self.progressed_within(BUSY_PROGRESS) && self.conditions().waiting.is_some_and(|waiting| waiting > 0)
    }

    /// When the last of this gateway's requests ended. `None` while any runs, or if none ever has.
    pub(super) fn idle_since(&self, now: Instant) -> Option<Instant> {
        let at = Some(self.progress.load(Relaxed)).filter(|at| *at > 0 && self.users.load(Relaxed) == 0)?;
        now.checked_sub(clock(now).saturating_sub(Duration::from_millis(at)))
    }

    pub(super) fn progressed_within(&self, time: Duration) -> bool {
        let at = self.progress.load(Relaxed);
        at > 0 && Duration::from_millis(at) + time > clock(Instant::now())
    }

    pub(super) fn facts(&self) -> ReplicaFacts {
        let (profile, ranks) = (self.profile.load(), self.ranks());
        ReplicaFacts {
            identity: self.identity,
            models: profile.models.as_ref().map(|list| list.keys.clone()).unwrap_or_default(),
            slots: profile.slots,
            context_tokens: profile.context_tokens(),
            cache_tokens: ranks.cache_tokens,
            ranks: ranks.count(),
        }
    }
}
