//! The exact-response cache, and the sharing of one call between identical requests in flight.

mod entries;
mod rules;
mod single_flight;
mod stage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use dashmap::DashMap;
use dashmap::mapref::entry::Entry as Slot;

use crate::api::{ReplyEnd, ReplyHead};
use crate::config;
use crate::process::{Budget, Held, Resource, Shrink};
use crate::store::Purge;
pub use entries::Entry;
use entries::{Cause, Entries};
use rules::Variant;
pub use rules::may_reuse;
use single_flight::Flight;
pub use single_flight::{Followed, Follower, Leader};
pub use stage::{SharedStage, Stage};

pub struct Cache {
    /// `None` without a `[cache]` table.
    config: ArcSwapOption<config::Cache>,
    entries: Entries,
    /// The calls under way for each key, oldest first: at most one for each request in flight, and never
    /// an empty list. An answer is stored only if its flight is still here when it ends, and under the
    /// lock of its shard. So once a purge has been through this map, each answer that was under way is
    /// either stored already or never will be.
    flights: DashMap<Key, Vec<Arc<Flight>>>,
    budget: Arc<Budget>,
}

/// A hash of everything that the answer depends on, and of who is asking.
pub type Key = [u8; 32];

/// What an answer is purged by.
#[derive(Clone, Debug)]
pub struct Label {
    pub tenant: Arc<str>,
    /// As the client named it, and as replicas do.
    pub models: [Arc<str>; 2],
}

/// How a request may use the cache.
#[derive(Clone, Debug, Default)]
pub struct JoinPolicy {
    /// The oldest answer that it takes. Zero asks for a fresh call.
    pub max_age: Option<Duration>,
    pub priority: i32,
    pub deadline: Option<Instant>,
    /// Of its own call, if it makes one.
    pub stage: SharedStage,
    /// Its header lines for a replica, which an answer may vary with.
    pub headers: Bytes,
}

impl JoinPolicy {
    /// A call that is still queued is no good to a request that would be served or refused before it.
    fn can_wait_for(&self, leader: &Self) -> bool {
        let in_time = self
            .deadline
            .is_none_or(|own| leader.deadline.is_some_and(|theirs| theirs <= own + SAME_DEADLINE));
        leader.stage.get() == Stage::Dispatched || (leader.priority >= self.priority && in_time)
    }
}

pub enum Lookup {
    Hit(Arc<Entry>),
    Join(Follower),
    /// Make the call, and pass the answer to the leader. The follower reads it back.
    Lead(Leader, Follower),
}

#[derive(Default)]
pub struct Stats {
    pub entries: u64,
    pub bytes: u64,
    pub flights: usize,
    pub evictions: [(&'static str, u64); 3],
}

/// Requests of one burst may reach the cache in another order than they arrived.
const SAME_DEADLINE: Duration = Duration::from_millis(100);

impl Cache {
    pub fn new(budget: &Arc<Budget>) -> Arc<Self> {
        let cache = Arc::new(Self {
            config: ArcSwapOption::empty(),
            entries: Entries::default(),
            flights: DashMap::new(),
            budget: budget.clone(),
        });
        budget.set_cache(Arc::<Self>::downgrade(&cache));
        cache
    }

    /// Takes on `config`. Entries are kept unless it differs from the last.
    pub fn apply(&self, config: Option<&config::Cache>) {
        if self.config.load().as_deref() != config {
            self.config.store(config.cloned().map(Arc::new));
            self.entries.clear();
        }
        self.shrink();
    }

    /// A stored answer that is fresh enough, and is for a request with these headers.
    pub fn get(&self, key: &Key, label: &Label, policy: &JoinPolicy) -> Option<Arc<Entry>> {
        let ttl = self.config.load().as_ref()?.ttl.0;
        let max_age = policy.max_age.map_or(ttl, |most| most.min(ttl));
        self.entries.get(&label.tenant, key, |entry| {
            entry.stored.elapsed() < max_age
                && entry.variant == Variant::of(&entry.head.headers, &policy.headers)
        })
    }

    /// Whether any answer is stored for a tenant.
    pub fn has_any(&self, tenant: &str) -> bool {
        self.entries.has_any(tenant)
    }

    /// `memory` is any that the request holds.
    pub fn lookup(self: &Arc<Self>, key: Key, label: &Label, policy: &JoinPolicy, memory: &Held) -> Lookup {
        if let Some(entry) = self.get(&key, label, policy) {
            return Lookup::Hit(entry);
        }
        let slot = self.flights.entry(key);
        // A flight may have ended since the first look.
        if let Some(entry) = self.get(&key, label, policy) {
            return Lookup::Hit(entry);
        }
        if policy.max_age != Some(Duration::ZERO)
            && let Slot::Occupied(listed) = &slot
            && let Some(follower) = listed.get().iter().rev().find_map(|flight| flight.join(policy, memory))
        {
            return Lookup::Join(follower);
        }
        let room = self.config.load().as_ref().map_or(1, |config| config.max_entry.0 as usize);
        let (flight, follower) = Flight::new(label.clone(), policy.clone(), room, memory);
        slot.or_default().push(flight.clone());
        Lookup::Lead(Leader::new(self.clone(), key, flight), follower)
    }

    /// Drops the matching answers, stored or under way, and returns how many were stored.
    /// It visits every entry, so call it where blocking does no harm.
    pub fn purge(&self, purge: &Purge) -> usize {
        let matches = |label: &Label| {
            purge.tenant.as_deref().is_none_or(|tenant| *tenant == *label.tenant)
                && purge.model.as_deref().is_none_or(|model| label.models.iter().any(|name| **name == *model))
        };
        self.flights.retain(|_, flights| {
            flights.retain(|flight| !matches(&flight.label));
            !flights.is_empty()
        });
        self.entries.purge(matches)
    }

    /// Frees the memory of expired answers.
    pub fn expire(&self) {
        self.entries.expire(self.config.load().as_ref().map_or(Duration::ZERO, |config| config.ttl.0));
    }

    pub fn stats(&self) -> Option<Stats> {
        self.config.load().as_ref()?;
        self.expire();
        let causes = [("size", Cause::Size), ("expired", Cause::Expired), ("purged", Cause::Purged)];
        Some(Stats {
            entries: self.entries.count() as u64,
            bytes: self.budget.total(Resource::Cache) as u64,
            flights: self.flights.len(),
            evictions: causes.map(|(name, cause)| (name, self.entries.evictions(cause))),
        })
    }

    /// Ends `flight`, and stores its answer unless it was purged or overtaken meanwhile. Only a stored
    /// answer overtakes older flights: a call that came to nothing leaves them as they were.
    fn finish_flight(&self, key: &Key, flight: &Arc<Flight>, entry: Option<(Entry, Held)>) {
        let Slot::Occupied(mut listed) = self.flights.entry(*key) else { return };
        let flights = listed.get_mut();
        let Some(place) = flights.iter().position(|other| Arc::ptr_eq(other, flight)) else { return };
        if let Some((entry, memory)) = entry {
            self.entries.insert(*key, entry, &memory);
            self.shrink();
            flights.drain(..=place);
        } else {
            flights.remove(place);
        }
        if flights.is_empty() {
            listed.remove();
        }
    }
}

impl Shrink for Cache {
    fn shrink(&self) {
        let max_size = self.config.load().as_ref().map_or(0, |config| config.max_size.0 as usize);
        self.entries.shrink(max_size, &self.budget);
    }
}

#[cfg(test)]
mod tests;
