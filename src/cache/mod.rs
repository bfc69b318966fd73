//! The exact-response cache, and the sharing of one call between identical requests in flight.

mod flight;
mod stage;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use moka::notification::RemovalCause;
use parking_lot::Mutex;

use crate::config;
use crate::store::Purge;
use flight::Flight;
pub use flight::{Follower, Leader};
pub use stage::{SharedStage, Stage};

#[derive(Default)]
pub struct Cache {
    /// `None` without a `[cache]` table.
    shelf: ArcSwapOption<Shelf>,
    /// One for each distinct cacheable request in flight. An answer is stored only if its flight is
    /// still here when it ends, so a purge, which holds this lock, also covers answers under way.
    flights: Mutex<HashMap<Key, Arc<Flight>>>,
    /// For lack of room, by age, and by purge.
    evictions: Arc<[AtomicU64; 3]>,
}

struct Shelf {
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

/// The start of an answer.
#[derive(Clone, Debug)]
pub struct Head {
    pub status: u16,
    /// Header lines to pass on, each ending in CRLF.
    pub headers: Bytes,
    /// The body is server-sent events.
    pub events: bool,
}

/// The end of an answer.
#[derive(Clone, Debug, Default)]
pub struct End {
    /// The last event of a stream: its terminator or an error.
    pub terminator: Bytes,
    /// Whether a comment may go before it.
    pub takes_comment: bool,
    /// The code of the failure that ended it.
    pub failure: Option<&'static str>,
    /// Every choice finished and no error appeared.
    pub complete: bool,
}

pub struct Entry {
    pub head: Head,
    pub body: Bytes,
    pub end: End,
    pub stored: Instant,
    label: Label,
}

/// How a request may use the cache.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// The oldest answer that it takes. Zero asks for a fresh call.
    pub max_age: Option<Duration>,
    pub priority: i32,
    pub deadline: Option<Instant>,
    /// Of its own call, if it makes one.
    pub stage: SharedStage,
}

impl Terms {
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
        if self.shelf.load().as_ref().map(|shelf| &shelf.config) == config {
            return;
        }
        self.shelf.store(config.map(|config| {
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
                    causes
                        .iter()
                        .position(|known| *known == cause)
                        .map(|place| evictions[place].fetch_add(1, Relaxed));
                })
                .build();
            Arc::new(Shelf { config: config.clone(), entries })
        }));
    }

    /// A stored answer that is fresh enough.
    pub fn get(&self, key: &Key, terms: &Terms) -> Option<Arc<Entry>> {
        let entry = self.shelf.load().as_ref()?.entries.get(key)?;
        terms.max_age.is_none_or(|most| entry.stored.elapsed() < most).then_some(entry)
    }

    pub fn lookup(self: &Arc<Self>, key: Key, label: &Label, terms: &Terms) -> Lookup {
        if let Some(entry) = self.get(&key, terms) {
            return Lookup::Hit(entry);
        }
        let mut flights = self.flights.lock();
        // A flight may have ended since the first look.
        if let Some(entry) = self.get(&key, terms) {
            return Lookup::Hit(entry);
        }
        let shared = flights.get(&key).filter(|_| terms.max_age != Some(Duration::ZERO));
        if let Some(follower) = shared.and_then(|flight| flight.join(terms)) {
            return Lookup::Join(follower);
        }
        let room = self.shelf.load().as_ref().map_or(1, |shelf| shelf.config.max_entry.0 as usize);
        let (flight, follower) = Flight::new(label.clone(), terms.clone(), room);
        flights.insert(key, flight.clone());
        Lookup::Lead(Leader::new(self.clone(), key, flight), follower)
    }

    /// Drops the matching answers, stored or under way, and returns how many were stored.
    /// It visits every entry, so call it where blocking does no harm.
    pub fn purge(&self, purge: &Purge) -> usize {
        let matches = |label: &Label| {
            purge.tenant.as_deref().is_none_or(|tenant| *tenant == *label.tenant)
                && purge.model.as_deref().is_none_or(|model| label.models.iter().any(|name| **name == *model))
        };
        self.flights.lock().retain(|_, flight| !matches(&flight.label));
        let Some(shelf) = self.shelf.load_full() else { return 0 };
        let doomed = shelf.entries.iter().filter(|(_, entry)| matches(&entry.label));
        doomed.filter(|(key, _)| shelf.entries.remove(&**key).is_some()).count()
    }

    pub fn stats(&self) -> Option<Stats> {
        let shelf = self.shelf.load_full()?;
        shelf.entries.run_pending_tasks();
        let [size, expired, purged] = [0, 1, 2].map(|cause| self.evictions[cause].load(Relaxed));
        Some(Stats {
            entries: shelf.entries.entry_count(),
            bytes: shelf.entries.weighted_size(),
            flights: self.flights.lock().len(),
            evictions: [("size", size), ("expired", expired), ("purged", purged)],
        })
    }

    /// Ends `flight`, and stores its answer unless it was purged or overtaken meanwhile.
    fn land(&self, key: &Key, flight: &Arc<Flight>, entry: Option<Entry>) {
        let mut flights = self.flights.lock();
        if flights.get(key).is_some_and(|listed| Arc::ptr_eq(listed, flight)) {
            flights.remove(key);
            if let (Some(entry), Some(shelf)) = (entry, &*self.shelf.load()) {
                shelf.entries.insert(*key, Arc::new(entry));
            }
        }
    }
}

#[cfg(test)]
mod tests;
