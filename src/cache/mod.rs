//! The exact-response cache, and the sharing of one call between identical requests in flight.

mod single_flight;
mod stage;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use dashmap::DashMap;
use dashmap::mapref::entry::Entry as Slot;
use moka::notification::RemovalCause;

use crate::api::{ReplyEnd, ReplyHead};
use crate::config;
use crate::store::Purge;
use single_flight::Flight;
pub use single_flight::{Follower, Leader};
pub use stage::{SharedStage, Stage};

#[derive(Default)]
pub struct Cache {
    /// `None` without a `[cache]` table.
    stored: ArcSwapOption<Entries>,
    /// The calls under way for each key, oldest first: at most one for each request in flight, and never
    /// an empty list. An answer is stored only if its flight is still here when it ends, and under the
    /// lock of its shard. So once a purge has been through this map, each answer that was under way is
    /// either stored already or never will be.
    flights: DashMap<Key, Vec<Arc<Flight>>>,
    /// For lack of room, by age, and by purge.
    evictions: Arc<[AtomicU64; 3]>,
}

struct Entries {
    config: config::Cache,
    /// Bounded by `max_size`; the least useful go first.
    entries: moka::sync::Cache<Key, Arc<Entry>>,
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

pub struct Entry {
    pub head: ReplyHead,
    pub body: Bytes,
    pub end: ReplyEnd,
    pub stored: Instant,
    label: Label,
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

/// What an entry costs beside its text.
const ENTRY_OVERHEAD: usize = 512;

impl Cache {
    /// Takes on `config`. Entries are kept unless it differs from the last.
    pub fn apply(&self, config: Option<&config::Cache>) {
        if self.stored.load().as_ref().map(|stored| &stored.config) == config {
            return;
        }
        self.stored.store(config.map(|config| {
            let evictions = self.evictions.clone();
            let entries = moka::sync::Cache::builder()
                .max_capacity(config.max_size.0)
                .time_to_live(config.ttl.0)
                .weigher(|_, entry: &Arc<Entry>| {
                    let size = entry.body.len() + entry.head.headers.len() + entry.end.terminator.len();
                    u32::try_from(size + ENTRY_OVERHEAD).unwrap_or(u32::MAX)
                })
                .eviction_listener(move |_, _, cause| {
                    let causes = [RemovalCause::Size, RemovalCause::Expired, RemovalCause::Explicit];
                    if let Some(place) = causes.iter().position(|known| *known == cause) {
                        evictions[place].fetch_add(1, Relaxed);
                    }
                })
                .build();
            Arc::new(Entries { config: config.clone(), entries })
        }));
    }

    /// A stored answer that is fresh enough.
    pub fn get(&self, key: &Key, policy: &JoinPolicy) -> Option<Arc<Entry>> {
        let entry = self.stored.load().as_ref()?.entries.get(key)?;
        policy.max_age.is_none_or(|most| entry.stored.elapsed() < most).then_some(entry)
    }

    pub fn lookup(self: &Arc<Self>, key: Key, label: &Label, policy: &JoinPolicy) -> Lookup {
        if let Some(entry) = self.get(&key, policy) {
            return Lookup::Hit(entry);
        }
        let slot = self.flights.entry(key);
        // A flight may have ended since the first look.
        if let Some(entry) = self.get(&key, policy) {
            return Lookup::Hit(entry);
        }
        if policy.max_age != Some(Duration::ZERO)
            && let Slot::Occupied(listed) = &slot
            && let Some(follower) = listed.get().iter().rev().find_map(|flight| flight.join(policy))
        {
            return Lookup::Join(follower);
        }
        let room = self.stored.load().as_ref().map_or(1, |stored| stored.config.max_entry.0 as usize);
        let (flight, follower) = Flight::new(label.clone(), policy.clone(), room);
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
        let Some(stored) = self.stored.load_full() else { return 0 };
        let doomed = stored.entries.iter().filter(|(_, entry)| matches(&entry.label));
        doomed.filter(|(key, _)| stored.entries.remove(&**key).is_some()).count()
    }

    pub fn stats(&self) -> Option<Stats> {
        let stored = self.stored.load_full()?;
        stored.entries.run_pending_tasks();
        let [size, expired, purged] = [0, 1, 2].map(|cause| self.evictions[cause].load(Relaxed));
        Some(Stats {
            entries: stored.entries.entry_count(),
            bytes: stored.entries.weighted_size(),
            flights: self.flights.len(),
            evictions: [("size", size), ("expired", expired), ("purged", purged)],
        })
    }

    /// Ends `flight`, and stores its answer unless it was purged or overtaken meanwhile. Only a stored
    /// answer overtakes older flights: a call that came to nothing leaves them as they were.
    fn finish_flight(&self, key: &Key, flight: &Arc<Flight>, entry: Option<Entry>) {
        let Slot::Occupied(mut listed) = self.flights.entry(*key) else { return };
        let flights = listed.get_mut();
        let Some(place) = flights.iter().position(|other| Arc::ptr_eq(other, flight)) else { return };
        if let (Some(entry), Some(stored)) = (entry, &*self.stored.load()) {
            stored.entries.insert(*key, Arc::new(entry));
            flights.drain(..=place);
        } else {
            flights.remove(place);
        }
        if flights.is_empty() {
            listed.remove();
        }
    }
}

#[cfg(test)]
mod tests;
