//! One replica: where it is, what it serves, and how it is doing.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::health::{Health, State};
use super::ranks::Ranks;
use super::{Role, clock, model_key};
use crate::config::ReplicaUrl;
use crate::engine::{DIALECTS, Dialect, GENERIC};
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
    /// It was added to a pool that was already serving.
    pub(super) joined_late: bool,
    pub(super) available: AtomicBool,
    pub(super) draining: AtomicBool,
    pub(super) removed: AtomicBool,
    /// When bytes last came for one of its requests, in milliseconds on the fleet's clock.
    progress: AtomicU64,
}

/// A replica as a config, a file or DNS names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub url: ReplicaUrl,
    /// For one address of a `dns+` name.
    pub address: Option<IpAddr>,
    pub role: Role,
}

/// What a replica says of itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub dialect: &'static Dialect,
    /// `None` if it would not say.
    pub models: Option<Vec<Model>>,
    pub context_tokens: Option<u32>,
    pub slots: Option<u32>,
}

/// A name that reaches a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub name: Arc<str>,
    /// Its entry in `/v1/models`; `None` for another name of a listed model.
    pub entry: Option<Value>,
}

/// Models of one replica beyond this are ignored.
const MAX_MODELS: usize = 4096;

/// The keys of a model's entry that are passed on. Others may show paths on the replica's disk.
const PUBLIC_KEYS: [&str; 6] = ["created", "owned_by", "parent", "max_model_len", "context_window", "meta"];

impl Member {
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
                models: Some(Vec::new()),
                ..Profile::unlisted(&GENERIC)
            }),
            health: Mutex::default(),
            ranks: Mutex::default(),
            started: Mutex::default(),
            up_since: Mutex::default(),
            conditions: Mutex::default(),
            joined_late,
            available: AtomicBool::new(false),
            draining: AtomicBool::new(false),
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

    pub fn state(&self) -> State {
        self.health.lock().state.clone()
    }

    /// Its ranks, with their gauges at the last scrape.
    pub fn ranks(&self) -> Ranks {
        self.ranks.lock().clone()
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

    /// Whether it has been silent for so long that requests should stop waiting for it.
    pub fn seems_frozen(&self) -> bool {
        !self.is_available()
            && matches!(self.state(), State::Silent(since) if since.elapsed() > Duration::from_secs(8))
    }

    /// Notes that it sent something for a request.
    pub fn progressed(&self, now: Instant) {
        self.progress.store(clock(now).as_millis() as u64, Relaxed);
    }

    pub(super) fn progressed_within(&self, time: Duration) -> bool {
        let at = self.progress.load(Relaxed);
        at > 0 && Duration::from_millis(at) + time > clock(Instant::now())
    }

    pub(super) fn facts(&self) -> ReplicaFacts {
        let (profile, ranks) = (self.profile.load(), self.ranks());
        ReplicaFacts {
            identity: self.identity,
            models: profile.names().map(model_key).collect(),
            slots: profile.slots,
            context_tokens: profile.context_tokens,
            cache_tokens: ranks.cache_tokens,
            ranks: ranks.count(),
        }
    }
}

impl Profile {
    pub(super) fn unlisted(dialect: &'static Dialect) -> Self {
        Self { dialect, models: None, context_tokens: None, slots: None }
    }

    /// The engine that a `/v1/models` answer gives away.
    pub(super) fn recognise(list: &Value) -> Option<&'static Dialect> {
        let owner = list["data"][0]["owned_by"].as_str()?;
        DIALECTS.iter().find(|dialect| dialect.owned_by == Some(owner))
    }

    /// Reads a `/v1/models` answer. If that makes no sense, the models stay unknown.
    pub(super) fn from_list(list: &Value, dialect: &'static Dialect) -> Self {
        let Some(entries) = list["data"].as_array() else { return Self::unlisted(dialect) };
        let (mut models, mut seen, mut context_tokens) = (Vec::new(), BTreeSet::new(), None);
        for entry in entries.iter().take(MAX_MODELS) {
            let Some(id) = entry["id"].as_str().filter(|id| (1..=256).contains(&id.len())) else { continue };
            let mut public = json!({"id": id, "object": "model", "created": 0, "owned_by": dialect.name});
            for key in PUBLIC_KEYS
                .into_iter()
                .filter(|key| !entry[key].is_null() && entry[key].to_string().len() < 1024)
            {
                public[key] = entry[key].clone();
            }
            let aliases =
                entry["aliases"].as_array().into_iter().flatten().take(16).filter_map(Value::as_str);
            let untagged = dialect.default_tag.and_then(|tag| id.strip_suffix(tag));
            let joined = entry["parent"]
                .as_str()
                .filter(|_| dialect.joins_adapters)
                .map(|base| format!("{base}:{id}"));
            let mut public = Some(public);
            for name in [id].into_iter().chain(aliases).chain(untagged).chain(joined.as_deref()) {
                if seen.insert(name.to_owned()) {
                    models.push(Model { name: name.into(), entry: public.take() });
                }
            }
            let lengths = [&entry["max_model_len"], &entry["meta"]["n_ctx"], &entry["context_window"]];
            let length =
                lengths.into_iter().find_map(Value::as_u64).and_then(|length| u32::try_from(length).ok());
            context_tokens = context_tokens.max(length.filter(|length| *length > 0));
        }
        let models = Some(models).filter(|models| entries.is_empty() || !models.is_empty());
        Self { dialect, models, context_tokens, slots: None }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().flatten().map(|model| &*model.name)
    }

    pub fn serves(&self, model: &str) -> bool {
        self.models.is_none() || self.names().any(|name| name == model)
    }
}
